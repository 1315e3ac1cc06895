// A card for each concurrency limit and rate: its use, and the means to change it.

const MOST_LIMITS = 24

// What sets the two kinds apart. `path` is the word for it in the API.
const CONCURRENCY = {
  path: 'limit',
  label: 'concurrency',
  used: usage => usage.in_use,
  isIdle: usage => usage.in_use + usage.queued === 0,
  describe: usage => `${usage.in_use} of ${plural(usage.limit, 'permit')} in use, ${usage.queued} waiting`,
  share: node => `${node.held} held, ${node.queued} waiting, ${count(node.refused)} refused`,
  history: name => series('limits', 'held', name),
  top: usage => usage.limit,
  atZero: 'No caller on any node will get a permit.',
  now: usage => `It is ${usage.limit} now, with ${usage.in_use} in use. Permits that are held stay held.`
}
const RATE = {
  path: 'rate',
  label: 'rate',
  used: usage => usage.used,
  isIdle: usage => usage.used === 0,
  describe: usage => `${usage.used} of ${plural(usage.limit, 'call')} used in the last ${duration(usage.period_seconds)}`,
  share: node => `${count(node.admitted)} admitted, ${node.queued} waiting, ${count(node.refused)} refused`,
  history: name => series('rates', 'admitted', name),
  top: usage => usage.limit / usage.period_seconds,
  atZero: 'No caller on any node will be admitted.',
  now: usage => `It is ${usage.limit} in ${duration(usage.period_seconds)} now. The period stays.`
}

function showLimits () {
  const { limits, rates } = latest.fleet
  const matching = [...limits.map(limit => ({ ...limit, kind: CONCURRENCY })), ...rates.map(rate => ({ keys: [], ...rate, kind: RATE }))].filter(matchesFilter)
  reconcile($('#limits'), matching.slice(0, MOST_LIMITS), limit => `${limit.kind.path} ${limit.name}`, createLimit)
  fill($('#more-limits'), matching.length > MOST_LIMITS && `${matching.length - MOST_LIMITS} more limits; filter by name to see them.`)
}

function createLimit ({ name, kind }) {
  const [title, usage, picture, split, keys] = [h('h2', { tabIndex: -1 }), h('p'), h('div.plain'), h('p.dim.note'), h('div')]
  const key = field('Key, if any', { className: 'key', oninput: () => refresh() })
  const max = field('Limit', { type: 'number', min: 0, max: 2 ** 32 - 1, required: true, className: 'max' })
  const which = () => ({ limit: name, ...key.value.trim() && { key: key.value.trim() } })
  const subject = () => [h('code', name), which().key && [' for the key ', h('code', which().key)]]
  const holders = createHolders(which, subject, title)
  // `shown` is the usage of the key in the field, once that is known.
  let limit, shown, shownKey
  let turns = 0

  const reset = button('Reset', () => change(`reset-${kind.path}`, which(), {
    question: [`Reset the ${kind.path} of `, subject(), '?'],
    effect: `Every node goes back to the limit in the code${shown ? `, which is ${shown.limit_in_code}` : ''}.`,
    verb: 'Reset',
    focus: title
  }))
  const form = onSubmit(h('form', key, max, h('button', 'Set'), reset), () => change(`set-${kind.path}`, { ...which(), max: +max.value }, {
    question: [`Set the ${kind.path} of `, subject(), ` to ${+max.value}?`],
    effect: effectOfLimit(limit, +max.value, shown, which().key),
    verb: 'Set'
  }))

  async function refresh () {
    const [turn, fields] = [++turns, which()]
    fill(title, subject())
    if (fields.key !== shownKey) {
      // Nothing of another key may stay on the card while the answer is awaited.
      [shown, shownKey] = [undefined, fields.key]
      fill(usage, '…')
      holders.show([], fields.key)
    }
    const needsMore = fields.key || limit.usage?.in_use > 0
    const found = needsMore ? await api(kind.path, fields).then(({ fleet }) => fleet, error => ({ error: error.message, status: error.status })) : limit
    if (turn !== turns) return
    shown = found.usage
    reset.hidden = !shown?.is_overridden && !limit.overridden_keys.includes(fields.key)
    fill(usage, shown
      ? [h('strong', kind.describe(shown), ' '), shown.is_overridden && pill(`set by an operator; ${shown.limit_in_code} in the code`, 'warn')]
      : h('span.warn', found.status === 400 ? found.error : 'Its use is not known while Redis does not answer.'))
    const values = kind.history(name)
    fill(picture, meter(shown ? kind.used(shown) / shown.limit : 0),
      !fields.key && chart(values, count, Math.max(peak(values), shown ? kind.top(shown) : 0) || 1))
    holders.show(found.holders ?? [], fields.key)
  }

  const card = h('div.card.limit', h('div.bar', title, pill(kind.label)), usage, picture, split, form, keys, holders)
  card.update = next => {
    limit = next
    fill(split, limit.nodes.map(node => h('span.block', `${nodeName(node.id)}: ${kind.share(node)}`)))
    fill(keys, offerKeys(limit, text => { key.value = text; key.focus(); refresh() }))
    refresh()
  }
  return card
}

const offerKeys = (limit, pick) => [['Keys in use: ', limit.keys], ['Keys that an operator has set: ', limit.overridden_keys]]
  .map(([label, keys]) => keys.length > 0 && h('p', h('span.dim', label), chips(keys, pick, 8)))

const effectOfLimit = ({ kind, keys }, max, usage, key) => [
  max === 0 && (keys.length && !key ? 'Callers without a key will all be refused.' : kind.atZero),
  usage && kind.now(usage),
  key && usage && kind.isIdle(usage) && 'Nobody is using this key, so nothing in use will change.',
  !key && (keys.length > 0 || kind === RATE) && 'Any key has a limit of its own, which will not change.',
  'It lasts until it is reset, also after restarts.'
].filter(Boolean).join(' ')
