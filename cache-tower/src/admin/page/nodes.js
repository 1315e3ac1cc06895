// The nodes, and the budgets and database feeds that run on them.

function stateOf (node) {
  if (node.silent) return pill(`silent for ${duration(node.silence_seconds)}`, 'warn')
  if (node.outage) return pill('no Redis', 'bad')
  if (latest.node.redis && !node.subscribed) return pill('hears no notices', 'bad')
  return pill('healthy', 'good')
}

function showNodes () {
  const { nodes } = latest.fleet
  const columns = ['Node', 'State', 'Version', 'Up for', 'Calls a second', 'Hit rate', 'Memory', 'Invalidations pending']
  fill($('#nodes div'), table(columns, nodes.map(node => [
    [h('strong', nodeName(node.id)), node.omitted > 0 && [' ', pill(`${node.omitted} names not reported`, 'warn')]],
    stateOf(node),
    `${node.program} ${node.version}`,
    duration(node.uptime_seconds),
    count(node.recent.calls),
    percent(node.recent.hits / node.recent.calls),
    `${bytes(node.memory)} of ${bytes(node.max_memory)}`,
    count(node.pending_invalidations)
  ])))
}

function showBudgets () {
  const { budgets } = latest.fleet
  const cells = figures => [
    ...[figures.held, figures.taken, figures.given_back].map(count),
    h(figures.in_doubt ? 'strong.bad' : 'span', count(figures.in_doubt)),
    ...[figures.keys, figures.statements, figures.refused].map(count)
  ]
  const rows = budgets.filter(matchesFilter).flatMap(budget => [
    [h('strong', h('code', budget.name)), ...cells(budget)],
    ...budget.nodes.length > 1 ? budget.nodes.map(node => [h('span.dim', `on ${nodeName(node.id)}`), ...cells(node)]) : []
  ])
  $('#budgets').hidden = !rows.length
  fill($('#budgets div'), table(['Budget', 'Credit in memory', 'Taken', 'Given back', 'May be lost', 'Keys', 'Statements', 'Refused'], rows))
}

function showFeeds () {
  const feeds = latest.fleet.nodes.flatMap(node => node.feeds.map(feed => [
    h('strong', feed.name),
    nodeName(node.id),
    feed.error ? h('span.bad', feed.error) : feed.working ? pill('applying changes', 'good') : pill('standing by'),
    count(feed.backlog),
    duration(feed.lag_seconds)
  ]))
  $('#feeds').hidden = !feeds.length
  fill($('#feeds div'), table(['Feed', 'Node', 'State', 'Changes waiting', 'Oldest has waited'], feeds))
}
