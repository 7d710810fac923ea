import assert from 'node:assert/strict'
import { readdirSync, renameSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { promisify } from 'node:util'
import { createPackageWithOptions, extractAll } from '@electron/asar'
import { build } from 'esbuild'
import webpack from 'webpack'
import { APP, copyOfApp, newFolder, ORDER, PLATFORM, runJob } from './app.mjs'

/** Each writes `out/main.cjs`, and gives its errors and warnings. */
const BUNDLERS = {
  async webpack(app, isExternal) {
    const externals = isExternal ? { tramline: 'commonjs tramline' } : {}
    const output = { path: join(app, 'out'), filename: 'main.cjs' }
    const stats = await promisify(webpack)({ mode: 'production', target: 'node', context: app, entry: './main.mjs', externals, output })
    return [...stats.compilation.errors, ...stats.compilation.warnings]
  },
  async esbuild(app, isExternal) {
    const external = isExternal ? ['tramline'] : []
    const { errors, warnings } = await build({ entryPoints: [join(app, 'main.mjs')], bundle: true, platform: 'node', external, outfile: join(app, 'out/main.cjs') })
    return [...errors, ...warnings]
  },
}

for (const [name, bundle] of Object.entries(BUNDLERS)) {
  for (const isExternal of [true, false]) {
    test(`package-bundler: ${name}, with tramline ${isExternal ? 'outside' : 'inside'} the bundle`, async () => {
      const app = copyOfApp()
      assert.deepEqual(await bundle(app, isExternal), [])
      if (!isExternal) rmSync(join(app, 'node_modules/tramline'), { recursive: true })
      const result = await runJob(newFolder(), ['node', join(app, 'out/main.cjs')])
      assert.deepEqual(result.object, ORDER, result.message)
    })
  }
}

/** Electron lets JavaScript read the archive as a folder, and the system cannot. So this is a folder without the binaries. */
async function packagedApp(options) {
  const archive = join(newFolder(), 'app.asar')
  await createPackageWithOptions(APP, archive, options)
  extractAll(archive, `${archive}.folder`)
  rmSync(archive)
  renameSync(`${archive}.folder`, archive)
  for (const path of readdirSync(archive, { recursive: true })) if (path.endsWith('.node')) rmSync(join(archive, path))
  return archive
}

test('package-electron-asar', async () => {
  assert.deepEqual((await runJob(await packagedApp({ unpack: '**/*.node' }))).object, ORDER)

  const archive = await packagedApp({})
  const { code, message } = await runJob(archive)
  assert.equal(code, 'ERR_ADDON_LOAD')
  assert.ok(message.includes(`${join(`${archive}.unpacked`, 'node_modules', PLATFORM, 'tramline.node')} is missing; have the packager unpack **/*.node`), message)
})
