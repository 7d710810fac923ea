import assert from 'node:assert/strict'
import { once } from 'node:events'
import { readFileSync, rmSync, statSync, utimesSync, writeFileSync } from 'node:fs'
import { createServer } from 'node:http'
import { connect } from 'node:net'
import { join, relative, sep } from 'node:path'
import { pipeline } from 'node:stream'
import { test } from 'node:test'
import { setTimeout } from 'node:timers/promises'
import { loadModel } from 'tramline'
import { createCheckpoint } from './support/checkpoint.mjs'
import { splitGguf } from './support/gguf.mjs'
import { convertCheckpoint, startHub, assertGenerates } from './support/mock-hub.mjs'
import { runScript } from './support/model.mjs'

let tiny
const getTinyGguf = async (t) => (tiny ??= await convertCheckpoint(t, createCheckpoint()))

/** A hub with one repository, `test/gguf`, whose files are the same model with a different tail each. */
async function startGgufHub(t, ...names) {
  const gguf = await getTinyGguf(t)
  return startHub(t, { 'test/gguf': Object.fromEntries(names.map((name) => [name, Buffer.concat([gguf, Buffer.from(name)])])) })
}

/** Returns its path once it has bytes. */
async function waitForPartialFile(hub) {
  while (!hub.listCached('.partial').some((path) => statSync(path).size > 0)) await setTimeout(10)
  return hub.listCached('.partial')[0]
}

const LOAD = "await tramline.loadModel({ model: 'hf:test/gguf' })"

test('the quant selects one file, with a default order', async (t) => {
  const cases = [
    [['m-Q4_K_M.gguf', 'm-Q8_0.gguf', 'mmproj-m-Q8_0.gguf'], '', 'm-Q8_0.gguf'],
    [['m.Q2_K.gguf', 'm.Q4_K_M.gguf', 'm.f16.gguf'], '', 'm.Q4_K_M.gguf'],
    [['only one.gguf', 'imatrix.gguf'], '', 'only one.gguf'],
    [['m-Q4_K_M.gguf', 'm-Q4_K.gguf'], ':q4_k', 'm-Q4_K.gguf'],
    [['m-bf16.gguf', 'deep/m-f16.gguf'], ':F16', 'deep/m-f16.gguf'],
    [['a-Q8_0.gguf', 'b-Q8_0.gguf'], ':b-Q8_0.gguf', 'b-Q8_0.gguf'],
    [['a-Q8_0.gguf', 'deep/a-Q8_0.gguf'], '/deep/a-Q8_0.gguf', 'deep/a-Q8_0.gguf'],
    [['m-Q4_K_M.gguf', 'mtp-m-Q8_0.gguf', 'eagle3-m-Q8_0.gguf', 'MTP/m-Q8_0.gguf', 'm-MTP-Q8_0.gguf'], '', 'm-Q4_K_M.gguf'],
    [['m-MTP-Q4_K_M.gguf', 'dflash-m-Q8_0.gguf'], '', 'm-MTP-Q4_K_M.gguf'],
    [['m-Q4_K_M.gguf', 'mtp-m-Q8_0.gguf'], ':mtp-m-Q8_0', 'mtp-m-Q8_0.gguf'],
  ]
  for (const [names, quant, expected] of cases) {
    const hub = await startGgufHub(t, ...names)
    await assertGenerates(`hf:test/gguf${quant}`, { mmproj: false })
    assert.deepEqual(hub.downloads, [expected])
  }
})

