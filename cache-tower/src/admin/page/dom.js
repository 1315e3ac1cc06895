// Builds the page. Strings go in only as text nodes, so what comes from the server stays text.

const $ = (selector, root = document) => root.querySelector(selector)

// h('button.danger', { onclick }, 'Clear'). A child that is false or missing is left out.
function h (selector, ...children) {
  const [tag, ...classes] = selector.split('.')
  const element = document.createElement(tag)
  if (classes.length) element.className = classes.join(' ')
  if (children[0]?.constructor === Object) Object.assign(element, children.shift())
  element.append(...children.flat(Infinity).filter(child => child || child === 0))
  return element
}

// Leaves an element alone if nothing has changed, so that a selection or the focus in it survives.
function fill (element, ...children) {
  const next = h('div', children)
  if (element.filledWith?.isEqualNode(next)) return element
  element.filledWith = next.cloneNode(true)
  element.replaceChildren(...next.childNodes)
  return element
}

const button = (text, onclick, look = '') => h(`button${look}`, { type: 'button', onclick }, text)
const pill = (text, tone = 'dim') => h(`span.pill.${tone}`, text)
const field = (label, properties) => h('input', { ariaLabel: label, placeholder: label, autocomplete: 'off', ...properties })
const pairs = object => h('dl', Object.entries(object).map(([name, value]) => h('div', h('dt', name), h('dd', value))))

// On a phone, each cell shows its column's name.
function table (columns, rows) {
  const cell = (content, at) => {
    const element = h('td', h('span', content))
    element.dataset.label = columns[at]
    return element
  }
  return h('table', h('thead', h('tr', columns.map(name => h('th', name)))), h('tbody', rows.map(row => h('tr', row.map(cell)))))
}

function onSubmit (form, act) {
  form.onsubmit = event => { event.preventDefault(); act() }
  return form
}

// Keeps one element for each item, so that what the operator has opened or typed survives.
// `create` gives an element with a method `update`.
function reconcile (parent, items, idOf, create) {
  const old = new Map([...parent.children].map(child => [child.dataset.id, child]))
  const ids = new Set(items.map(idOf))
  old.forEach((child, id) => ids.has(id) || child.remove())
  items.forEach((item, at) => {
    const child = old.get(idOf(item)) ?? create(item)
    child.dataset.id = idOf(item)
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null)
    child.update(item)
  })
}

const matchesFilter = ({ name }) => name.toLowerCase().includes($('#filter').value.trim().toLowerCase())
