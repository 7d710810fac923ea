// An app outside the clone that has installed the packed packages, with no compiler in reach.
import { execFile, execFileSync } from 'node:child_process'
import { cpSync, mkdirSync, mkdtempSync, readdirSync, realpathSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { promisify } from 'node:util'

export const HERE = fileURLToPath(new URL('.', import.meta.url))
export const PLATFORM = `tramline-${process.platform}-${process.arch}`
export const IS_LINUX_X64 = PLATFORM === 'tramline-linux-x64'
const PACKED = process.env.TRAMLINE_PACKED ?? join(HERE, '../../packed')
const IS_WINDOWS = process.platform === 'win32'

const work = realpathSync(mkdtempSync(join(tmpdir(), 'tramline é ')))
process.on('exit', () => rmSync(work, { recursive: true, force: true }))

function bareEnvironment() {
  if (IS_WINDOWS) return { ...process.env, NODE_TEST_CONTEXT: undefined, PATH: dirname(process.execPath) }
  mkdirSync(join(work, 'bin'))
  for (const name of ['node', 'npm', 'npx', 'sh']) symlinkSync(execFileSync('which', [name], { encoding: 'utf8' }).trim(), join(work, 'bin', name))
  return { ...process.env, NODE_TEST_CONTEXT: undefined, PATH: join(work, 'bin') }
}
const bare = bareEnvironment()

/** Gives what the command prints. It rejects unless the exit code is 0. */
export async function runIn(cwd, [program, ...args], env) {
  const shell = IS_WINDOWS && /^np[mx]$/.test(program)
  return (await promisify(execFile)(program, args, { cwd, shell, env: { ...bare, ...env }, timeout: 600_000 })).stdout
}

/** The tarballs stand in for the registry, so npm still has to pick one through `optionalDependencies`. */
async function install() {
  const tarballs = readdirSync(PACKED).map((file) => [file.replace(/-\d[^/]*\.tgz$/, ''), `file:${join(PACKED, file)}`])
  const { tramline, ...overrides } = Object.fromEntries(tarballs)
  const folder = join(work, 'app')
  mkdirSync(folder)
  writeFileSync(join(folder, 'package.json'), JSON.stringify({ name: 'app', dependencies: { tramline }, overrides }))
  await runIn(folder, ['npm', 'install', '--no-audit', '--no-fund'])
  return folder
}

export const APP = await install()
export const MODEL = (await runIn(APP, ['npx', '--no', 'tramline', 'pull', 'hf:HuggingFaceTB/SmolLM2-135M-Instruct'])).trim()

export const newFolder = () => mkdtempSync(join(work, 'folder-'))

/** A copy to change. */
export function copyOfApp() {
  const folder = newFolder()
  cpSync(APP, folder, { recursive: true })
  return folder
}

/** The body of a program in which `loadModel` is bound. It prints the object and the device. */
export const MAIN_JOB = `
  loadModel({ model: ${JSON.stringify(MODEL)}, n_ctx: 256 }).then(async (llm) => {
    const json_schema = { type: 'object', properties: { quantity: { type: 'integer' }, city: { enum: ['Bristol', 'Oslo'] } }, required: ['quantity', 'city'] }
    const messages = [{ role: 'user', content: 'Extract the quantity and the city as JSON: "Send 12 steel frames to Bristol."' }]
    const { object } = await llm.completion({ messages, json_schema, temperature: 0 })
    console.log(JSON.stringify({ object, device: llm.device }))
    await llm.release()
  }).catch(({ code, message }) => console.log(JSON.stringify({ code, message })))`
export const ORDER = { quantity: 12, city: 'Bristol' }

writeFileSync(join(APP, 'main.cjs'), `const { loadModel } = require('tramline')\n${MAIN_JOB}`)
writeFileSync(join(APP, 'main.mjs'), `import { loadModel } from 'tramline'\n${MAIN_JOB}`)

export const runJob = async (folder, command = ['node', 'main.cjs'], env = {}) => JSON.parse(await runIn(folder, command, env))
