'use strict'
// Whatever comes from the server goes in through textContent, and so stays text.

const SAMPLES = 60
const MOST_SHOWN = 100
const base = location.pathname.replace(/\/$/, '') + '/api/'
const $ = (selector, root = document) => root.querySelector(selector)
const element = (tag, text) => Object.assign(document.createElement(tag), { textContent: text })
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0)
const count = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 }).format
const percent = share => Number.isNaN(share) ? '–' : `${(100 * share).toFixed(1)}%`
const span = s => s < 120 ? `${+s.toFixed(1)} s` : s < 7200 ? `${Math.round(s / 60)} min` : `${Math.round(s / 3600)} h`
const calls = stats => stats.hits + stats.misses + stats.passes
const errors = stats => stats.load_errors + stats.redis_errors + stats.unreadable + stats.unencodable

async function api (path, fields = {}, method = 'GET') {
  const headers = { 'content-type': 'application/json' }
  if (sessionStorage.cacheToken) headers.authorization = `Bearer ${sessionStorage.cacheToken.replace(/[^!-~]/g, '?')}`
  const [query, body] = method === 'GET' ? [`?${new URLSearchParams(fields)}`] : ['', JSON.stringify(fields)]
  const response = await fetch(base + path + query, { method, headers, body, signal: AbortSignal.timeout(10000) })
  const answer = await response.json().catch(() => ({ error: `HTTP ${response.status}` }))
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status })
  return answer
}

function toast (text, className) {
  clearTimeout(toast.timer)
  Object.assign($('#toast'), { textContent: text, className, hidden: false })
  toast.timer = setTimeout(() => { $('#toast').hidden = true }, 5000)
}

const change = (path, fields, message) =>
  api(path, fields, 'POST').then(() => toast(message, 'good'), error => toast(error.message, 'bad'))

function onSubmit (form, act) {
  form.onsubmit = event => { event.preventDefault(); act(event.submitter) }
}

// Keeps one element for each item, so that what the operator has opened or typed survives.
function reconcile (parent, template, items, idOf, create, update) {
  const old = new Map([...parent.children].map(child => [child.dataset.id, child]))
  const ids = new Set(items.map(idOf))
  old.forEach((child, id) => ids.has(id) || child.remove())
  items.forEach((item, at) => {
    let child = old.get(idOf(item))
    if (!child) {
      child = $(template).content.firstElementChild.cloneNode(true)
      child.dataset.id = idOf(item)
      parent.insertBefore(child, parent.children[at] ?? null)
      create(child, item)
    }
    update(child, item)
  })
}

function offerKeys (card, keys) {
  const shown = [...$('.keys', card).children].map(button => button.textContent)
  if (shown.join('\n') === keys.join('\n')) return
  $('.keys', card).replaceChildren(...keys.map(key =>
    Object.assign(element('button', key), { onclick: () => { $('.key', card).value = key } })))
}

// Behind a load balancer, each answer may come from another node.
const histories = new Map()

function remember (node) {
  for (const cache of node.caches) {
    const id = `${node.id} ${cache.name}`
    const { stats, at, samples } = histories.get(id) ?? { samples: [] }
    const now = performance.now() / 1000
    const growth = of => Math.max(0, of(cache.stats) - of(stats))
    if (stats) samples.push({ seconds: now - at, calls: growth(calls), hits: growth(s => s.hits), loads: growth(s => s.loads) })
    cache.samples = samples.slice(-SAMPLES)
    histories.set(id, { stats: cache.stats, at: now, samples: cache.samples })
  }
}

const hitRate = samples => sum(samples, s => s.hits) / sum(samples, s => s.calls)
const perSecond = (samples, field) => sum(samples, s => s[field]) / sum(samples, s => s.seconds) || 0

