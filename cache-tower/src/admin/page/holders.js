// The holders of a concurrency limit.

const MOST_HOLDERS = 10

// While the pointer or the focus is in the list, a permit that ends keeps its row, so none moves.
function createHolders (which, subject, focus) {
  const [list, more] = [h('ul'), h('p.dim.note')]
  const filter = field('Filter the holders', { type: 'search', oninput: () => draw() })
  let [holders, rows, shownKey] = [[], []]

  function draw (keepsRows) {
    const matching = holders.filter(holder => `${holder.label} ${holder.id}`.toLowerCase().includes(filter.value.toLowerCase()))
    const current = new Map(matching.map(holder => [holder.id, holder]))
    const kept = keepsRows ? rows.map(row => current.get(row.id) ?? { ...row, hasEnded: true }) : []
    rows = [...kept, ...matching.filter(holder => !kept.includes(holder))].slice(0, MOST_HOLDERS)
    reconcile(list, rows, holder => holder.id, createHolder)
    filter.hidden = holders.length <= MOST_HOLDERS && !filter.value
    fill(more, matching.length > MOST_HOLDERS && `The ${MOST_HOLDERS} oldest of ${plural(matching.length, 'holder')}.`)
  }

  function createHolder ({ id, label, node }) {
    const since = h('span.dim.note')
    const revoke = button('Revoke', () => revoke.ariaDisabled !== 'true' && change('revoke', { ...which(), id }, {
      question: ['Revoke the permit of ', h('code', label || id), '?'],
      effect: ['Its place in ', subject(), ` goes to the next caller. Its holder${node ? ` on ${nodeName(node)}` : ''} is told, but its work is not stopped. The permit's id is ${id}.`],
      verb: 'Revoke',
      focus
    }), '.danger')
    const row = h('li', h('span.label', label || id), since, revoke)
    row.update = ({ hasEnded = false, requested_at: requested }) => {
      revoke.ariaDisabled = hasEnded
      fill(since, hasEnded ? 'ended' : [node && `${nodeName(node)}, `, `asked ${duration(Math.max(0, Math.round(Date.now() / 1000 - requested)))} ago`])
    }
    return row
  }

  const element = h('div.holders', filter, list, more)
  element.show = (next, key) => {
    holders = next
    draw(key === shownKey && (list.matches(':hover, :focus-within') || $('#question').open))
    shownKey = key
  }
  return element
}
