// The admin page, in a real browser, on two nodes of the shop. scripts/test-page runs it.
import assert from 'node:assert/strict'
import { chromium } from 'playwright-core'
import { TOKEN, listen, startFleet } from './fleet.mjs'
import { layoutFaults, lowContrast } from './looks.mjs'

const [shopProgram, executablePath] = process.argv.slice(2)
const fleet = await startFleet(shopProgram)
const { origin, nodes } = fleet
const shop = (path, options) => fetch(origin + path, options)
const outcomeOf = async path => (await shop(path)).headers.get('cache-status').split('=').at(-1)
const hold = (purpose, millis = 60000) =>
  fetch(`${nodes[1].origin}/partner/${millis}`, { method: 'POST', headers: { 'x-purpose': purpose } }).catch(() => {})

const browser = await chromium.launch({ executablePath })
const page = await browser.newPage({ viewport: { width: 1280, height: 900 } })
const faults = []
page.on('pageerror', error => faults.push(error.stack))
page.on('request', request => request.url().startsWith(origin) || faults.push(request.url()))
page.on('dialog', dialog => faults.push(dialog.message()))

async function step (name, run) {
  try {
    await run()
    console.log(`ok: ${name}`)
  } catch (error) {
    console.error(`failed: ${name}\nThe page shows:\n${await page.innerText('body')}`)
    throw error
  }
}

const sees = (text, root = page) => root.getByText(text).filter({ visible: true }).first().waitFor()
const press = (name, root = page) => root.getByRole('button', { name, exact: true }).first().click()
const focused = () => page.evaluate(() => document.activeElement.ariaLabel ?? document.activeElement.textContent)
const [header, dialog, outcome, found] = ['header', 'dialog', '#outcome', '#search'].map(selector => page.locator(selector))
const cache = name => page.locator('details', { has: page.locator('summary').getByText(name, { exact: true }) })
const tile = title => page.locator('.tile', { hasText: title })
const products = cache('shop::products')
const [partner, partnerRate] = ['concurrency', 'rate'].map(kind => page.locator('.limit', { hasText: 'partner', has: page.getByText(kind, { exact: true }) }))

async function search (text) {
  await page.fill('#query', text)
  await press('Search')
  await sees(/Matches for|Nothing/, found)
}

// Checks that the question says each of these, and says yes.
async function confirm (verb, ...texts) {
  for (const text of texts) await sees(text, dialog)
  await press(verb, dialog)
}

async function eventually (condition, most = 100) {
  for (let tries = 0; !await condition(); tries++) {
    assert.ok(tries < most, `never: ${condition}`)
    await page.waitForTimeout(100)
  }
}

await step('a wrong token shows nothing, the right one everything, and signing out ends that', async () => {
  await shop('/products/7')
  await page.goto(`${origin}/cache#token=wrong`)
  await sees('That token is wrong.')
  assert.ok(!(await page.content()).includes('shop::'))
  await page.keyboard.type(TOKEN)
  await page.keyboard.press('Enter')
  await sees('500K', cache('shop::testers'))
  await press('Sign out')
  await sees('Admin token')
  assert.ok(!(await page.content()).includes('shop::'))
  await page.goto(`${origin}/cache/#token=${TOKEN}`)
  await sees('Redis is healthy')
  assert.equal(page.url(), `${origin}/cache/`)
})

await step('every answer shows the whole fleet, and each node\'s share', async () => {
  for (let n = 0; n < 400; n++) await fetch(`${nodes[n % 4 ? 0 : 1].origin}/prices/1`)
  await cache('shop::prices').locator('summary').click()
  const hits = cache('shop::prices').locator('dl div', { has: page.getByText('hits', { exact: true }) })
  await sees('399', hits)
  await page.waitForTimeout(3000)
  for (let polls = 0; polls < 3; polls++) {
    await page.waitForResponse(/overview/)
    assert.match(await header.innerText() + await hits.innerText(), /2 nodes[^]*399/)
  }
  assert.deepEqual(await cache('shop::prices').locator('td:first-child').allInnerTexts(), ['web-1', 'web-2'])
  assert.match(await page.locator('#nodes').innerText(), /web-1\s+healthy\s+shop 1\.4\.0[^]*web-2/)
})

