// Two nodes of the shop on one Redis, behind a proxy that sends each request to the next node.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { createServer, request } from 'node:http'
import { tmpdir } from 'node:os'
import { createInterface } from 'node:readline'

export const TOKEN = '0123456789abcdef'

export const directory = mkdtempSync(`${tmpdir()}/page-`)
const children = []
process.on('exit', () => {
  children.forEach(child => child.kill('SIGKILL'))
  rmSync(directory, { recursive: true, force: true, maxRetries: 5 })
})

// Gives the process, with the first match of `pattern` in what it prints, and its log so far.
function start (program, args, pattern, variables) {
  const child = spawn(program, args, { cwd: directory, env: { ...process.env, NO_COLOR: '1', ...variables }, stdio: ['ignore', 'pipe', 'pipe'] })
  children.push(child)
  child.log = ''
  child.stderr.on('data', text => { child.log += text })
  const lines = createInterface(child.stdout)
  return new Promise((resolve, reject) => {
    lines.on('line', line => pattern.test(line) && resolve(Object.assign(child, { match: line.match(pattern)[0] })))
    lines.on('close', () => reject(new Error(`${program} did not start: ${child.log}`)))
  })
}

export async function listen (handle) {
  const server = createServer(handle).listen(0, '127.0.0.1')
  await once(server, 'listening')
  return `http://127.0.0.1:${server.address().port}`
}

export async function startFleet (shop, options = []) {
  const socket = `${directory}/redis.sock`
  const redis = await start('redis-server', ['--port', '0', '--unixsocket', socket, '--save', ''], /ready to accept/i)
  const nodes = []
  for (const name of ['web-1', 'web-2']) {
    const variables = { SHOP_ADMIN_TOKEN: TOKEN, CACHE_NODE_NAME: name, CACHE_NODE_VERSION: '1.4.0' }
    const node = await start(shop, ['serve', '--redis', `redis+unix://${socket}`, ...options], /http:\S+#token=\S+/, variables)
    nodes.push(Object.assign(node, { origin: new URL(node.match).origin }))
  }

  // A test can change `routed`, as a load balancer's health check would.
  const fleet = { redis, nodes, routed: nodes }
  let turn = 0
  fleet.origin = await listen((incoming, outgoing) => {
    const { method, headers, url } = incoming
    const upstream = request(fleet.routed[turn++ % fleet.routed.length].origin + url, { method, headers }, response => {
      response.pipe(outgoing.writeHead(response.statusCode, response.headers))
    })
    incoming.pipe(upstream).on('error', () => outgoing.destroy())
  })
  return fleet
}
