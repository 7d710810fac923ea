#!/usr/bin/env node
// Measures how the cost of each kind of constraint grows, at one size and at ten times that size.
//
//   node bench/scaling.mjs [--model M.gguf] [--package DIR] [--timeout SECONDS] [--max-rss MB] [NAME_PREFIX...]
//
// Each measurement runs in a child process, which is killed at the timeout or above the resident size. Times are CPU
// milliseconds to compile the constraint and match a valid text. The `close` cases require --model: they generate 64
// tokens and report the time that `on_limit: 'close'` adds to that of `'cut'`. The cases are model-written.
// Exits 1 if a child is killed or gives a wrong result. A refusal with a code is not a failure.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { text } from 'node:stream/consumers'
import { parseArgs } from 'node:util'
import { isMainThread, Worker } from 'node:worker_threads'
import { createArray, createStringOptions, requireTramline } from './support.mjs'

const { values: args, positionals: prefixes } = parseArgs({
  allowPositionals: true,
  options: createStringOptions(['model', 'package', 'case', 'size'], { timeout: '30', 'max-rss': '2000' }),
})

const createKeyMap = (size, value) => Object.fromEntries(createArray(size, (index) => [`key${index}`, value]))
const createSchemaCase = (json_schema, value) => [{ json_schema }, JSON.stringify(value)]
const createStringCase = (keywords, value) => createSchemaCase({ type: 'string', ...keywords }, value)
const joinWords = (count) => createArray(count, () => 'word').join(' ')

function createLinkedTypes(size) {
  const properties = Object.fromEntries(createArray(size, (index) => [`type${index}`, { $ref: `type${index}` }]))
  const $defs = Object.fromEntries(createArray(size, (index) => [`type${index}`, { $id: `type${index}`, type: 'object', properties }]))
  const schema = { $schema: 'https://json-schema.org/draft/2019-09/schema', $id: 'https://example.com/root', $ref: 'type0', $defs }
  return createSchemaCase(schema, { type1: { type2: {} } })
}

/** By name: the base size, and a function from a size to a constraint and a text that it allows. */
const MATCH_CASES = {
  'word count': [2000, (size) => createStringCase({ pattern: `^(\\S+\\s*){1,${2.5 * size}}$` }, joinWords(size))],
  'ambiguous repetition': [2000, (size) => [{ regex: `(\\w{1,20}\\s?|\\d+){1,${2.5 * size}}` }, joinWords(size)]],
  'forbidden word': [3000, (size) => createStringCase({ pattern: '^(?!.*(TODO|lorem)).*$', maxLength: size }, joinWords(size / 5))],
  'word boundary': [3000, (size) => createStringCase({ pattern: '\\bcat\\b', maxLength: size }, `${joinWords(size / 5 - 1)} cat`)],
  'optional run': [15_000, (size) => [{ regex: '[xy]?'.repeat(size) }, 'x'.repeat(size)]],
  'alternating optional run': [15_000, (size) => [{ regex: 'x?y?'.repeat(size / 2) }, 'xy']],
  'lark right recursion': [800, (size) => [{ lark: 'start: item "," start | item\nitem: "a"' }, createArray(size, () => 'a').join()]],
  'lark ambiguity': [800, (size) => [{ lark: 'start: sum\nsum: sum "+" sum | "a"' }, createArray(size, () => 'a').join('+')]],
  'gbnf right recursion': [800, (size) => [{ grammar: 'root ::= "a," root | "a"' }, createArray(size, () => 'a').join()]],
  oneOf: [500, (size) => createSchemaCase({ oneOf: createArray(size, (index) => ({ const: `value${index}` })) }, 'value7')],
  anyOf: [1000, (size) => createSchemaCase({ anyOf: createArray(size, (index) => ({ const: `value${index}` })) }, 'value7')],
  uniqueItems: [500, (size) => createSchemaCase({ type: 'array', items: { type: 'string' }, uniqueItems: true }, createArray(size, (index) => `item${index}`))],
  'optional keys': [2000, (size) => createSchemaCase({ type: 'object', properties: createKeyMap(size, { type: 'integer' }) }, createKeyMap(size, 1))],
  'required keys': [4000, (size) => createSchemaCase({ type: 'object', required: Object.keys(createKeyMap(size)) }, createKeyMap(size, 1))],
  'linked types': [8, createLinkedTypes],
}

const wrapProperty = (value) => ({ type: 'object', properties: { note: { type: 'string', minLength: 300 }, value }, required: ['note', 'value'] })

