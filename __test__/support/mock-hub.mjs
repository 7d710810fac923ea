import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs'
import { createServer } from 'node:http'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { loadModel } from 'tramline'

const REVISION = 'c0ffee'.padEnd(40, '0')

function createTreeEntry([path, content], isMasked) {
  const size = Buffer.byteLength(content)
  const digest = (algorithm) => createHash(algorithm).update(content).digest('hex')
  return { type: 'file', path, size, oid: digest('sha1'), ...(Buffer.isBuffer(content) && { lfs: { oid: isMasked ? '*'.repeat(64) : digest('sha256'), size } }) }
}

/** Serves `repos`, a map of names to files, on loopback, and points this process at it with an empty cache. */
export async function startHub(t, repos) {
  const home = mkdtempSync(join(tmpdir(), 'tramline-hub-'))
  const hub = {
    requests: 0,
    downloads: [],
    /** The first byte that each download requested. */
    rangeStarts: [],
    token: undefined,
    /** Whether files are listed without the token, with their hashes masked. */
    isGated: false,
    /** May answer any request, and then returns true. */
    intercept: () => false,
    /** `content` is the requested range. */
    send: (response, content) => response.end(content),
    home,
    listCached: (suffix) => readdirSync(home, { recursive: true }).filter((path) => path.endsWith(suffix)).map((path) => join(home, path)),
    stop() {
      server.close()
      server.closeAllConnections()
    },
  }

  const server = createServer((request, response) => {
    hub.requests++
    if (hub.intercept(request, response)) return
    const route = /^(?:\/api\/models)?\/([^/]+\/[^/]+)\/(revision|tree|resolve)\/[^/?]+\/?([^?]*)/
    const [, repo, action, path] = route.exec(decodeURIComponent(request.url))
    const files = repos[repo]
    const isDenied = hub.token && request.headers.authorization !== `Bearer ${hub.token}`
    if (!files || (isDenied && (!hub.isGated || action === 'resolve'))) return response.writeHead(401).end()
    if (action !== 'resolve') return response.end(JSON.stringify(action === 'tree' ? Object.entries(files).map((entry) => createTreeEntry(entry, isDenied)) : { sha: REVISION }))
    hub.downloads.push(path)
    const start = Number(/^bytes=(\d+)-$/.exec(request.headers.range)?.[1] ?? 0)
    hub.rangeStarts.push(start)
    response.statusCode = start > 0 ? 206 : 200
    return hub.send(response, Buffer.from(files[path]).subarray(start))
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')

  for (const name of ['HF_TOKEN', 'HF_TOKEN_PATH', 'http_proxy', 'HTTP_PROXY', 'HF_HUB_OFFLINE', 'HF_HUB_CACHE', 'HUGGINGFACE_HUB_CACHE']) delete process.env[name]
  Object.assign(process.env, { HF_HOME: home, HF_ENDPOINT: `http://127.0.0.1:${server.address().port}` })
  t.after(() => {
    hub.stop()
    rmSync(home, { recursive: true, force: true })
  })
  return hub
}

/** Loads a model, checks that it generates, and releases it. */
export async function assertGenerates(model, options) {
  const llm = await loadModel({ model, n_threads: 1, ...options })
  try {
    const { text } = await llm.completion({ prompt: 'ab', grammar: 'root ::= "ok"' })
    if (text !== 'ok') throw new Error(`${model} wrote ${text}`)
  } finally {
    await llm.release()
  }
}

/** The GGUF file that a checkpoint's files become. */
export async function convertCheckpoint(t, files, quant = 'q8_0') {
  const hub = await startHub(t, { 'test/tiny': files })
  await assertGenerates(`hf:test/tiny:${quant}`)
  return readFileSync(hub.listCached('.gguf')[0])
}
