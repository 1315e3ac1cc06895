// The search box, and the entries that it finds.

// The text whose results are shown, and a count that lets a late answer be ignored.
let searched = null
let searches = 0

function forgetSearch () {
  searched = null
  searches++
  fill($('#found'))
  $('#matches').replaceChildren()
}

async function search (text) {
  forgetSearch()
  const turn = searches
  searched = text
  fill($('#found'), 'Asking every node…')
  const { fleet, error } = await api('search', { q: text }).catch(error => ({ error }))
  if (turn !== searches) return
  if (error) return fill($('#found'), h('span.bad', `The search failed: ${error.message}`))

  const doubt = fleet.error
    ? `Redis is not answering, so the search was not complete. (${fleet.error})`
    : fleet.unanswered > 0 && `${plural(fleet.unanswered, 'node')} did not answer.`
  const title = fleet.matches.length ? 'Matches for ' : doubt ? 'Nothing was found for ' : 'Nothing matches '
  fill($('#found'), title, h('code', text.trim()), h('span.dim', ` as of ${clock(Date.now() / 1000)}. `), doubt && h('span.warn', doubt, ' '),
    doubt && !fleet.matches.length && button('Invalidate it as a URL or tag', () => drop({ tag: text, count: 0 })))
  $('#matches').replaceChildren(...fleet.matches.map(showMatch))
}

const repeatSearch = () => searched !== null && search(searched)

function searchFor (text) {
  $('#query').value = text
  $('#query').focus()
  search(text)
}

const subjectOf = ({ tag, cache, key }) => tag === undefined
  ? ['the key ', h('code', readable(key)), ' of ', h('code', cache)]
  : tag.startsWith('path:') ? ['the path ', h('code', tag.slice(5))] : ['the tag ', h('code', tag)]

function drop (match) {
  const { tag, cache, key } = match
  const [path, fields] = tag === undefined ? ['invalidate', { cache, key }] : ['invalidate-tag', { tag }]
  const what = tag === undefined ? 'Its entry goes' : 'Every entry that has it goes'
  change(path, fields, {
    question: ['Drop ', subjectOf(match), '?'],
    effect: `${what} on every node, with all that was made from that. The search found ${plural(match.count, 'entry', 'entries')}. Their next reads go to the origin.`,
    verb: 'Drop',
    focus: $('#query')
  })
}

// Preloaded data is named by neither a key nor a tag, so no search finds it.
function showDependencies (texts) {
  const { sought = [], preloaded = [] } = Object.groupBy(texts, text => /#|^tag /.test(text) ? 'sought' : 'preloaded')
  return texts.length ? [chips(sought, searchFor), preloaded.map(name => h('code.block', name))] : h('span.dim', 'nothing')
}

function showMatch (match) {
  const { entries, count: total } = match
  const row = entry => [
    [h('span.dim', entry.cache), h('code.block', readable(entry.key))],
    entry.nodes.length ? entry.nodes.map(nodeName).join(', ') : entry.unverified ? 'Redis, unless it was invalidated' : 'Redis',
    duration(entry.age_seconds),
    entry.fresh_seconds === 0 ? h('span.warn', 'stale') : duration(entry.fresh_seconds),
    showDependencies(entry.depends_on)
  ]
  const size = total > entries.length ? `at least ${plural(total, 'entry', 'entries')}, ${entries.length} shown` : plural(total, 'entry', 'entries')
  return h('div.match',
    h('div.bar', h('h3', 'By ', subjectOf(match)), h('span.dim', size), button('Drop', () => drop(match), '.danger')),
    entries.length > 0
      ? table(['Entry', 'Held by', 'Age', 'Fresh for', 'Depends on'], entries.map(row))
      : match.may_have_more && !total && h('p.dim', 'No node has such an entry in memory, but Redis may have some.'))
}

// The first few, and a button for the rest.
function chips (texts, pick, most = 4) {
  const chip = text => button(readable(text), () => pick(text), '.chip')
  const more = button(`${texts.length - most} more`, () => {
    const rest = texts.slice(most).map(chip)
    more.replaceWith(...rest)
    rest[0].focus()
  }, '.chip')
  return h('span.chips', texts.slice(0, most).map(chip), texts.length > most && more)
}

onSubmit($('#search form'), () => search($('#query').value))
$('#query').oninput = forgetSearch
document.onkeydown = event => {
  if (event.key === '/' && !event.target.closest('input, dialog')) {
    event.preventDefault()
    $('#query').select()
  }
}