function chart (root, values, top, text) {
  const points = values.map((value, at) => [SAMPLES - values.length + at, 20 - 20 * value / top]).filter(([, y]) => !Number.isNaN(y))
  const [area, line] = root.querySelectorAll('path')
  const path = points.length ? `M${points.join('L')}h0` : ''
  line.setAttribute('d', path)
  area.setAttribute('d', path && `${path}V20H${points[0][0]}`)
  $('b', root).textContent = text
}

function describe (found) {
  const parts = [{ local: 'In this process', shared: 'In Redis' }[found.tier] ?? 'Not cached']
  if (found.tier) {
    const freshness = found.fresh_seconds > 0 ? `fresh for ${span(found.fresh_seconds)}` : 'stale'
    parts.push(`${span(found.age_seconds)} old`, freshness, `expires in ${span(found.ttl_seconds)}`)
  }
  if (found.depends_on.length) parts.push(`made from ${found.depends_on.slice(0, 20).join(', ')}${found.depends_on.length > 20 ? ' and more' : ''}`)
  if (found.unverified) parts.push('unless a tag has invalidated it')
  if (found.loading) parts.push(`${found.loading.replace('_', ' ')} is loading it`)
  if (found.passing) parts.push('its last result was declined')
  return `${parts.join(', ')}.`
}

function createCache (row, { name: cache, strategy }) {
  $('.name', row).textContent = cache
  $('form', row).hidden = strategy === 'preload'
  row.ontoggle = () => row.open && api('keys', { cache }).then(({ node }) => offerKeys(row, node.keys.slice(0, 8)), () => {})
  $('.clear', row).onclick = () => confirm(`Clear ${cache} on every node?`) && change('clear', { cache }, `Cleared ${cache}`)
  onSubmit($('form', row), async button => {
    const fields = { cache, key: $('.key', row).value }
    if (button?.className === 'invalidate') await change('invalidate', fields, `Invalidated ${fields.key}`)
    $('.found', row).textContent = await api('inspect', fields).then(({ node }) => describe(node), error => error.message)
  })
}

function updateCache (row, { strategy, policy, stats, snapshot, samples }) {
  const loads = samples.map(sample => perSecond([sample], 'loads'))
  const list = (root, fields) => root.replaceChildren(...Object.entries(fields).flatMap(([name, value]) => [element('dt', name), element('dd', value)]))
  $('.strategy', row).textContent = strategy
  chart($('.hits', row), samples.map(sample => hitRate([sample])), 1, percent(hitRate(samples)))
  chart($('.loads', row), loads, Math.max(1, ...loads), count(perSecond(samples, 'loads')))
  $('.calls', row).textContent = count(calls(stats))
  $('.entries', row).textContent = strategy === 'preload' && !snapshot ? 'not loaded' : count(stats.entries)
  $('.errors', row).textContent = count(errors(stats))
  $('.errors', row).classList.toggle('bad', errors(stats) > 0)
  list($('.policy', row), { ...policy, ...snapshot && { snapshot: snapshot.version, age: span(snapshot.age_seconds) } })
  list($('.stats', row), stats)
}

const limitOf = card => ({ limit: card.dataset.id, ...$('.key', card).value.trim() && { key: $('.key', card).value.trim() } })

function createLimit (card, { name }) {
  $('.name', card).textContent = name
  onSubmit($('form', card), () => change('set-limit', { ...limitOf(card), max: +$('.max', card).value }, `Changed the limit of ${name}`))
  $('.reset', card).onclick = () => change('reset-limit', limitOf(card), `${name} has the limit in the code again`)
}

