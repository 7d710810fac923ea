#!/usr/bin/env node
// Measures the overhead of each entry point over a direct call, on the first case of each kind that has a schema.
//
//   node bench/overhead.mjs --model M.gguf [--installed APP] [--workloads F] [--rounds N]
//
// --installed is a directory in which the packed package is installed. The entry points are interleaved, each with an
// empty cache, and a request's time is its minimum over the rounds. Model loading is excluded, and so is a request whose
// output differs from the direct call's, as it may with a build for another CPU.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { text } from 'node:stream/consumers'
import { fileURLToPath } from 'node:url'
import { parseArgs } from 'node:util'
import { generateText, jsonSchema, Output, streamText } from 'ai'
import * as localBuild from 'tramline'
import { tramline } from 'tramline/ai-sdk'
import { createMessages, createStringOptions, getSum, readWorkloads, requireInstalled, timeCall } from './support.mjs'

const CLI_PATH = fileURLToPath(new URL('../dist/cli/main.js', import.meta.url))
const { values: args } = parseArgs({ options: createStringOptions(['model', 'installed', 'workloads'], { rounds: '5' }) })
const tasks = readWorkloads(args.workloads, 'workloads-b.json').filter(({ schema }) => schema).map((task) => ({ ...task, user: task.cases[0].user }))

/** Creates a context for each request, as the CLI does. */
const createTimedRunner = (library, request) => async (task) => {
  const llm = await library.loadModel({ model: args.model, n_ctx: 4096 })
  const timing = await timeCall(() => request(llm, task))
  await llm.release()
  return timing
}

async function completeDirectly(llm, { system, user, schema, max_tokens }, onToken) {
  const messages = createMessages(system, user)
  return (await llm.completion({ messages, json_schema: schema, temperature: 0, n_predict: max_tokens, on_limit: 'close' }, onToken)).text
}

const createSdkOptions = (llm, { system, user, schema, max_tokens }) => ({
  model: tramline(llm), system, prompt: user, output: Output.object({ schema: jsonSchema(schema) }), temperature: 0, maxOutputTokens: max_tokens,
  providerOptions: { tramline: { on_limit: 'close' } },
})

/** Times the whole process. `startupMs` is the time of a process that loads the model and then rejects its request. */
async function runCli({ system, user, schema, max_tokens }) {
  async function spawnCli(...flags) {
    const command = [CLI_PATH, 'run', '-m', args.model, '--context', '4096', '--system', system, ...flags, '--', user]
    const child = spawn(process.execPath, command, { stdio: ['ignore', 'pipe', 'ignore'] })
    const [output] = await Promise.all([text(child.stdout), once(child, 'exit')])
    return output
  }
  const startup = await timeCall(() => spawnCli('--temperature=-1e39'))
  return { ...(await timeCall(() => spawnCli('-s', JSON.stringify(schema), '-t', '0', '-n', `${max_tokens}`, '--close'))), startupMs: startup.ms }
}

const ENTRY_POINTS = {
  direct: createTimedRunner(localBuild, completeDirectly),
  'direct, again': createTimedRunner(localBuild, completeDirectly),
  'direct, streamed': createTimedRunner(localBuild, (llm, task) => completeDirectly(llm, task, () => {})),
  ...(args.installed && { installed: createTimedRunner(requireInstalled(args.installed, 'tramline'), completeDirectly) }),
  generateText: createTimedRunner(localBuild, async (llm, task) => (await generateText(createSdkOptions(llm, task))).text),
  streamText: createTimedRunner(localBuild, (llm, task) => streamText(createSdkOptions(llm, task)).text),
  'tramline run': runCli,
}

const runs = Object.fromEntries(Object.keys(ENTRY_POINTS).map((name) => [name, tasks.map(() => [])]))
for (let round = 0; round < Number(args.rounds); round++) {
  for (const [index, task] of tasks.entries()) {
    for (const [name, runRequest] of Object.entries(ENTRY_POINTS)) runs[name][index].push(await runRequest(task))
  }
}

const getMinimum = (results, field) => Math.min(...results.map((result) => result[field] ?? 0))
const getTotalMs = (name, indices) => getSum(indices.map((index) => getMinimum(runs[name][index], 'ms') - getMinimum(runs[name][index], 'startupMs')))

function createRow(name) {
  const matchingIndices = [...tasks.keys()].filter((index) => runs[name][index][0].result.trim() === runs.direct[index][0].result.trim())
  const overhead = getTotalMs(name, matchingIndices) / getTotalMs('direct', matchingIndices) - 1
  return { requests: matchingIndices.length, ms: Math.round(getTotalMs(name, matchingIndices)), overhead: `${(100 * overhead).toFixed(1)}%` }
}
console.table(Object.fromEntries(Object.keys(ENTRY_POINTS).map((name) => [name, createRow(name)])))
