// Runs the Node tests one file at a time, since a loaded model takes every core. Arguments go to node --test.
import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { root, run } from './run.mjs'

const files = readdirSync(join(root, '__test__')).filter((name) => name.endsWith('.test.mjs'))
run([process.execPath, '--test', '--test-concurrency=1', ...process.argv.slice(2), ...files.map((name) => `__test__/${name}`)])
