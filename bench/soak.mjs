#!/usr/bin/env node
// Concurrent mixed requests with random aborts, saves and cache clears, then cycles of loading and releasing. It fails
// on an answer that is invalid or differs from the same request's solo answer, and reports the change in memory. With
// --max-growth it fails on that too. Node's flag keeps V8 from growing its heap meanwhile.
//
//   node --max-semi-space-size=1 bench/soak.mjs [--model dense|hybrid|M] [--requests 20000] [--cycles 200] [--seed 1] [--max-growth 0.05]
//
// `dense` and `hybrid` are tiny models with random weights.
import assert from 'node:assert/strict'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { parseArgs } from 'node:util'
import { loadModel } from 'tramline'
import { z } from 'zod'
import { createRandom } from '../__test__/support/random.mjs'
import { createChatModel, serializeModel } from '../__test__/support/tiny.mjs'
import { createArray, createScratchDirectory, createStringOptions, getMedian } from './support.mjs'

const DEFAULTS = { model: 'dense', requests: '20000', cycles: '200', seed: '1', 'max-growth': 'Infinity' }
const { values: args } = parseArgs({ options: createStringOptions([], DEFAULTS) })
const { nextInt, choose } = createRandom(Number(args.seed))
const [CONCURRENCY, REQUEST_COUNT] = [4, Number(args.requests)]

const directory = createScratchDirectory()
const isTiny = ['dense', 'hybrid'].includes(args.model)
const LOAD_OPTIONS = { model: isTiny ? join(directory, 'model.gguf') : args.model, n_ctx: 1024, n_parallel: CONCURRENCY }
if (isTiny) writeFileSync(LOAD_OPTIONS.model, serializeModel(createChatModel(args.model === 'hybrid')))

const createText = (maxWordCount) => createArray(1 + nextInt(maxWordCount), () => choose(['fox', 'Lyon', '42', 'blue', 'é🦩', 'invoice', '"', 'seven'])).join(' ')
// Requests share system prompts and earlier turns, so that they reuse each other's prefixes.
const SYSTEM_TURNS = createArray(3, () => [{ role: 'system', content: createText(16) }])
const HISTORIES = createArray(6, () => [...choose(SYSTEM_TURNS), { role: 'user', content: createText(6) }, { role: 'assistant', content: createText(6) }])
const createChat = () => ({ messages: [...choose([[], ...SYSTEM_TURNS, ...HISTORIES]), { role: 'user', content: createText(8) }], seed: nextInt(1e6), n_probs: 2 })
const SCHEMA_FACTORIES = [
  () => z.strictObject({ [`key${nextInt(50)}`]: z.int().min(0).max(1 + nextInt(99)), ok: z.boolean() }),
  () => z.array(z.enum(['a', 'b', createText(1)])).max(3),
  () => z.string().max(4 + nextInt(20)),
]
const PARAMETERS = z.strictObject({ n: z.int().min(1).max(9) })
const REQUEST_FACTORIES = [
  () => ({ json_schema: choose(SCHEMA_FACTORIES)(), n_predict: 8 + nextInt(20), on_limit: choose(['cut', 'close']) }),
  () => ({ grammar: `root ::= ("invoice " [a-z]{1,${1 + nextInt(4)}}){3} "!"` }),
  () => ({ tools: [{ type: 'function', function: { name: 'f', parameters: PARAMETERS } }], tool_choice: 'f', n_predict: 80 }),
  () => ({ n_predict: nextInt(8), stop: ['.'], mirostat: nextInt(3) }),
  () => ({ n_predict: 4, negative_prompt: createText(1), cfg_scale: 1.5 }),
]

function getAnswer(request, { text, finish_reason, complete, content, tool_calls = [], completion_probabilities }) {
  if (complete) request.json_schema?.parse(JSON.parse(content))
  for (const call of tool_calls) PARAMETERS.parse(JSON.parse(call.function.arguments))
  return JSON.stringify({ text, finish_reason, completion_probabilities })
}