test('an ambiguous or missing quant lists the available models', async (t) => {
  const hub = await startGgufHub(t, 'a-Q8_0.gguf', 'b-Q8_0.gguf', '../outside-Q2_K.gguf')
  await assert.rejects(assertGenerates('hf:test/gguf'), { code: 'ERR_MODEL_AMBIGUOUS', message: /a-q8_0, b-q8_0/ })
  await assert.rejects(assertGenerates('hf:test/gguf:q2_k'), { code: 'ERR_MODEL_NOT_FOUND', message: /no q2_k; choose one of a-q8_0, b-q8_0$/ })
  await assert.rejects(assertGenerates('hf:test/gguf/c.gguf'), { code: 'ERR_MODEL_NOT_FOUND', message: /no c.gguf; choose one of/ })
  await assert.rejects(assertGenerates('hf:test/other'), { code: 'ERR_MODEL_NOT_FOUND', message: /HF_TOKEN/ })
  for (const name of ['hf:', 'hf:test', 'hf:test/..', 'hf:test/gguf:', 'hf:test/gguf:../x'])
    await assert.rejects(assertGenerates(name), { code: 'ERR_INVALID_OPTION', message: /hf:owner\/repo/ })
  await assert.rejects(assertGenerates('hf:test/gguf:a-q8_0', { n_cxt: 1 }), { code: 'ERR_INVALID_OPTION', message: /n_cxt/ })
  assert.deepEqual(hub.downloads, [])
})

test('every part of a split model is fetched', async (t) => {
  const [first, second] = splitGguf(await getTinyGguf(t))
  const hub = await startHub(t, { 'test/gguf': { 'Q8_0/m-Q8_0-00002-of-00002.gguf': second, 'Q8_0/m-Q8_0-00001-of-00002.gguf': first } })
  await assertGenerates('hf:test/gguf')
  assert.equal(hub.downloads.length, 2)
})

test('a cached model needs no hub, and is fetched again once deleted', async (t) => {
  const hub = await startGgufHub(t, 'm-Q8_0.gguf')
  await assertGenerates('hf:test/gguf')
  const [path] = hub.listCached('.gguf')
  assert.match(path, /hub.models--test--gguf.snapshots.c0ffee0+.m-Q8_0.gguf$/)
  const { requests } = hub
  await assertGenerates('hf:test/gguf')
  assert.equal(hub.requests, requests)

  rmSync(hub.listCached('blobs')[0], { recursive: true })
  await assertGenerates('hf:test/gguf')
  assert.equal(hub.downloads.length, 2)
  hub.stop()
  await assertGenerates('hf:test/gguf:q8_0')
  await assert.rejects(assertGenerates('hf:test/gguf:q4_0'), { code: 'ERR_MODEL_DOWNLOAD', message: /connection/ })
})

test('HF_HUB_OFFLINE uses only the cache', async (t) => {
  const hub = await startHub(t, { 'test/tiny': createCheckpoint(), 'test/other': createCheckpoint() })
  await assertGenerates('hf:test/tiny')
  const { requests } = hub
  process.env.HF_HUB_OFFLINE = '1'
  await assertGenerates('hf:test/tiny:f16')
  await assert.rejects(assertGenerates('hf:test/other'), { code: 'ERR_MODEL_DOWNLOAD', message: /HF_HUB_OFFLINE/ })
  assert.equal(hub.requests, requests)
})

test('a private or gated repository opens with HF_TOKEN or the token file, and the error asks for one', async (t) => {
  for (const isGated of [false, true]) {
    const hub = Object.assign(await startGgufHub(t, 'm.gguf'), { token: 'hf_mock', isGated })
    await assert.rejects(assertGenerates('hf:test/gguf'), { code: 'ERR_MODEL_NOT_FOUND', message: /HF_TOKEN or run `hf auth login`/ })
    if (isGated) writeFileSync(join(hub.home, 'token'), `${hub.token}\n`)
    else process.env.HF_TOKEN = hub.token
    await assertGenerates('hf:test/gguf')
  }
})

test('a selection of a draft head in the older cache format is replaced, and that of a model is kept', async (t) => {
  const hub = await startGgufHub(t, 'heron-Q4_K_M.gguf', 'mtp-heron-Q8_0.gguf')
  await assertGenerates('hf:test/gguf/mtp-heron-Q8_0.gguf')
  const directory = join(hub.home, 'hub/models--test--gguf')
  const writeOldSelection = (key, name) => writeFileSync(join(directory, `tramline/${key}.txt`), relative(directory, hub.listCached(`${sep}${name}`)[0]))
  writeOldSelection('default', 'mtp-heron-Q8_0.gguf')
  await assertGenerates('hf:test/gguf')
  assert.deepEqual(hub.downloads, ['mtp-heron-Q8_0.gguf', 'heron-Q4_K_M.gguf'])

  const { requests } = hub
  writeOldSelection('quant-q4_k_m', 'heron-Q4_K_M.gguf')
  await assertGenerates('hf:test/gguf:q4_k_m')
  assert.equal(hub.requests, requests)
})

