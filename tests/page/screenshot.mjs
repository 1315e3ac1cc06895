// Saves a picture of the admin page, after some minutes of traffic. scripts/test-page runs it.
import { readFileSync, writeFileSync } from 'node:fs'
import { chromium } from 'playwright-core'
import { TOKEN, directory, startFleet } from './fleet.mjs'

const [shop, executablePath, path, seconds] = process.argv.slice(2)
const config = `${directory}/cache.toml`
writeFileSync(config, `${readFileSync('examples/cache.toml')}\n[caches."shop::prices"]\nverify = 0.01\n[caches."shop::products"]\nverify = 0.01\n`)
const { origin } = await startFleet(shop, ['--traffic', '--config', config])
await new Promise(resolve => setTimeout(resolve, 1000 * seconds))

const browser = await chromium.launch({ executablePath })
const page = await browser.newPage({ viewport: { width: 1280, height: 900 } })
for (const purpose of ['nightly export', 'order 1042']) {
  fetch(`${origin}/partner/60000`, { method: 'POST', headers: { 'x-purpose': purpose } }).catch(() => {})
}
await page.goto(`${origin}/cache#token=${TOKEN}`)
await page.getByLabel('URL, tag or key').fill('product:1777')
for (const path of ['/products/1777', '/products/1777', '/products/1777/reviews']) await fetch(origin + path)
await page.keyboard.press('Enter')
await page.waitForTimeout(4000)
await page.screenshot({ path, fullPage: true })
await browser.close()
process.exit()