async function updateLimit (card, here) {
  const which = limitOf(card)
  const { usage, holders = [], error } = await api('limit', which).then(({ fleet }) => fleet, error => ({ error }))
  $('.usage strong', card).textContent = error?.message ?? `${usage.in_use} of ${usage.limit} permits in use, ${usage.queued} waiting`
  $('.usage .dim', card).textContent = `This node: ${here.held} held, ${here.queued} waiting, ${count(here.refused)} refused`
  $('.meter div', card).style.width = `${usage ? Math.min(100, 100 * usage.in_use / usage.limit || 0) : 0}%`
  $('.meter div', card).className = usage?.in_use >= usage?.limit ? 'full' : ''
  offerKeys(card, here.keys)
  reconcile($('ul', card), '#holder', holders.slice(0, MOST_SHOWN), holder => holder.id, (item, { id, label }) => {
    $('.label', item).textContent = label || id
    $('button', item).onclick = () => change('revoke', { ...which, id }, `Revoked ${label || id}`)
  }, (item, holder) => {
    $('.since', item).textContent = `asked ${span(Math.max(0, Date.now() / 1000 - holder.requested_at))} ago`
  })
}

function showHealth (text, tone) {
  Object.assign($('#health'), { textContent: text, className: `pill ${tone}`, hidden: false })
}

function show ({ node, fleet }) {
  remember(node)
  const { redis, caches } = node
  $('#node').textContent = `node ${node.id.slice(0, 8)}`
  if (!redis) showHealth('In this process, without Redis', 'dim')
  else if (redis.outage) showHealth(redis.outage, 'bad')
  else showHealth(...redis.subscribed ? ['Redis is healthy', 'good'] : ['Redis is up, but notices are not heard', 'bad'])

  const rate = field => count(sum(caches, cache => perSecond(cache.samples, field)))
  const permits = field => sum(fleet.limits, limit => limit.usage?.[field] ?? 0)
  const tiles = [
    ['Hit rate', percent(hitRate(caches.flatMap(cache => cache.samples))), `of ${rate('calls')} calls a second, on this node`],
    ['Origin loads a second', rate('loads'), 'on this node, in the last minute'],
    ['Permits in use', fleet.limits.some(limit => limit.error) ? '–' : permits('in_use'), `${permits('queued')} waiting, in the whole fleet`],
    ['Invalidations pending', count(redis?.pending_invalidations ?? 0), 'from this node, not yet confirmed']
  ]
  reconcile($('#tiles'), '#tile', tiles, ([title]) => title, () => {}, (tile, texts) =>
    texts.forEach((text, at) => { tile.children[at].textContent = text }))

  const matching = caches.filter(cache => cache.name.toLowerCase().includes($('#filter').value.toLowerCase()))
  reconcile($('#caches'), '#cache', matching.slice(0, MOST_SHOWN), cache => cache.name, createCache, updateCache)
  $('#more').textContent = matching.length > MOST_SHOWN
    ? `${matching.length - MOST_SHOWN} more; use the filter.`
    : matching.length ? '' : 'No cache matches. One appears here after its first use on this node.'
  reconcile($('#limits'), '#limit', node.limits.slice(0, MOST_SHOWN), limit => limit.name, createLimit, updateLimit)
}

async function poll () {
  clearTimeout(poll.timer)
  let denied = false
  try {
    show(await api('overview'))
    $('main').className = ''
  } catch (error) {
    denied = error.status === 401
    showHealth(`This node does not answer: ${error.message}`, 'bad')
    $('main').className = 'stale'
    $('#denied').textContent = sessionStorage.cacheToken ? 'That token is wrong.' : ''
  }
  $('main').hidden = $('#health').hidden = denied
  $('#login').hidden = !denied
  if (!denied) poll.timer = setTimeout(poll, 1000)
}

function signIn (token) {
  sessionStorage.cacheToken = token.trim()
  poll()
}

// A fragment never reaches a server or its logs.
window.onhashchange = () => {
  const [, token] = location.hash.split('#token=')
  history.replaceState(null, '', location.pathname)
  token ? signIn(token.replace(/%([0-9a-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16)))) : poll()
}
onSubmit($('#login'), () => signIn($('#token').value))
onSubmit($('#tag-form'), () => change('invalidate-tag', { tag: $('#tag').value }, `Invalidated the tag ${$('#tag').value}`))
window.onhashchange()
