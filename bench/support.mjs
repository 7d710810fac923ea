// Functions that several benchmarks use.
import { mkdtempSync, readFileSync, rmSync } from 'node:fs'
import { createRequire } from 'node:module'
import { tmpdir } from 'node:os'
import { join, resolve } from 'node:path'

export const createArray = (length, createItem) => Array.from({ length }, (_, index) => createItem(index))
export const getSum = (values) => values.reduce((sum, value) => sum + value, 0)
export const getMedian = (values) => values.toSorted((a, b) => a - b)[values.length >> 1]
export const countVisibleCharacters = (texts) => texts.join('').replace(/\s/g, '').length

/** String options for `parseArgs`: `names` have no default, and `defaults` maps the others to theirs. */
export const createStringOptions = (names, defaults = {}) =>
  Object.fromEntries([...names, ...Object.keys(defaults)].map((name) => [name, { type: 'string', ...(name in defaults && { default: defaults[name] }) }]))

/** Reads the file at `path`, or else the file `defaultName` in this directory. */
export const readWorkloads = (path, defaultName) => JSON.parse(readFileSync(path ?? new URL(defaultName, import.meta.url), 'utf8'))

export const createObjectSchema = (properties, keywords) => ({ type: 'object', properties, required: Object.keys(properties), ...keywords })
export const createMessages = (system, user) => [{ role: 'system', content: system }, { role: 'user', content: user }]
export const formatChatml = (messages) => `${messages.map(({ role, content }) => `<|im_start|>${role}\n${content}<|im_end|>\n`).join('')}<|im_start|>assistant\n`

/** Loads the Tramline package in `directory`, or else this repository's build. */
export const requireTramline = (directory) => createRequire(import.meta.url)(directory ? resolve(directory) : 'tramline')
export const requireInstalled = (directory, name) => createRequire(join(resolve(directory), 'index.js'))(name)

/** `moduleName` selects the JSON Schema draft. */
export function createAjv(peersDirectory, moduleName = 'ajv') {
  const [Ajv, addFormats] = [moduleName, 'ajv-formats'].map((name) => requireInstalled(peersDirectory, name))
  return addFormats(new Ajv({ strict: false }))
}

/** The directory is removed when the process exits. */
export function createScratchDirectory() {
  const directory = mkdtempSync(join(tmpdir(), 'tramline-bench-'))
  process.on('exit', () => rmSync(directory, { recursive: true }))
  return directory
}

/** Resolves to the result of `call` and its wall time in milliseconds. */
export async function timeCall(call) {
  const startTime = performance.now()
  const result = await call()
  return { result, ms: performance.now() - startTime }
}

/** Like `Promise.all` over `items.map(call)`, with at most `concurrency` calls pending. */
export async function mapConcurrently(items, concurrency, call) {
  const [queue, results] = [items.entries(), []]
  async function runWorker() {
    for (const [index, item] of queue) results[index] = await call(item)
  }
  await Promise.all(createArray(concurrency, runWorker))
  return results
}
