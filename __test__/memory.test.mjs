import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { test } from 'node:test'
import { getModelPath, ROOT } from './support/model.mjs'

test('the memory estimate is within 10% of the peak with a full context', { skip: process.platform !== 'linux' }, async () => {
  const output = execFileSync(process.execPath, ['bench/memory.mjs', '--model', await getModelPath(), '--context', '1024'], { cwd: ROOT, encoding: 'utf8' })
  assert.ok(Math.abs(Number(/over measured: (.*)/.exec(output)[1]) - 1) < 0.1, output)
})
