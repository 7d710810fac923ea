import { spawnSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'

export const root = fileURLToPath(new URL('..', import.meta.url))

export function fail(message) {
  console.error(message)
  process.exit(1)
}

export const isInstalled = (program) => !spawnSync(program, ['--version'], { stdio: 'ignore' }).error

/** Shows a command, runs it in the project's root, and ends this script if it fails. */
export function run([program, ...args], options = {}) {
  console.error(`$ ${[program, ...args].join(' ')}`)
  const { error, status, stdout } = spawnSync(program, args, { cwd: root, stdio: 'inherit', ...options })
  if (status !== 0) fail(`${program} failed${error ? `: ${error.message}` : '.'}`)
  return stdout
}

/** Runs a command as `run` does, and returns what it prints. */
export const output = (command, options) => run(command, { stdio: ['ignore', 'pipe', 'inherit'], encoding: 'utf8', maxBuffer: Infinity, ...options })

/** On Windows npm is a batch file, which only a shell can start. */
export const npm = (args, options) => run(['npm', ...args], { shell: process.platform === 'win32', ...options })

export const readJson = (...path) => JSON.parse(readFileSync(join(root, ...path), 'utf8'))