await step('the history of that spike is there as the page opens', async () => {
  // A step shows 3 s after its end, and each node keeps what it has read of the history for a while.
  const hasSpike = async node => {
    const response = await fetch(`${node.origin}/cache/api/history`, { headers: { authorization: `Bearer ${TOKEN}` } })
    const { fleet: { caches } } = await response.json()
    // The spike may span two steps, and the first may have little more than its one miss.
    const { hits = [], calls } = caches['shop::prices'] ?? {}
    return hits.some((rate, at) => rate > 0.96 * calls[at])
  }
  for (const node of nodes) await eventually(() => hasSpike(node), 400)
  await page.reload()
  await sees('shop::prices')
  assert.match(await cache('shop::prices').locator('.line').first().getAttribute('d'), /,0\.\d/)
})

await step('caches are sorted and filtered, and a low hit rate is not green', async () => {
  for (let id = 100; id < 110; id++) await shop(`/products/${id}/stock`)
  await cache('shop::cached::stock').locator('.figure.warn').waitFor()
  await cache('shop::prices').locator('.figure.good').waitFor()
  const names = () => page.locator('summary code').allInnerTexts()
  await press('Calls/s')
  assert.equal((await names())[0], 'shop::prices')
  await press('Calls/s')
  assert.equal((await names()).at(-1), 'shop::prices')
  await press('Name')
  await page.fill('#filter', 'STOCK')
  assert.deepEqual(await names(), ['shop::cached::stock'])
  await page.fill('#filter', '')
})

await step('a pasted URL shows its age, and is dropped', async () => {
  await shop('/products/7/reviews')
  await search(`${origin}/products/7/reviews`)
  assert.match(await found.innerText(), /1 entry[^]*web-\d\s+[\d.]+ m?s\s[^]*tag 'product:7'/)
  await press('Drop', found)
  await confirm('Drop', '/products/7/reviews', 'The search found 1 entry')
  await sees('Dropped 1 entry', outcome)
  await sees('Nothing matches', found)
  assert.equal(await outcomeOf('/products/7/reviews'), 'miss')
})

await step('what matches nothing says so, and results go when the text changes', async () => {
  await search('path:/products/7')
  await sees('Nothing matches path:/products/7', found)
  await search('product:7 ')
  await sees('By the tag product:7', found)
  await page.locator('#query').pressSequentially('0')
  assert.equal(await found.innerText(), 'Search')
})

await step('a function\'s key leads to its pages, and clearing its cache ends the match', async () => {
  await shop('/products?page=1')
  await search("'18'")
  await sees('By the key 18 of shop::products', found)
  await sees('http:ttl:/products', found)
  assert.ok(!(await page.content()).includes('Product 18'), 'no value is shown')
  await products.locator('summary').click()
  assert.deepEqual((await products.locator('dd').allInnerTexts()).filter(text => /\d(ns|s)$/.test(text)), [])
  await sees(/^0 s$/, products)
  await press('Clear', products)
  await confirm('Clear', 'Clear shop::products?', 'reach the origin')
  await sees('Cleared shop::products', outcome)
  await found.getByText('http:ttl:/products').waitFor({ state: 'detached' })
})

await step('a cache is turned off and on', async () => {
  const reviews = cache('http:refresh:/products/{id}/reviews')
  await reviews.locator('summary').click()
  await press('Turn off', reviews)
  await confirm('Turn off', 'every call goes to the origin')
  await sees('turned off', reviews)
  for (const node of nodes) {
    await eventually(async () => (await fetch(`${node.origin}/products/7/reviews`)).headers.get('cache-status').endsWith('pass'))
  }
  await press('Turn on', reviews)
  await confirm('Turn on')
  await eventually(async () => await outcomeOf('/products/7/reviews') === 'local_hit')
})