test('a rate limit is retried, and a lost connection resumes', async (t) => {
  const hub = await startGgufHub(t, 'm.gguf')
  const limitedUrls = new Set()
  hub.intercept = ({ url }, response) => !limitedUrls.has(url) && limitedUrls.add(url) && response.writeHead(429, { 'retry-after': '0' }).end()
  // The stream drops bytes that are unread when its socket fails, so the connection is cut once they are on disk.
  hub.send = async (response, content) => {
    if (hub.downloads.length > 1) return response.end(content)
    response.write(content.subarray(0, 1000))
    await waitForPartialFile(hub)
    return response.destroy()
  }
  await assertGenerates('hf:test/gguf')
  assert.deepEqual([limitedUrls.size, hub.rangeStarts], [3, [0, 1000]])
})

test('a server that ignores ranges sends the file again', async (t) => {
  const hub = await startGgufHub(t, 'm.gguf')
  const { send } = hub
  hub.intercept = (request) => void delete request.headers.range
  hub.send = (response, content) => send(response, hub.downloads.length === 1 ? content.subarray(0, 1000) : content)
  await assertGenerates('hf:test/gguf')
  assert.deepEqual(hub.rangeStarts, [0, 0])
})

test('a corrupt download or a lasting server error fails and leaves no model', async (t) => {
  const hub = await startGgufHub(t, 'm.gguf')
  const { send } = hub
  const faults = [
    [/wrong size or hash/, (response, content) => response.end(Buffer.alloc(content.length))],
    [/wrong size or hash/, (response, content) => response.end(Buffer.concat([content, content]))],
    [/status 503/, (response) => response.writeHead(503, { 'retry-after': '0' }).end()],
    [/status 429/, (response) => response.writeHead(429, { 'retry-after': new Date(Date.now() + 3_600_000).toUTCString() }).end()],
  ]
  for (const [message, fault] of faults) {
    hub.send = fault
    await assert.rejects(assertGenerates('hf:test/gguf'), { code: 'ERR_MODEL_DOWNLOAD', message })
    assert.deepEqual(hub.listCached('.gguf'), [])
  }
  hub.send = send
  await assertGenerates('hf:test/gguf')
})

test('the partial file of an aborted or killed download is resumed, unless it is corrupt or stale', async (t) => {
  const cases = [
    [false, () => {}, [0, 1000]],
    [true, () => {}, [0, 1000]],
    [false, (path) => writeFileSync(path, Buffer.alloc(1000)), [0, 1000, 0]],
    [false, (path) => utimesSync(path, 0, 0), [0, 0]],
  ]
  for (const [isKilled, changePartialFile, expectedStarts] of cases) {
    const hub = await startGgufHub(t, 'm.gguf')
    const [{ send }, controller] = [hub, new AbortController()]
    hub.send = (response, content) => response.write(content.subarray(0, 1000))
    const download = isKilled ? runScript(LOAD) : assertGenerates('hf:test/gguf', { signal: controller.signal })
    const partialPath = await waitForPartialFile(hub)
    if (isKilled) download.child.kill('SIGKILL')
    controller.abort()
    await assert.rejects(download, isKilled ? { signal: 'SIGKILL' } : { code: 'ERR_ABORTED' })

    changePartialFile(partialPath)
    hub.send = send
    await assertGenerates('hf:test/gguf')
    assert.deepEqual([hub.rangeStarts, hub.listCached('.partial')], [expectedStarts, []])
  }
})

