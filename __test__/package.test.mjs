import assert from 'node:assert/strict'
import { spawnSync } from 'node:child_process'
import { createRequire } from 'node:module'
import { test } from 'node:test'
import * as imported from 'tramline'
import { ROOT, runScript } from './support/model.mjs'

const require = createRequire(import.meta.url)

test('package-require-and-import', () => {
  const required = require('tramline')
  assert.equal(require(ROOT), required)
  for (const name of ['loadModel', 'compileGrammar', 'loadVocabulary', 'computeMasks']) assert.equal(typeof required[name], 'function')
  for (const name of Object.keys(required)) assert.equal(imported[name], required[name], name)
})

test("a local model does not load the hub's client", async () => {
  const { stdout } = await runScript(`
    await tramline.loadModel({ model: 'missing.gguf' }).catch((error) => console.log(error.code))
    console.log(Object.keys(require.cache).some((path) => path.includes('huggingface')))`)
  assert.equal(stdout, 'ERR_MODEL_NOT_FOUND\nfalse\n')
})

test('the published types check a program', () => {
  const command = ['node_modules/typescript/bin/tsc', '--project', '__test__/types']
  const { status, stdout } = spawnSync(process.execPath, command, { cwd: ROOT, encoding: 'utf8' })
  assert.equal(status, 0, stdout)
})
