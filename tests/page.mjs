// The admin page, in a real browser, on the shop with a Redis of its own. scripts/test-page runs it.
import assert from 'node:assert/strict'
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { createServer } from 'node:http'
import { tmpdir } from 'node:os'
import { createInterface } from 'node:readline'
import { chromium } from 'playwright-core'

const [shopProgram, browserProgram, screenshot] = process.argv.slice(2)
const directory = mkdtempSync(`${tmpdir()}/page-`)
const children = []
process.on('exit', () => {
  children.forEach(child => child.kill('SIGKILL'))
  rmSync(directory, { recursive: true, force: true, maxRetries: 5 })
})

// Gives the process, and the first match of `pattern` in what it prints.
async function start (program, args, pattern) {
  const child = spawn(program, args, { cwd: directory, stdio: ['ignore', 'pipe', 'ignore'] })
  children.push(child)
  const lines = createInterface(child.stdout)
  return new Promise((resolve, reject) => {
    lines.on('line', line => pattern.test(line) && resolve([child, line.match(pattern)[0]]))
    lines.on('close', () => reject(new Error(`${program} did not start`)))
  })
}

const socket = `${directory}/redis.sock`
const [redis] = await start('redis-server', ['--port', '0', '--unixsocket', socket, '--save', ''], /ready to accept/i)
const [, link] = await start(shopProgram, ['serve', '--redis', `redis+unix://${socket}`, ...screenshot ? ['--traffic'] : []], /http:\S+#token=\S+/)
const { origin, pathname, hash } = new URL(link)
const token = hash.replace('#token=', '')
const shop = (path, options) => fetch(origin + path, options)
const hold = purpose => shop('/partner/60000', { method: 'POST', headers: { 'x-purpose': purpose } }).catch(() => {})

const browser = await chromium.launch({ executablePath: browserProgram })
const page = await browser.newPage({ viewport: { width: 1280, height: 900 } })
const faults = []
page.on('pageerror', error => faults.push(error.message))
page.on('request', request => request.url().startsWith(origin) || faults.push(request.url()))
page.on('dialog', dialog => dialog.type() === 'confirm' ? dialog.accept() : faults.push(dialog.message()))
const sees = (text, root = page) => root.getByText(text).first().waitFor()
const press = (name, root = page) => root.getByRole('button', { name, exact: true }).first().click()
const step = async (name, run) => { await run(); console.log(`ok: ${name}`) }
const products = page.locator('details', { hasText: 'shop::products' })
const partner = page.locator('#limits .card', { hasText: 'partner' })

await step('a wrong token shows nothing, and the right one everything', async () => {
  await shop('/products/7')
  await page.goto(`${origin}${pathname}#token=wrong`)
  await sees('That token is wrong.')
  assert.ok(!(await page.locator('body').innerText()).includes('shop::'))
  await page.fill('#token', token)
  await press('Sign in')
  await sees('Redis is healthy')
  await sees('500K', page.locator('details', { hasText: 'shop::testers' }))
  await page.goto('about:blank')
  await page.goto(link)
  await sees('shop::products')
  assert.equal(page.url(), origin + pathname)
})

if (screenshot) {
  await page.waitForTimeout(55000)
  hold('nightly export')
  hold('order 1042')
  await products.locator('summary').click()
  await products.getByLabel('Key').fill('1')
  await press('Inspect', products)
  await page.waitForTimeout(6000)
  await page.screenshot({ path: screenshot, fullPage: true })
  process.exit()
}

await step('the charts follow the traffic', async () => {
  await shop('/products/7')
  await sees('100.0%', products)
  assert.match(await products.locator('.hits path').last().getAttribute('d'), /^M\d+,0/)
})

await step('a key is inspected and invalidated, by itself, by tag and with its cache', async () => {
  await products.locator('summary').click()
  await press('7', products)
  for (const invalidate of [
    () => press('Invalidate', products),
    () => page.fill('#tag', 'product:7').then(() => press('Invalidate tag')).then(() => sees('Invalidated the tag')),
    () => press('Clear the cache', products).then(() => sees('Cleared shop::products'))
  ]) {
    await shop('/products/7')
    await press('Inspect', products)
    await sees(/In this process, .* old, fresh for/, products)
    await invalidate()
    await press('Inspect', products)
    await sees(/Not cached|unless a tag has invalidated it/, products)
  }
  assert.ok(!(await page.content()).includes('Product 7'), 'no value is shown')
})

await step('a label with markup stays text, and its permit is revoked', async () => {
  const label = '<img src=x onerror="alert(1)"><b>bold</b>'
  hold(label)
  await sees(label, partner)
  await sees('1 of 3 permits in use', partner)
  assert.equal(await partner.locator('img, b').count(), 0)
  await press('Revoke', partner)
  await sees(`Revoked ${label}`)
  await sees('0 of 3 permits in use', partner)
})

await step('a limit is changed and reset', async () => {
  await partner.getByLabel('Limit').fill('5')
  await press('Set', partner)
  await sees('0 of 5 permits', partner)
  await press('Reset', partner)
  await sees('0 of 3 permits', partner)
})

await step('another site cannot make a change', async () => {
  const other = createServer((_, response) => response.end()).listen(0, '127.0.0.1')
  await once(other, 'listening')
  const tab = await browser.newPage()
  await tab.goto(`http://127.0.0.1:${other.address().port}`)
  const url = `${origin}${pathname}/api/set-limit`
  const answered = tab.waitForResponse(url)
  await tab.evaluate(url => { fetch(url, { method: 'POST', mode: 'no-cors', body: '{"limit":"partner","max":0}' }) }, url)
  assert.equal((await answered).status(), 403)
})

await step('the metrics are served', async () => {
  assert.match(await (await shop('/metrics')).text(), /cache_calls_total\{cache="shop::products",outcome="local_hit"\} [1-9]/)
})

await step('an outage shows', async () => {
  redis.kill('SIGKILL')
  await sees('Redis is unreachable', page.locator('header'))
})

assert.deepEqual(faults, [])
await browser.close()
process.exit()
