// How figures read. Each kind has one form, and one that is not known is a dash.

const UNKNOWN = '–'
const sum = (items, of = item => item) => items.reduce((total, item) => total + of(item), 0)
const ifKnown = format => value => Number.isFinite(value) ? format(value) : UNKNOWN

const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 })
const count = ifKnown(value => value > 0 && value < 0.05 ? '<0.1' : compact.format(value))
const percent = ifKnown(share => share > 0 && share < 0.0005 ? '<0.1%' : `${(100 * share).toFixed(1)}%`)
const plural = (number, one, many = `${one}s`) => `${number.toLocaleString('en')} ${number === 1 ? one : many}`
const clock = seconds => new Date(1000 * seconds).toLocaleTimeString('en-GB')

// Each unit is its name, its size, and the value below which it is used.
const inUnits = units => ifKnown(value => {
  const [name, size] = units.find(([, , below]) => value < below)
  return `${+(value / size).toFixed(value / size < 10 ? 1 : 0)} ${name}`
})
const duration = inUnits([['s', 1, 1e-4], ['ms', 1e-3, 1], ['s', 1, 120], ['min', 60, 7200], ['h', 3600, 172800], ['d', 86400, Infinity]])
const bytes = inUnits([['B', 1, 2 ** 10], ['KiB', 2 ** 10, 2 ** 20], ['MiB', 2 ** 20, 2 ** 30], ['GiB', 2 ** 30, Infinity]])

// The API states a policy's durations as a config file would.
const option = text => /^[\d.]+s$/.test(text) ? duration(parseFloat(text)) : text

// A key's strings are percent-encoded, as they are in Redis.
function readable (key) {
  try { return decodeURIComponent(key) } catch { return key }
}
