#!/usr/bin/env node
// Runs multi-turn tool loops, and counts the correct calls and the loops that end in an answer.
//
//   node bench/tool-loops.mjs --model MODEL.gguf [--engines direct,ai-sdk,llama-server] [--server PROGRAM]
//                             [--tasks FILE] [--limit N] [--parallel N] [--threads N] [--verbose]
import { once } from 'node:events'
import { request as httpRequest } from 'node:http'
import { json as readJson } from 'node:stream/consumers'
import { parseArgs } from 'node:util'
import { generateText, jsonSchema, stepCountIs, tool } from 'ai'
import { loadModel } from 'tramline'
import { tramline } from 'tramline/ai-sdk'
import { startServer } from './server.mjs'
import { createStringOptions, getSum, mapConcurrently, readWorkloads } from './support.mjs'

const MAX_TURNS = 4
const MAX_TOKENS = 768
const CONTEXT_PER_LOOP = 3072
const MARKUP = /<\/?tool_|"arguments"\s*:/

const { values: args } = parseArgs({
  options: {
    ...createStringOptions(['model', 'server', 'tasks', 'limit'], { engines: 'direct,ai-sdk', parallel: '8', threads: '2' }),
    verbose: { type: 'boolean' },
  },
})
const suite = readWorkloads(args.tasks, 'tool-loops.json')
const tasks = suite.tasks.slice(0, Number(args.limit ?? Infinity))
const tools = suite.tools.map((definition) => ({ type: 'function', function: definition }))
const [concurrency, threadCount] = [Number(args.parallel), Number(args.threads)]
const loadOptions = { model: args.model, n_ctx: CONTEXT_PER_LOOP * concurrency, n_parallel: concurrency, n_threads: threadCount }

/** `completeTurn` resolves to the assistant's message. Resolves to the answer, or to '' after `MAX_TURNS` turns. */
async function runLoop(prompt, execute, completeTurn) {
  const messages = [{ role: 'user', content: prompt }]
  for (let turn = 0; turn < MAX_TURNS; turn++) {
    const { isTruncated, ...message } = await completeTurn({ messages, tools, temperature: 0 })
    if (!message.tool_calls?.length) return isTruncated ? '' : message.content
    messages.push({ role: 'assistant', ...message })
    for (const { id, function: call } of message.tool_calls) {
      messages.push({ role: 'tool', tool_call_id: id, content: JSON.stringify(execute(call.name, JSON.parse(call.arguments))) })
    }
  }
  return ''
}

/** Uses node:http, since fetch times out on a response that takes five minutes. */
async function completeOnServer(server, request) {
  const body = JSON.stringify({ ...request, max_tokens: MAX_TOKENS })
  const [response] = await once(httpRequest(`${server.url}/v1/chat/completions`, { method: 'POST' }).end(body), 'response')
  const { choices, error } = await readJson(response)
  if (error) console.error(`llama-server failed: ${error.message}`)
  return error || choices[0].finish_reason === 'length' ? { isTruncated: true } : choices[0].message
}

const ENGINES = {
  async direct() {
    const llm = await loadModel(loadOptions)
    const completeTurn = async (request) => {
      const { content, reasoning_content, tool_calls, complete } = await llm.completion({ ...request, n_predict: MAX_TOKENS })
      return { content, reasoning_content, tool_calls, isTruncated: !complete }
    }
    return { run: (prompt, execute) => runLoop(prompt, execute, completeTurn), stop: () => llm.release() }
  },
  async 'ai-sdk'() {
    const llm = await loadModel(loadOptions)
    async function run(prompt, execute) {
      const createTool = ({ name, description, parameters }) => [name, tool({ description, inputSchema: jsonSchema(parameters), execute: (input) => execute(name, input) })]
      const options = { tools: Object.fromEntries(suite.tools.map(createTool)), stopWhen: stepCountIs(MAX_TURNS), maxOutputTokens: MAX_TOKENS }
      const { text, finishReason } = await generateText({ model: tramline(llm), prompt, temperature: 0, ...options })
      return finishReason === 'stop' ? text : ''
    }
    return { run, stop: () => llm.release() }
  },
  async 'llama-server'() {
    const server = await startServer(args.server, ['-m', args.model, '--jinja', '-c', loadOptions.n_ctx, '-np', concurrency, '-t', threadCount])
    return { run: (prompt, execute) => runLoop(prompt, execute, (request) => completeOnServer(server, request)), stop: server.stop }
  },
}

async function runTask(engine, { prompt, calls, answer }) {
  const [actualCalls, correctCalls] = [[], new Set()]
  const execute = (name, input) => {
    const isMatch = ([expectedName, expected]) => expectedName === name && Object.entries(expected).every(([key, value]) => input[key] === value)
    const call = calls.find(isMatch)
    actualCalls.push(`${name}(${JSON.stringify(input)})`)
    if (call) correctCalls.add(call)
    return call?.[2] ?? { error: 'not found' }
  }
  const text = await engine.run(prompt, execute)
  const isFinished = actualCalls.length > 0 && text.trim() !== '' && !MARKUP.test(text)
  if (args.verbose) console.log(`${prompt}\n  ${actualCalls.join(' ')}\n  ${JSON.stringify(text.slice(0, 300))}`)
  return { correctCount: correctCalls.size, callCount: actualCalls.length, finished: isFinished, answered: isFinished && new RegExp(answer, 'i').test(text) }
}

const rows = {}
for (const name of args.engines.split(',')) {
  const engine = await ENGINES[name]()
  const results = await mapConcurrently(tasks, concurrency, (task) => runTask(engine, task))
  await engine.stop()
  const sumField = (key) => getSum(results.map((result) => Number(result[key])))
  rows[name] = {
    'right calls': `${sumField('correctCount')}/${tasks.flatMap((task) => task.calls).length}`,
    'calls made': sumField('callCount'),
    'finished loops': `${sumField('finished')}/${tasks.length}`,
    'right answers': `${sumField('answered')}/${tasks.length}`,
  }
}
console.table(rows)