test('the proxy variables are used', async (t) => {
  const tunnels = []
  const proxy = createServer().on('connect', ({ url }, socket) => {
    tunnels.push(url)
    const upstream = connect(Number(new URL(process.env.HF_ENDPOINT).port), '127.0.0.1', () => socket.write('HTTP/1.1 200 OK\r\n\r\n'))
    pipeline(socket, upstream, socket, () => {})
  })
  await once(proxy.listen(0, '127.0.0.1'), 'listening')
  t.after(() => proxy.close())
  const proxyUrl = `http://127.0.0.1:${proxy.address().port}`
  await startGgufHub(t, 'm.gguf')
  await runScript(LOAD, { http_proxy: proxyUrl, no_proxy: '127.0.0.1' })
  assert.deepEqual(tunnels, [])
  await startGgufHub(t, 'm.gguf')
  await runScript(LOAD, { http_proxy: proxyUrl, no_proxy: 'example.test' })
  assert.deepEqual(tunnels, Array(3).fill(new URL(process.env.HF_ENDPOINT).host))
})

test('onProgress reports the download, the conversion and the loading', async (t) => {
  const [files, calls] = [createCheckpoint(), []]
  await startHub(t, { 'test/tiny': files })
  await (await loadModel({ model: 'hf:test/tiny' }, (percent, status) => calls.push({ percent, ...status }))).release()
  assert.deepEqual([...new Set(calls.map(({ phase }) => phase))], ['download', 'convert', 'load'])
  assert.ok(calls.every(({ percent }, index) => (index === 0 ? percent === 0 : percent > calls[index - 1].percent)) && calls.at(-1).percent === 100)
  const { file, downloaded_bytes, total_bytes } = calls.findLast(({ phase }) => phase === 'download')
  assert.deepEqual([file, total_bytes], ['model.safetensors', files['model.safetensors'].length])
  assert.ok(downloaded_bytes > 0.9 * total_bytes)
})

test("a repository's projector is fetched with its model, unless mmproj is false", async (t) => {
  const hub = await startGgufHub(t, 'a-Q8_0.gguf', 'b-Q8_0.gguf', 'mmproj-a-Q8_0.gguf', 'mmproj-b-F16.gguf', 'mmproj-b-Q8_0.gguf', 'mmproj-b-F32.gguf')
  await assertGenerates('hf:test/gguf:b-q8_0', { mmproj: false })
  assert.deepEqual(hub.downloads, ['b-Q8_0.gguf'])
  // These files are not projectors. That is an error only for one that the caller names.
  await assertGenerates('hf:test/gguf:b-q8_0')
  assert.deepEqual(hub.downloads, ['b-Q8_0.gguf', 'mmproj-b-Q8_0.gguf'])
  const mmproj = 'hf:test/gguf/mmproj-b-F16.gguf'
  await assert.rejects(assertGenerates('hf:test/gguf:b-q8_0', { mmproj }), { code: 'ERR_MODEL_UNSUPPORTED', message: /mmproj-b-F16.gguf .*no vision encoder/ })
})

test('processes may fetch and convert the same model at once', async (t) => {
  const expected = await getTinyGguf(t)
  const hub = await startHub(t, { 'test/tiny': createCheckpoint() })
  const loadInSubprocess = () => runScript("await tramline.loadModel({ model: 'hf:test/tiny' })")
  await Promise.all([loadInSubprocess(), loadInSubprocess(), assertGenerates('hf:test/tiny'), assertGenerates('hf:test/tiny')])
  assert.ok(readFileSync(hub.listCached('.gguf')[0]).equals(expected))
  assert.deepEqual(hub.listCached('.partial'), [])
})

test('progress shows on a terminal only', async (t) => {
  await startGgufHub(t, 'm.gguf')
  assert.deepEqual(await runScript(LOAD), { stdout: '', stderr: '' })
  await startGgufHub(t, 'm.gguf')
  const { stdout, stderr } = await runScript(`process.stderr.isTTY = true; ${LOAD}`)
  assert.equal(stdout, '')
  assert.match(stderr, /\r100% Downloading test\/gguf\/m\.gguf \([\d.]+ MB\)\n$/)
})
