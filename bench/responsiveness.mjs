#!/usr/bin/env node
// Latencies that a host observes: abort, release and exit, the delay that one request causes another, event-loop delay,
// idle CPU, prefix reuse in a chat, and how cost grows with the input.
//
//   node bench/responsiveness.mjs --model M.gguf [--sections stopping,interference,chat,growth]
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { monitorEventLoopDelay } from 'node:perf_hooks'
import { setTimeout as sleep } from 'node:timers/promises'
import { parseArgs } from 'node:util'
import { compileGrammar, loadModel } from 'tramline'
import { SLOW_SCHEMA } from '../__test__/support/model.mjs'
import { createArray, createStringOptions, timeCall } from './support.mjs'

const { model, sections } = parseArgs({ options: createStringOptions(['model', 'sections']) }).values
const LOAD_OPTIONS = { model, n_ctx: 8192, n_parallel: 2 }
const createText = (wordCount, seed) => createArray(wordCount, (index) => [' red', ' boat', ' sails', ' north', ' slowly'][(index * index + seed) % 5]).join('')

const SLOW_REQUESTS = {
  compilation: { prompt: 'Once', json_schema: SLOW_SCHEMA },
  prefill: { prompt: createText(3000, 0) },
  decode: { prompt: 'Once', ignore_eos: true },
}

const measureMilliseconds = async (call) => (await timeCall(call)).ms

async function measureAbort(llm, request, delay) {
  await llm.clearCache()
  const controller = new AbortController()
  const result = llm.completion({ ...request, signal: controller.signal }, () => {})
  await sleep(delay)
  return measureMilliseconds(() => (controller.abort(), result))
}

async function measureRelease(request, delay) {
  const llm = await loadModel(LOAD_OPTIONS)
  llm.completion(request)
  await sleep(delay)
  return measureMilliseconds(() => llm.release())
}

async function measureExit(request, delay) {
  const source = `require('tramline').loadModel(${JSON.stringify(LOAD_OPTIONS)}).then((llm) => {
    llm.completion(${JSON.stringify(request)})
    setTimeout(() => (require('node:fs').writeSync(1, String(Date.now())), process.exit()), ${delay})
  })`
  const child = spawn(process.execPath, ['-e', source], { stdio: ['ignore', 'pipe', 'inherit'] })
  const [[exitCallTime]] = await Promise.all([once(child.stdout, 'data'), once(child, 'exit')])
  return Date.now() - Number(exitCallTime)
}

async function reportStopping(llm) {
  const eventLoopDelay = monitorEventLoopDelay({ resolution: 1 })
  eventLoopDelay.enable()
  for (const [phase, request] of Object.entries(SLOW_REQUESTS)) {
    const latencies = { abort: [], release: [], exit: [] }
    for (let round = 0; round < 15; round++) latencies.abort.push(await measureAbort(llm, request, 60 + 31 * round))
    for (let round = 0; round < 4; round++) {
      latencies.release.push(await measureRelease(request, 100 + 217 * round))
      latencies.exit.push(await measureExit(request, 100 + 217 * round))
    }
    console.log(`during ${phase}, at most:`, Object.entries(latencies).map(([name, values]) => `${name} ${Math.max(...values).toFixed(1)} ms`).join(', '))
  }
  eventLoopDelay.disable()
  console.log(`event-loop delay: p99 ${(eventLoopDelay.percentile(99) / 1e6).toFixed(1)} ms, at most ${(eventLoopDelay.max / 1e6).toFixed(1)} ms`)

  const initialUsage = process.cpuUsage()
  await sleep(2000)
  const { user, system } = process.cpuUsage(initialUsage)
  console.log(`idle for 2 s: ${((user + system) / 1000).toFixed(1)} ms of CPU`)
}

async function reportInterference(llm) {
  for (const [phase, request] of Object.entries(SLOW_REQUESTS)) {
    await llm.clearCache()
    const chunkTimes = []
    await llm.completion({ prompt: 'Twice', ignore_eos: true, seed: 1, speculative: false }, () => {
      chunkTimes.push(performance.now())
      if (chunkTimes.length === 3) llm.completion(request)
      if (chunkTimes.length === 12) llm.stopCompletion()
    })
    const gaps = chunkTimes.slice(1).map((time, index) => time - chunkTimes[index])
    console.log(`gap in a stream: ${gaps[1].toFixed(0)} ms alone, at most ${Math.max(...gaps).toFixed(0)} ms beside another request's ${phase}`)
  }
}

async function reportChat(llm) {
  const [messages, counts] = [[{ role: 'system', content: `You describe harbours.${createText(100, 1)}` }], []]
  let previousLength = 0
  for (let turn = 0; turn < 10; turn++) {
    messages.push({ role: 'user', content: `What lies at berth ${turn}?${createText(5 + turn, turn)}` })
    const { content, tokens_evaluated, tokens_cached, tokens_predicted } = await llm.completion({ messages, temperature: 0, n_predict: 24 })
    messages.push({ role: 'assistant', content })
    counts.push(`${tokens_evaluated - tokens_cached}/${tokens_evaluated - previousLength}`)
    previousLength = tokens_evaluated + tokens_predicted
  }
  console.log(`prefilled/new tokens in each turn of a ${previousLength}-token chat: ${counts.join(' ')}`)
}

async function reportGrowth(llm) {
  const createSchema = (keyCount) => ({ type: 'object', properties: Object.fromEntries(createArray(keyCount, (key) => [`key_${key}`, { type: 'integer', maximum: key }])) })
  const workloads = {
    'prompt tokens': [400, (size) => llm.completion({ prompt: createText(size, size / 400), n_predict: 1 })],
    'output tokens': [150, (size) => llm.completion({ prompt: 'Once', ignore_eos: true, n_predict: size, seed: 1, speculative: false }, () => {})],
    'schema keys': [200, async (size) => (await compileGrammar({ json_schema: createSchema(size) })).matcher(llm.vocabulary).mask()],
    'queued requests': [30, (size) => Promise.all(createArray(size, () => llm.completion({ prompt: 'Say', choices: ['a'] })))],
  }
  await llm.clearCache()
  for (const [name, [size, runWorkload]] of Object.entries(workloads)) {
    const [baseline, tenfold] = [await measureMilliseconds(() => runWorkload(size)), await measureMilliseconds(() => runWorkload(10 * size))]
    console.log(`${name}: ${size} take ${baseline.toFixed(0)} ms, and ten times as many ${(tenfold / baseline).toFixed(1)} times as long`)
  }
}

const REPORTS = { stopping: reportStopping, interference: reportInterference, chat: reportChat, growth: reportGrowth }
const llm = await loadModel(LOAD_OPTIONS)
for (const name of sections?.split(',') ?? Object.keys(REPORTS)) await REPORTS[name](llm)
await llm.release()
