import assert from 'node:assert/strict'
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { text } from 'node:stream/consumers'
import { test } from 'node:test'
import { createTemporaryDirectory, getModelPath, MODEL, ROOT } from './support/model.mjs'

const { bin, version } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'))
const PROGRAM = [process.execPath, join(ROOT, bin.tramline)]
const RUN = ['run', '--model', MODEL, '--context', '512', '--temperature', '0']
const SCHEMA = { type: 'object', properties: { quantity: { type: 'integer' }, city: { enum: ['Bristol', 'Oslo'] } }, required: ['quantity', 'city'] }
const [TASK, ORDER] = ['Extract the quantity and the city as JSON.', 'Send 12 steel frames to Bristol.']

/** With no `input`, stdin stays open, as it does under `execFile`. It is written after `inputDelayMs`.
 *  `shell` is a script in which "$@" is the command. */
async function tramline(args, { input, inputDelayMs = 0, shell, cwd } = {}) {
  const [program, ...rest] = [...(shell ? ['sh', '-c', shell, 'sh'] : []), ...PROGRAM, ...args]
  const child = spawn(program, rest, { cwd, timeout: 120_000 })
  if (input !== undefined) setTimeout(() => child.stdin.end(input), inputDelayMs)
  const [stdout, stderr, [status]] = await Promise.all([text(child.stdout), text(child.stderr), once(child, 'exit')])
  return { status, stdout, stderr }
}

function folderWith(t, files) {
  const directory = createTemporaryDirectory(t)
  for (const [name, content] of Object.entries(files)) writeFileSync(join(directory, name), content)
  return directory
}

const asWindowsSaves = (content) => `\uFEFF${content.replaceAll('\n', '\r\n')}`

test('run prints only the result, however the prompt and the schema arrive', async (t) => {
  const cwd = folderWith(t, { 'schema.json': asWindowsSaves(JSON.stringify(SCHEMA, null, 2)), 'order.txt': asWindowsSaves(`${ORDER}\n`) })
  const command = [...RUN, '--schema', 'schema.json']
  const whole = await tramline([...RUN, '--schema', JSON.stringify(SCHEMA), `${TASK}\n\n${ORDER}`], { input: '' })
  assert.deepEqual({ ...whole, stdout: JSON.parse(whole.stdout) }, { status: 0, stdout: { quantity: 12, city: 'Bristol' }, stderr: '' })
  assert.deepEqual(await tramline(command, { cwd, input: `${TASK}\n\n${ORDER}\n` }), whole)
  assert.deepEqual(await tramline([...command, TASK], { cwd, input: ORDER }), whole)
  assert.deepEqual(await tramline([...command, TASK], { cwd, input: ORDER, inputDelayMs: 2000 }), whole)
  assert.deepEqual(await tramline([...command, TASK], { cwd, shell: '(sleep 2; cat order.txt) | "$@"' }), whole)

  const leftOpen = await tramline([...command, `${TASK}\n\n${ORDER}`], { cwd })
  assert.equal(leftOpen.stdout, whole.stdout)
  assert.match(leftOpen.stderr, /stdin is open and empty, so it is not read/)
})

test('an answer that is cut short exits with 1, and constrained text is then held back', async () => {
  const command = [...RUN, '--raw', '--max-tokens', '3', 'One, two, three,']
  const free = await tramline(command)
  assert.deepEqual([free.status, free.stdout], [1, ' four, five\n'])
  const held = await tramline([...command, '--regex', '[a-z ,]+!'])
  assert.deepEqual([held.status, held.stdout], [1, ''])
  assert.match(held.stderr, /raise --max-tokens or add --close/)
  const closed = await tramline([...command, '--regex', '[a-z ,]+!', '--close'])
  assert.match(`${closed.status} ${closed.stdout}`, /^0 [a-z ,]+!\n$/)
})

test('run ends quietly when its reader does', async () => {
  const { stdout, stderr } = await tramline([...RUN, '--raw', '1, 2, 3,'], { input: '', shell: '"$@" | head -c 3' })
  assert.deepEqual([stdout, stderr], [' 4,', ''])
})

