// Every change asks first, and then says what came of it.

const OUTCOMES = {
  done: ['Done.', 'good'],
  nothing_matched: ['No match.', 'warn'],
  unknown: ['Not confirmed.', 'warn'],
  failed: ['Not done.', 'bad'],
  waiting: ['Sent.', 'dim']
}

function ask ({ question, effect, verb }) {
  const dialog = $('#question')
  fill($('#question-title'), question)
  fill($('#question-effect'), effect)
  fill($('[value=yes]', dialog), verb)
  dialog.showModal()
  // The `close` event will not do: it comes late, and could answer the next question.
  return new Promise(resolve => {
    dialog.oncancel = () => resolve(false)
    $('form', dialog).onsubmit = ({ submitter }) => {
      dialog.close()
      resolve(submitter.value === 'yes')
    }
  })
}

// Only a success goes away by itself.
function tell (outcome, message) {
  const [title, tone] = OUTCOMES[outcome]
  clearTimeout(tell.timer)
  Object.assign($('#outcome'), { className: tone, hidden: false })
  fill($('#outcome strong'), title)
  fill($('#outcome span'), message)
  if (outcome === 'done') tell.timer = setTimeout(() => { $('#outcome').hidden = true }, 10000)
}

// The focus goes to `focus` if that is given, since the button that had it may be about to go.
async function change (path, fields, { focus, ...question }) {
  if (!await ask(question)) return
  focus?.focus()
  tell('waiting', 'Waiting for the answer.')
  try {
    const { fleet } = await api(path, fields, 'POST')
    tell(fleet.outcome, fleet.message)
  } catch (error) {
    if (error.outcome || error.status < 500) tell(error.outcome ?? 'failed', error.message)
    else tell('unknown', `The node gave no answer, so the change may or may not have been made. (${error.message})`)
  }
  repeatSearch()
  poll()
}

$('#outcome button').onclick = () => { $('#outcome').hidden = true }
