import { execFile } from 'node:child_process'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { after, before } from 'node:test'
import { fileURLToPath } from 'node:url'
import { promisify } from 'node:util'
import { loadModel } from 'tramline'

export const MODEL = 'hf:HuggingFaceTB/SmolLM2-135M-Instruct'
export const ROOT = fileURLToPath(new URL('../..', import.meta.url))

export const createChatRequest = (content) => ({ messages: [{ role: 'user', content }], temperature: 0 })

/** A request that runs long enough to be aborted. */
export const LONG_RUNNING_REQUEST = { prompt: 'Once upon a time', grammar: 'root ::= [a-z ]{5000}', temperature: 0, speculative: false }

const KEY_SUFFIXES = 'id at by url key name type code date time size count list path hash text flag mode kind note'.split(' ')

/** A schema that takes seconds to compile. */
export const SLOW_SCHEMA = {
  type: 'object',
  patternProperties: Object.fromEntries(KEY_SUFFIXES.map((suffix) => [`_${suffix}$`, { type: 'string' }])),
  additionalProperties: false,
}

/** The path of the GGUF file that an `hf:` model resolves to. */
export async function getModelPath(model = MODEL) {
  const { fetchModel } = await import('../../dist/hub/index.js')
  return (await fetchModel(model.slice('hf:'.length), { signal: new AbortController().signal })).modelPath
}

/** A directory that is removed after test `t`. Its name has a space, a non-ASCII letter and a URL delimiter. */
export function createTemporaryDirectory(t) {
  const directory = mkdtempSync(join(tmpdir(), 'tramline é #'))
  t.after(() => rmSync(directory, { recursive: true }))
  return directory
}

/** A model that is released after test `t`. */
export async function loadTestModel(t, options) {
  const llm = await loadModel({ model: MODEL, n_ctx: 2048, ...options })
  t.after(() => llm.release())
  return llm
}

/** One model for all the tests of a file. The `llm` property is set in a `before` hook. */
export function useSharedModel(options) {
  const shared = {}
  before(async () => (shared.llm = await loadModel({ model: MODEL, n_ctx: 2048, ...options })))
  after(() => shared.llm?.release())
  return shared
}

/**
 * Runs a CommonJS script in a new process, in which `tramline` is this package. It rejects unless the exit code is 0.
 * `prelude` is a shell command to run first.
 */
export function runScript(source, env, prelude) {
  const node = [process.execPath, '--expose-gc', '-e', `const tramline = require('tramline'); (async () => {${source}})()`]
  const [program, ...args] = prelude ? ['sh', '-c', `${prelude} && exec "$@"`, 'sh', ...node] : node
  return promisify(execFile)(program, args, { cwd: ROOT, env: { ...process.env, NODE_TEST_CONTEXT: undefined, ...env }, timeout: 120_000 })
}