test('check shows where a text fails', async (t) => {
  const grammar = 'root ::= line+\nline ::= "é=" [0-9]+ ("k" | "m")? "\\n"\n'
  const cwd = folderWith(t, { 'a.gbnf': asWindowsSaves(grammar), good: asWindowsSaves('é=1\né=2k\n'), bad: asWindowsSaves('é=1\né=2x\n') })
  assert.deepEqual(await tramline(['check', '-g', 'a.gbnf', 'good', 'bad'], { cwd }), {
    status: 1,
    stdout: 'good: fits\nbad:2:4: found "x", expected "\\n", "0" to "9", "k", "m"\n  é=2x\n     ^\n',
    stderr: '',
  })
  const firstLine = async (...args) => (await tramline(['check', ...args])).stdout.split('\n')[0]
  assert.equal(await firstLine('--choice', 'yes', '--choice', 'no', '--text', 'ye'), 'text:1:3: found the end, expected "s"')
  assert.equal(await firstLine('--regex', 'a', '--text', 'a\n'), 'text:1:2: found "\\n", expected the end')
  assert.equal(await firstLine('-s', JSON.stringify(SCHEMA), '--text', '{"quantity":1,"city":"Bergen"}'), 'text:1:24: found "e", expected "ristol\\""')
  const checkKeyOrder = (order) => tramline(['check', '-s', '{"required":["a","b"]}', '--key-order', order, '--text', '{"b":1,"a":2}'])
  assert.deepEqual(await Promise.all(['any', 'required', 'sorted'].map(async (order) => (await checkKeyOrder(order)).status)), [0, 1, 2])
  assert.equal((await tramline(['check', '--regex', '[0-9]+'], { input: '42\n' })).status, 0)
  assert.equal((await tramline(['check', '-g', '-'], { input: 'root ::= "a"*' })).status, 2)
  assert.equal((await tramline(['check', '-g', 'a.gbnf', 'good', 'good', 'bad'], { cwd, shell: '{ "$@"; echo $? >&2; } | true' })).stderr, '1\n')
})

test('pull prints the path, and doctor says what runs', async () => {
  assert.deepEqual(await tramline(['pull', MODEL]), { status: 0, stdout: `${await getModelPath()}\n`, stderr: '' })
  const { status, stdout } = await tramline(['doctor', '--model', MODEL])
  assert.equal(status, 0)
  assert.match(stdout, /^Build +source, with llama\.cpp .+\nGPU +\S.+\nMemory +\d+ MiB with a full context: weights 13\d MiB, context 180 MiB\nAvailable +\S.+\nModel +llama .+\nRuns on +\S.+\nSpeed +\d+ tokens/m)
})

test('each command has help', async () => {
  for (const name of ['run', 'check', 'pull', 'doctor']) assert.match((await tramline([name, '--help'])).stdout, new RegExp(`Usage: tramline ${name}`))
  assert.match((await tramline(['--help'])).stdout, /Exit codes/)
  assert.equal((await tramline(['--version'])).stdout, `${version}\n`)
})

test('a failure names its cause on stderr, and has the exit code of its kind', async (t) => {
  const cwd = folderWith(t, { wide: Buffer.from('\uFEFF{}', 'utf16le'), broken: 'root ::= (' })
  const cases = [
    [[], 2, /name a command/],
    [['constructor'], 2, /no command constructor/],
    [['run', 'hi'], 2, /name a model/],
    [RUN, 2, /give a prompt/],
    [[...RUN, '--frob', 'hi'], 2, /--frob/],
    [[...RUN, '--seed', 'x', 'hi'], 2, /--seed takes a number/],
    [[...RUN, '-s', '{}', '-s', '{}', 'hi'], 2, /--schema is given 2 times/],
    [[...RUN, '-s', '{}', '--regex', 'a', 'hi'], 2, /regex/],
    [[...RUN, 'word '.repeat(600)], 2, /ERR_PROMPT_TOO_LONG/],
    [[...RUN, '--image', 'missing.png', 'hi'], 2, /missing.png, which is not a file/],
    [[...RUN, '--image', 'wide', 'hi'], 2, /no vision projector/],
    [['run', '-m', 'missing.gguf', 'hi'], 3, /ERR_MODEL_NOT_FOUND/],
    [['check', '--text', 'a'], 2, /give a constraint/],
    [['check', '-s', 'missing'], 2, /missing cannot be read/],
    [['check', '-s', 'wide'], 2, /save it as UTF-8/],
    [['check', '-g', 'broken'], 2, /ERR_CONSTRAINT_INVALID/],
    [['pull', 'nonsense'], 2, /hf:owner\/repo/],
  ]
  for (const [args, code, message] of cases) {
    const { status, stdout, stderr } = await tramline(args, { cwd, input: '' })
    assert.deepEqual([status, stdout], [code, ''], stderr)
    assert.match(stderr, message)
  }
})
