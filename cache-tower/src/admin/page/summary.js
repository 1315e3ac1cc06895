// The top of the page: the fleet's health, what is wrong and what that means, and its totals.

const names = nodes => nodes.slice(0, 5).map(node => nodeName(node.id)).join(', ') + (nodes.length > 5 ? ` and ${nodes.length - 5} more` : '')

const WITHOUT_REDIS = [
  ['Reads', 'work. They come from each node\'s memory or from the origin, so expect more origin loads.'],
  ['Invalidations', 'apply on the node that makes them, and are retried. Other nodes may serve the old value for up to local_ttl.'],
  ['Permits', 'are refused, or come from a limit\'s fallback. Those that are held last for one more lease.']
]

// Each has a short title, a tone, and the details. The worst comes first.
function troubles () {
  const { node, fleet } = latest
  const found = []
  const withNodes = (title, tone, test, details) => {
    const nodes = fleet.nodes.filter(test)
    if (nodes.length) found.push({ title: title(plural(nodes.length, 'node')), tone, details: h('p', `${names(nodes)}: ${details(nodes[0])}`) })
  }
  const cause = node.redis?.outage ?? fleet.error
  if (cause) {
    const effects = h('ul', WITHOUT_REDIS.map(([what, effect]) => h('li', h('strong', what), ` ${effect}`)))
    const scope = fleet.error ? `Only the figures of ${nodeName(node.id)} are known.` : 'On a Cluster, this goes only for the keys of the shard that is down.'
    found.push({ title: 'Redis is not answering', tone: 'bad', details: [effects, h('p', scope), h('p.dim.note', cause)] })
  } else if (node.redis) {
    withNodes(nodes => `${nodes} cannot reach all of Redis`, 'bad', node => node.outage, node => node.outage)
    withNodes(nodes => `${nodes} cannot hear invalidations`, 'bad', node => !node.subscribed, () => 'copies there may be stale for up to local_ttl.')
  }
  withNodes(nodes => `${nodes} stopped reporting`, 'warn', node => node.silent, () => 'hung, dead or cut off from Redis. The totals still count the last report.')
  if (fleet.unread_nodes) {
    found.push({ title: `No report from ${plural(fleet.unread_nodes, 'live node')}`, tone: 'warn', details: h('p', 'The totals leave them out.') })
  }
  const failing = fleet.nodes.flatMap(node => node.feeds).find(feed => feed.error)
  if (failing) {
    found.push({ title: 'A database feed is failing', tone: 'bad', details: h('p', `${failing.name}: changes may not be reaching the caches. ${failing.error}`) })
  }
  const unloaded = fleet.caches.filter(cache => cache.strategy === 'preload' && !cache.snapshot)
  if (unloaded.length) {
    const details = h('p', `No node has ${unloaded.map(cache => cache.name).join(', ')}. Reads of it fail or wait until it is loaded. Its row below has what can be done.`)
    found.push({ title: 'Preloaded data is missing', tone: 'warn', details })
  }
  return found
}

function showTroubles (found, otherwise) {
  const [text, tone] = found.length ? [found[0].title, found[0].tone] : otherwise
  fill(Object.assign($('#health'), { className: `pill ${tone}`, hidden: false }), text)
  fill($('#warnings'), found.map(({ title, tone, details }) => h(`div.card.warning.${tone}`, h('h2', title), details)))
}

// Redis counts the permits without a key exactly. Those with one are known from the nodes' reports.
const inUse = (limit, fromRedis, fromReports) => limit.keys.length ? limit[fromReports] : limit.usage?.[fromRedis]

function showSummary () {
  const { node, fleet } = latest
  showTroubles(troubles(), node.redis ? ['Redis is healthy', 'good'] : ['In this process, without Redis', 'dim'])
  fill($('#scope'), fleet.error ? `${nodeName(node.id)} only` : plural(fleet.nodes.length, 'node'))

  const recent = figure => sum(fleet.nodes, node => node.recent[figure])
  const [hitRate, loads] = [recent('hits') / recent('calls'), series('caches', 'loads')]
  const { verified, diverged } = staleness()
  const permits = (...fields) => fleet.error ? NaN : sum(fleet.limits, limit => inUse(limit, ...fields))
  const waiting = permits('queued', 'queued')
  const [memory, maxMemory] = ['memory', 'max_memory'].map(figure => sum(fleet.nodes, node => node[figure]))
  const tile = (title, value, note, picture, tone = 'plain') =>
    h(`div.card.tile.${tone}`, h('h2', title), h('strong', value), h('span.dim.note', note), picture)
  fill($('#tiles'),
    tile('Hit rate', percent(hitRate), `of ${count(recent('calls'))} calls a second`, chart(hitRates(), percent, 1), hitTone(hitRate)),
    tile('Origin loads a second', count(recent('loads')), `at most ${count(Math.max(peak(loads), recent('loads')))} in 15 min`, chart(loads, count)),
    tile('Stale hits found', percent(diverged / verified),
      verified ? `${count(diverged)} of ${count(verified)} verified in 15 min` : 'no hit was verified in 15 min',
      chart(shares('diverged', 'verified'), percent), diverged ? 'bad' : 'plain'),
    tile('Permits in use', count(permits('in_use', 'held')), Number.isNaN(waiting) ? 'not known without Redis' : `${count(waiting)} waiting`,
      chart(series('limits', 'held'), count)),
    tile('Memory', bytes(memory), `of ${bytes(maxMemory)}`, meter(memory / maxMemory)))
}

function meter (share) {
  const bar = h(share >= 1 ? 'span.full' : 'span')
  bar.style.width = `${Math.min(100, 100 * share || 0).toFixed(1)}%`
  return h('span.meter', bar)
}