/** Requests, each with its answer when it runs alone, on an empty cache and without drafts. */
async function createCases(caseCount) {
  const [llm, cases] = [await loadModel({ ...LOAD_OPTIONS, n_parallel: 1 }), []]
  while (cases.length < caseCount) {
    const request = { ...createChat(), ...choose(REQUEST_FACTORIES)() }
    await llm.clearCache()
    cases.push({ request, expected: getAnswer(request, await llm.completion({ ...request, speculative: false })) })
  }
  await llm.release()
  return cases
}

const cases = await createCases(Math.ceil(REQUEST_COUNT / 10))
const counts = { compared: 0, aborted: 0, saves: 0, loads: 0, clears: 0, draftTokens: 0, cachedTokens: 0 }

async function runCompletion(llm, options) {
  const { request, expected } = choose(cases)
  let streamedText = ''
  const result = await llm.completion({ ...request, ...options }, ({ token }) => (streamedText += token))
  assert.equal(streamedText, result.text)
  if (!result.interrupted) assert.equal(getAnswer(request, result), expected)
  counts[result.interrupted ? 'aborted' : 'compared']++
  counts.draftTokens += result.draft_tokens
  counts.cachedTokens += result.tokens_cached
}

async function runOperation(llm, sessionPath, operationIndex) {
  const signal = nextInt(4) === 0 ? AbortSignal.timeout(nextInt(10)) : undefined
  // Every 100 operations include each kind, regardless of the order in which clients consume random numbers.
  const kind = (37 * operationIndex) % 100
  if (kind < 1) return llm.clearCache().then(() => counts.clears++)
  if (kind < 3) return llm.saveSession(sessionPath).catch((error) => assert.match(error.code, /^ERR_SESSION_(AMBIGUOUS|EMPTY)$/))
  if (kind < 5) return llm.loadSession(sessionPath).then(() => counts.loads++)
  if (kind < 10) return runCompletion(llm, { load_state_path: sessionPath, save_state_path: sessionPath, signal }).then(() => counts.saves++)
  if (kind < 14) return llm.embedding(createText(3), { signal }).catch((error) => assert.equal(error.code, 'ERR_ABORTED'))
  if (kind < 16) return assert.rejects(llm.completion({ ...createChat(), regex: '(' }), { code: 'ERR_CONSTRAINT_INVALID' })
  return runCompletion(llm, { signal })
}

/** Compares the last quintile of the samples with the second, since caches fill during the first. */
function reportMemory(name, samples) {
  const getQuintile = (index) => samples.slice(Math.floor((index * samples.length) / 5), Math.ceil(((index + 1) * samples.length) / 5))
  const getMedians = (key) => [1, 4].map((index) => getMedian(getQuintile(index).map((sample) => sample[key] >> 20)))
  const [earlyMiB, lateMiB] = getMedians('rss')
  const growth = lateMiB / earlyMiB - 1
  console.log(`${name}: from ${earlyMiB} to ${lateMiB} MiB (${(100 * growth).toFixed(1)}%), of which V8's heap from ${getMedians('heapTotal').join(' to ')}`)
  if (growth > Number(args['max-growth'])) process.exitCode = 1
}

const [llm, requestSamples, cycleSamples] = [await loadModel(LOAD_OPTIONS), [], []]
let startedCount = 0
async function runClient(index) {
  const sessionPath = join(directory, `session-${index}`)
  await runCompletion(llm, { save_state_path: sessionPath })
  while (startedCount++ < REQUEST_COUNT) {
    await runOperation(llm, sessionPath, startedCount)
    if (startedCount % 10 === 0) requestSamples.push(process.memoryUsage())
  }
}
await Promise.all(createArray(CONCURRENCY, runClient))
await llm.release()
console.log(counts)
assert.ok(counts.compared > REQUEST_COUNT / 2 && Object.values(counts).every((count) => count > 0))
reportMemory(`${REQUEST_COUNT} requests`, requestSamples)

for (let cycle = 0; cycle < Number(args.cycles); cycle++) {
  const model = await loadModel(LOAD_OPTIONS)
  await runCompletion(model)
  cycleSamples.push(process.memoryUsage())
  await model.release()
}
reportMemory(`${args.cycles} cycles`, cycleSamples)