/** By name: the base size, and a function from a size to the schema of a value that the suffix must contain. */
const CLOSE_CASES = {
  'close lookbehind': [100, (size) => ({ type: 'string', pattern: '(?<=\\$)\\d+', minLength: size })],
  'close backreference': [10, (size) => ({ type: 'string', pattern: `^([a-z]{${size}})-(?!\\1)[a-z]{${size}}$` })],
  'close format regex': [100, (size) => ({ type: 'string', format: 'regex', minLength: size })],
  'close minLength': [2000, (size) => ({ type: 'string', minLength: size })],
  'close unique strings': [100, (size) => ({ type: 'array', items: { type: 'string' }, uniqueItems: true, minItems: size })],
}

async function measureCpuMs(task) {
  const start = process.cpuUsage()
  await task()
  const { user, system } = process.cpuUsage(start)
  return (user + system) / 1000
}

async function runMatchCase({ compileGrammar, loadVocabulary }, [constraint, validText]) {
  const vocabulary = await loadVocabulary(createArray(95, (index) => String.fromCharCode(32 + index)))
  let outcome
  const cpuMs = await measureCpuMs(async () => {
    try {
      const grammar = await compileGrammar(constraint)
      const matcher = grammar.matcher(vocabulary)
      // The masks at the start, where the lexer's remaining search is largest.
      for (const character of validText.slice(0, 8)) if (matcher.validTokens().length > 0) matcher.acceptString(character)
      outcome = grammar.accepts(validText) ? 'ok' : 'WRONG'
    } catch (error) {
      outcome = error.code?.startsWith('ERR_CONSTRAINT') && !error.message.includes('backtrace') ? error.code : 'WRONG'
    }
  })
  return { cpuMs, outcome }
}

async function runCloseCase({ loadModel }, schema) {
  const llm = await loadModel({ model: args.model, n_ctx: 512, n_threads: 1 })
  const request = { prompt: 'A long note in JSON:', json_schema: wrapProperty(schema), temperature: 0, speculative: false, n_predict: 64 }
  const measureRequest = (on_limit) => measureCpuMs(() => llm.completion({ ...request, on_limit }))
  await measureRequest('cut')
  const [cutMs, closeMs] = [await measureRequest('cut'), await measureRequest('close')]
  await llm.release()
  return { cpuMs: closeMs - cutMs, outcome: `${(closeMs / cutMs).toFixed(2)}x cut` }
}

async function runChild() {
  // A native call blocks the main thread, so a worker thread polls the resident size.
  new Worker(new URL(import.meta.url), { argv: process.argv.slice(2) }).unref()
  const tramline = requireTramline(args.package)
  const [runCase, [, createCase]] = args.case in MATCH_CASES ? [runMatchCase, MATCH_CASES[args.case]] : [runCloseCase, CLOSE_CASES[args.case]]
  const result = await runCase(tramline, createCase(Number(args.size)))
  console.log(JSON.stringify({ ...result, rssMb: Math.round(process.resourceUsage().maxRSS / 1024) }))
}

async function measureInChild(name, size) {
  const childArguments = [...process.argv.slice(1), '--case', name, '--size', String(size)]
  const child = spawn(process.execPath, childArguments, { stdio: ['ignore', 'pipe', 'inherit'], timeout: 1000 * args.timeout, killSignal: 'SIGKILL' })
  const [output, [exitCode]] = await Promise.all([text(child.stdout), once(child, 'exit')])
  return exitCode === 0 ? JSON.parse(output) : { outcome: child.killed ? 'TIMEOUT' : 'KILLED' }
}

async function runParent() {
  const cases = Object.entries({ ...MATCH_CASES, ...(args.model && CLOSE_CASES) })
  console.log('| case | size | CPU ms | ten times the size | MB | outcomes |\n|---|---|---|---|---|---|')
  for (const [name, [size]] of cases.filter(([key]) => prefixes.length === 0 || prefixes.some((prefix) => key.startsWith(prefix)))) {
    const [small, large] = [await measureInChild(name, size), await measureInChild(name, 10 * size)]
    const outcomes = [...new Set([small.outcome, large.outcome])].join(', ')
    console.log(`| ${[name, size, small.cpuMs?.toFixed(0), large.cpuMs?.toFixed(0), large.rssMb, outcomes].join(' | ')} |`)
    if (/WRONG|TIMEOUT|KILLED/.test(outcomes)) process.exitCode = 1
  }
}

if (!isMainThread) setInterval(() => process.memoryUsage.rss() > args['max-rss'] * 2 ** 20 && process.kill(process.pid, 'SIGKILL'), 50)
else await (args.case ? runChild() : runParent())
