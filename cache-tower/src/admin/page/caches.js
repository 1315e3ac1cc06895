// The table of caches, and the panel that opens under each.

const MOST_CACHES = 100
const errorsOf = stats => stats.load_errors + stats.redis_errors + stats.unreadable + stats.unencodable
const hitRateOf = ({ recent }) => recent.hits / recent.calls
const isPreloaded = cache => cache.strategy === 'preload'

// Each node holds preloaded data whole, so its items are not added up.
const entriesOf = cache => cache.stats.entries / (isPreloaded(cache) ? cache.nodes_with_snapshot : 1)

const COLUMNS = {
  Name: null,
  'Hit rate': hitRateOf,
  'Loads/s': cache => cache.recent.loads,
  'Calls/s': cache => cache.recent.calls,
  Stale: cache => { const { verified, diverged } = staleness(cache.name); return diverged / verified },
  'Errors/s': cache => cache.recent.errors,
  Entries: entriesOf,
  Memory: cache => cache.stats.bytes
}

// The order is fixed when a column is chosen, so that rows do not move under the pointer.
const sorting = { column: 'Name', isDescending: false, ranks: new Map() }

function sortBy (column) {
  sorting.isDescending = sorting.column === column ? !sorting.isDescending : column !== 'Name'
  sorting.column = column
  const direction = sorting.isDescending ? -1 : 1
  const values = latest.fleet.caches.map((cache, at) => [cache.name, COLUMNS[column] ? COLUMNS[column](cache) : at])
  const known = values.filter(([, value]) => Number.isFinite(value)).sort(([, a], [, b]) => direction * (a - b))
  sorting.ranks = new Map(column === 'Name' && direction > 0 ? [] : known.map(([name], rank) => [name, rank]))
  showCaches()
}

function showCaches () {
  reconcile($('#columns'), Object.keys(COLUMNS), column => column, column => {
    const element = button(column, () => sortBy(column))
    element.update = () => {
      element.ariaPressed = sorting.column === column
      element.dataset.arrow = sorting.column !== column ? '' : sorting.isDescending ? '↓' : '↑'
    }
    return element
  })
  const rank = cache => sorting.ranks.get(cache.name) ?? sorting.ranks.size
  const matching = latest.fleet.caches.filter(matchesFilter).sort((a, b) => rank(a) - rank(b))
  reconcile($('#caches'), matching.slice(0, MOST_CACHES), cache => cache.name, createCache)
  fill($('#more-caches'), matching.length > MOST_CACHES
    ? `${matching.length - MOST_CACHES} more; sort or filter to see them.`
    : !matching.length && 'No cache matches. One appears here after its first use on any node.')
}

function createCache ({ name }) {
  const [summary, actions, keys, policy, totals, split] = ['summary.row', 'div.bar', 'div', 'div', 'div', 'div.wide'].map(selector => h(selector))
  const row = h('details', summary, h('div.panel', h('div.wide', actions, keys), policy, totals, split))
  let cache
  const showPanel = async () => {
    reconcile(actions, actionsOn(cache, summary), action => action.verb, () => {
      const element = h('button', { type: 'button' })
      element.update = ({ path, look, ...question }) =>
        fill(Object.assign(element, { className: look, onclick: () => change(path, { cache: name }, question) }), question.verb)
      return element
    })
    const options = Object.fromEntries(Object.entries(cache.policy ?? {}).map(([name, value]) => [name, option(value)]))
    const snapshot = cache.snapshot && { snapshot: cache.snapshot.version, age: duration(cache.snapshot.age_seconds) }
    fill(policy, h('h3', 'Policy ', cache.policies_differ && pill('differs between nodes', 'warn')), pairs({ ...options, ...snapshot }))
    const stats = Object.entries(cache.stats).map(([name, value]) => [name, name === 'bytes' ? bytes(value) : count(value)])
    fill(totals, h('h3', 'Since the nodes started'), pairs(Object.fromEntries(stats)))
    const answer = await api('cache', { cache: name }).catch(() => null)
    fill(split, answer && showSplit(answer.fleet.nodes))
  }
  row.ontoggle = async () => {
    if (!row.open) return
    showPanel()
    const sample = (await api('keys', { cache: name }).catch(() => null))?.node.keys ?? []
    fill(keys, sample.length > 0 && h('p', h('span.dim', 'Some of its keys: '), chips(sample, key => searchFor(`${name}#${key}`), 8)))
  }
  row.update = next => {
    cache = next
    fill(summary, cellsOf(cache))
    if (row.open) showPanel()
  }
  return row
}