await step('the keyboard alone finds an entry, backs out, and drops it', async () => {
  await shop('/products/9')
  for (const key of ['/', ...'product:9', 'Enter']) await page.keyboard.press(key)
  await sees('By the tag product:9', found)
  for (const key of ['Tab', 'Tab', 'Enter']) await page.keyboard.press(key)
  assert.equal(await focused(), 'Cancel')
  await page.keyboard.press('Escape')
  assert.equal(await focused(), 'Drop')
  for (const key of ['Enter', 'Tab', 'Enter']) await page.keyboard.press(key)
  await sees('Dropped 1 entry by the tag product:9', outcome)
  assert.equal(await focused(), 'URL, tag or key')
})

await step('a question that is asked again at once still takes its answer', async () => {
  await shop('/products/11')
  await search('product:11')
  await press('Drop', found)
  await found.getByText('Drop', { exact: true }).evaluate(async drop => {
    const closed = new Promise(resolve => document.addEventListener('close', resolve, { capture: true, once: true }))
    document.querySelector('dialog [value=no]').click()
    drop.click()
    await closed
  })
  await confirm('Drop')
  await sees(/Dropped .* by the tag product:11/, outcome)
})

await step('a node that has never used a limit shows it, and a label with markup stays text', async () => {
  fleet.routed = [nodes[0]]
  const label = '<img src=x onerror="alert(1)"><b>bold</b>'
  hold(label)
  await sees(label, partner)
  await sees('1 of 3 permits in use', partner)
  assert.equal(await tile('Permits in use').locator('strong').innerText(), '1')
  await press('Revoke', partner)
  await sees(label, dialog)
  assert.equal(await page.locator('img, .limit b, dialog b').count(), 0)
  await confirm('Revoke', 'on web-2')
  await sees('0 of 3 permits in use', partner)
  assert.equal(await focused(), 'partner')
  fleet.routed = nodes
})

await step('rows stay where they are when a permit ends under the pointer', async () => {
  await page.mouse.move(0, 0)
  const ended = hold('short', 9000)
  await sees('short', partner)
  hold('long')
  const revoke = partner.locator('li', { hasText: 'long' }).getByRole('button')
  await revoke.hover()
  const place = () => revoke.evaluate(button => button.offsetTop - button.closest('ul').offsetTop)
  const before = await place()
  await ended
  await sees('ended', partner)
  assert.equal(await place(), before)
  await revoke.click()
  await confirm('Revoke', 'Revoke the permit of long?')
  await sees('0 of 3 permits in use', partner)
})

await step('a limit of 0 asks first, is marked, and is reset', async () => {
  await partner.getByLabel('Limit').fill('0')
  await press('Set', partner)
  await sees('No caller on any node will get a permit', dialog)
  await press('Cancel', dialog)
  assert.equal((await hold('allowed', 0)).status, 200)
  await press('Set', partner)
  await confirm('Set')
  await sees('set by an operator; 3 in the code', partner)
  await press('Reset', partner)
  await confirm('Reset', 'which is 3')
  await sees('0 of 3 permits', partner)
})

await step('a limit for a stray key is not called a success', async () => {
  await partner.getByLabel('Key').fill('7')
  await partner.getByLabel('Limit').fill('5')
  await press('Set', partner)
  await confirm('Set', 'partner for the key 7')
  await sees('No match.', outcome)
  await partner.getByLabel('Key').fill('')
  await sees('Keys that an operator has set: 7', partner)
  assert.match(nodes.map(node => node.log).join(), /action="set-limit".*Some\("7"\).*outcome="nothing_matched"/)
})

await step('a rate is shown and changed, and a budget has its place', async () => {
  await partnerRate.getByLabel('Limit').fill('20')
  await press('Set', partnerRate)
  await confirm('Set', 'It is 50 in 1 s now')
  await sees('0 of 20 calls used in the last 1 s', partnerRate)
  await sees('set by an operator; 50 in the code', partnerRate)
  await shop('/me/messages', { method: 'POST', headers: { 'x-user': '1' } })
  await sees('credits', page.locator('#budgets'))
})

await step('preloaded data is reloaded, after a warning', async () => {
  const testers = cache('shop::testers')
  const snapshot = testers.locator('dl div', { hasText: 'snapshot' })
  await testers.locator('summary').click()
  const before = await snapshot.innerText()
  await press('Reload', testers)
  await confirm('Reload', 'reads of it wait or fail')
  await sees('loads it again', outcome)
  await testers.locator('dl div', { hasText: 'snapshot', hasNotText: before.split(/\s+/)[1] }).waitFor()
  await eventually(async () => (await shop('/users/1/tester')).ok)
})

