// Signs in, and keeps the page up to date.

const POLL_MS = 2000
const HISTORY_MS = 5000
// An answer that takes longer than this makes the page say that it is waiting.
const PATIENCE_MS = 3000

let polls = 0
let answeredAt = null
let historyAt = -Infinity

function show () {
  showSummary()
  showCaches()
  showLimits()
  showBudgets()
  showFeeds()
  showNodes()
}

function showSilence (reason) {
  const age = answeredAt ? `The figures below are from ${clock(answeredAt)}. ` : ''
  showTroubles([{ title: 'No answer from the service', tone: 'bad', details: h('p', age + reason) }])
  $('main').className = 'outdated'
}

function showLogin () {
  fill($('#denied'), sessionStorage.cacheToken && 'That token is wrong.')
  fill($('#warnings'))
  fill($('#scope'))
  $('main').hidden = $('#health').hidden = $('#sign-out').hidden = true
  $('#login').hidden = false
  $('#token').focus()
}

async function poll () {
  clearTimeout(poll.timer)
  const turn = ++polls
  const watchdog = setTimeout(() => turn === polls && showSilence('The page is still waiting.'), PATIENCE_MS)
  const wantsHistory = performance.now() > historyAt + HISTORY_MS
  const { answers, error } = await Promise.all([api('overview'), wantsHistory && api('history')])
    .then(answers => ({ answers }), error => ({ error }))
  clearTimeout(watchdog)
  if (turn !== polls) return
  if (error?.status === 401) return showLogin()

  // A tab that nobody sees asks nothing.
  poll.timer = setTimeout(() => document.hidden || poll(), POLL_MS)
  if (error) return showSilence(error.message)
  const [overview, history] = answers
  Object.assign(latest, overview, history && { history: history.fleet })
  if (history) historyAt = performance.now()
  answeredAt = Date.now() / 1000
  Object.assign($('main'), { className: '', hidden: false })
  $('#login').hidden = true
  $('#sign-out').hidden = !sessionStorage.cacheToken
  show()
}

function signIn (token) {
  sessionStorage.cacheToken = token.trim()
  $('#token').value = ''
  poll()
}

// A fragment never reaches a server or its logs.
window.onhashchange = () => {
  const [, token] = location.hash.split('#token=')
  history.replaceState(null, '', location.pathname)
  token ? signIn(token.replace(/%([0-9a-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16)))) : poll()
}
document.onvisibilitychange = () => document.hidden || !$('#login').hidden || poll()
onSubmit($('#login'), () => signIn($('#token').value))
$('#sign-out').onclick = () => {
  sessionStorage.removeItem('cacheToken')
  location.reload()
}
$('#filter').oninput = show
window.onhashchange()