function cellsOf (cache) {
  const { name, recent } = cache
  const { verified, diverged } = staleness(name)
  const isOff = cache.turned_off || cache.policy?.enabled === 'false'
  const figures = [
    [hitTone(hitRateOf(cache)), chart(hitRates(name), percent, 1), percent(hitRateOf(cache))],
    ['plain', chart(series('caches', 'loads', name), count), count(recent.loads)],
    ['plain', null, count(recent.calls)],
    [diverged ? 'bad' : 'plain', null, verified ? `${count(diverged)} of ${count(verified)}` : UNKNOWN],
    [recent.errors ? 'bad' : 'plain', null, count(recent.errors)],
    ['plain', null, count(entriesOf(cache))],
    ['plain', null, isPreloaded(cache) ? UNKNOWN : bytes(cache.stats.bytes)]
  ]
  return [
    h('span.title', h('code', name), cache.strategy && pill(cache.strategy),
      isOff && pill(cache.turned_off ? 'turned off' : 'off in its settings', 'bad'),
      isPreloaded(cache) && !cache.snapshot && pill('not loaded', 'bad')),
    figures.map(([tone, picture, text], at) => h(`span.figure.${tone}`, h('small', Object.keys(COLUMNS)[at + 1]), picture, h('b', text)))
  ]
}

const showSplit = nodes => table(
  ['Node', 'Hit rate', 'Loads a second', 'Calls a second', 'Stale since its start', 'Errors since its start', 'Entries', 'Memory'],
  nodes.map(node => ({ ...node, name: nodeName(node.id) })).sort((a, b) => a.name.localeCompare(b.name)).map(({ name, recent, stats }) => [
    h('strong', name),
    percent(hitRateOf({ recent })),
    count(recent.loads),
    count(recent.calls),
    stats.verified ? `${count(stats.diverged)} of ${count(stats.verified)}` : UNKNOWN,
    count(errorsOf(stats)),
    count(stats.entries),
    bytes(stats.bytes)
  ]))

function actionsOn (cache, focus) {
  const action = (verb, path, look, effect) => ({ verb, path, look, effect, focus, question: [`${verb} `, h('code', cache.name), '?'] })
  if (isPreloaded(cache)) {
    const gap = 'Every node drops it, and it is loaded again by its schedule or its next call. Until then, reads of it wait or fail.'
    const remedy = cache.has_reloader ? 'you reload it' : 'the application loads it, which may take a restart'
    return [
      cache.has_reloader && action('Reload', 'reload', '', 'The application loads it anew. What the nodes have serves until then.'),
      cache.reloads_itself && !cache.has_reloader
        ? action('Reload', 'reload', 'danger', gap)
        : action('Clear', 'clear', 'danger', cache.reloads_itself ? gap : `No node will load it again by itself. Every read of it fails, on every node, until ${remedy}.`)
    ].filter(Boolean)
  }
  if (cache.turned_off) return [action('Turn on', 'turn-on', '', 'Every node caches again, starting empty.')]
  const load = `It has ${count(cache.recent.calls)} calls a second, and ${count(cache.recent.loads)} of them reach the origin now.`
  return [
    action('Clear', 'clear', 'danger', `Every node drops all its entries, and what other caches made from them. The origin is busier until it fills again. ${load}`),
    action('Turn off', 'turn-off', 'danger', `Until it is turned on again, every call goes to the origin, on every node and after restarts. Caches that read it keep nothing either. ${load}`)
  ]
}