// The shop has no feed, no set without a schedule and no stale data, so the answers are edited on their way.
await step('a failing feed, a set that stays empty and stale hits are pointed out', async () => {
  const edit = (path, change) => page.route(new RegExp(`/api/${path}`), async route => {
    const json = await (await route.fetch()).json()
    change(json.fleet)
    await route.fulfill({ json })
  })
  await edit('overview', fleet => {
    fleet.nodes[0].feeds = [{ name: 'items', working: true, backlog: 1200, lag_seconds: 150, error: 'the trigger is missing' }]
    Object.assign(fleet.caches.find(cache => cache.name === 'shop::testers'), { reloads_itself: false, snapshot: null })
  })
  await edit('history', fleet => Object.assign(fleet.caches['shop::prices'], { verified: { [fleet.known.indexOf(true)]: 20 }, diverged: { [fleet.known.indexOf(true)]: 0.3 } }))
  await sees('3 of 200', cache('shop::prices'))
  await sees('1.5%', tile('Stale hits found'))
  await sees('A database feed is failing', header)
  assert.match(await page.locator('#feeds').innerText(), /items\s+web-1\s+the trigger is missing\s+1.2K\s+2.5 min/)
  await sees('No node has shop::testers')
  await press('Clear', cache('shop::testers'))
  await confirm('Cancel', 'Every read of it fails, on every node')
  await page.unrouteAll({ behavior: 'wait' })
})

await step('it fits a phone, and its text stands out in light and dark', async () => {
  await shop('/products?page=1')
  await search('18')
  for (const colorScheme of ['light', 'dark']) {
    await page.emulateMedia({ colorScheme })
    assert.deepEqual(await page.evaluate(lowContrast), [], colorScheme)
  }
  for (const width of [1280, 800, 390]) {
    await page.setViewportSize({ width, height: 844 })
    assert.deepEqual(await page.evaluate(layoutFaults), [], `${width} px`)
  }
  await press('Drop', found)
  await confirm('Drop')
  await sees('Dropped', outcome)
})

await step('another site cannot make a change', async () => {
  const tab = await browser.newPage()
  await tab.goto(await listen((_, response) => response.end()))
  const url = `${origin}/cache/api/set-limit`
  const answered = tab.waitForResponse(url)
  await tab.evaluate(url => { fetch(url, { method: 'POST', mode: 'no-cors', body: '{"limit":"partner","max":0}' }) }, url)
  assert.equal((await answered).status(), 403)
  await tab.close()
})

await step('the metrics are served', async () => {
  assert.match(await (await shop('/metrics')).text(), /cache_calls_total\{cache="shop::prices",outcome="local_hit"\} [1-9]/)
})

await step('a hung node does not show as healthy, whether or not it is the one that is asked', async () => {
  nodes[1].kill('SIGSTOP')
  await sees('No answer from the service', header)
  fleet.routed = [nodes[0]]
  await page.reload()
  await sees('1 node stopped reporting', header)
  await sees(/silent for/, page.locator('#nodes'))
  nodes[1].kill('SIGCONT')
  await sees('Redis is healthy', header)
})

await step('an outage says what it means, and what is not known', async () => {
  fleet.redis.kill('SIGKILL')
  await sees('web-1 only', header)
  assert.match(await page.locator('#warnings').innerText(), /Reads work[^]*Invalidations apply[^]*Permits are refused/)
  assert.match(await tile('Permits in use').innerText(), /–\s+not known/)
  await search('product:9000')
  await press('Invalidate it as a URL or tag')
  await confirm('Drop')
  await sees('Not confirmed.', outcome)
  await page.emulateMedia({ colorScheme: 'light' })
  assert.deepEqual([...await page.evaluate(lowContrast), ...await page.evaluate(layoutFaults)], [])
})

assert.deepEqual(faults, [])
await browser.close()
process.exit()
