// The history, and its charts. A step for which no node reported is NaN, and leaves a gap.

// One figure of one cache or limit, for each step. Without a name, the sum over all.
function series (kind, figure, name) {
  const { known = [], [kind]: all = {} } = latest.history ?? {}
  const lists = name === undefined ? Object.values(all) : Object.hasOwn(all, name) ? [all[name]] : []
  return known.map((isKnown, at) => isKnown ? sum(lists, figures => figures[figure]?.[at] ?? 0) : NaN)
}

// One figure as a share of another, for each step.
function shares (part, whole, name) {
  const wholes = series('caches', whole, name)
  return series('caches', part, name).map((value, at) => value / wholes[at])
}

const hitRates = name => shares('hits', 'calls', name)

// How many hits were compared with the origin in the whole history, and how many of them differed.
function staleness (name) {
  const total = figure => Math.round(sum(series('caches', figure, name), rate => rate || 0) * (latest.history?.step_seconds ?? 0))
  return { verified: total('verified'), diverged: total('diverged') }
}

const peak = values => Math.max(0, ...values.filter(Number.isFinite))
const hitTone = share => share >= 0.8 ? 'good' : share < 0.5 ? 'warn' : 'plain'

function svg (tag, attributes, ...children) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag)
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value))
  element.append(...children)
  return element
}

// Pointing at it shows a step's time and value.
function chart (values, format, top = peak(values) || 1) {
  const runs = [[]]
  values.forEach((value, at) => Number.isFinite(value) ? runs.at(-1).push([at, (20 - 20 * Math.min(1, value / top)).toFixed(1)]) : runs.push([]))
  const drawn = runs.filter(run => run.length)
  const line = run => `M${run.join('L')}h0`
  const picture = svg('svg', { viewBox: `0 0 ${Math.max(1, values.length - 1)} 20`, preserveAspectRatio: 'none', 'aria-hidden': true },
    svg('path', { class: 'area', d: drawn.map(run => `${line(run)}V20H${run[0][0]}Z`).join('') }),
    svg('path', { class: 'line', d: drawn.map(line).join('') }))
  const element = h('span.chart', picture)
  const { end, step_seconds: step } = latest.history ?? {}
  element.dataset.end = end
  element.onpointermove = ({ clientX }) => {
    const { left, width } = element.getBoundingClientRect()
    const at = Math.round((clientX - left) / width * (values.length - 1))
    if (at in values) element.dataset.tip = `${clock(end - step * (values.length - 1 - at))}  ${format(values[at])}`
  }
  return element
}
