// Talks to the API, and holds its latest answers.

const base = location.pathname.replace(/\/$/, '') + '/api/'

// `node` and `fleet` are those of `overview`.
const latest = { node: null, fleet: null, history: null }

async function api (path, fields = {}, method = 'GET') {
  const headers = { 'content-type': 'application/json' }
  if (sessionStorage.cacheToken) headers.authorization = `Bearer ${sessionStorage.cacheToken.replace(/[^!-~]/g, '?')}`
  const [query, body] = method === 'GET' ? [`?${new URLSearchParams(fields)}`] : ['', JSON.stringify(fields)]
  const response = await fetch(base + path + query, { method, headers, body, signal: AbortSignal.timeout(10000) })
  const answer = await response.json().catch(() => null)
  if (response.ok && answer && !answer.error) return answer
  // A gateway in front may answer in JSON of its own.
  const message = typeof answer?.error === 'string' ? answer.error : `HTTP ${response.status}`
  throw Object.assign(new Error(message), { status: response.status, outcome: answer?.outcome })
}

// Nodes on one host are told apart by their ids.
function nodeName (id) {
  const { nodes } = latest.fleet
  const host = nodes.find(node => node.id === id)?.host
  if (!host) return `node ${id.slice(0, 6)}`
  return nodes.filter(node => node.host === host).length > 1 ? `${host} (${id.slice(0, 6)})` : host
}
