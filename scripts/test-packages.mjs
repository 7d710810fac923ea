// Builds and packs this platform's packages, then tests them as installed. Arguments name the test files, if not all.
// With TRAMLINE_PACKED set, it tests the tarballs in that folder instead.
import { readdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { installPackages, installTools } from './prerequisites.mjs'
import { root, run } from './run.mjs'

const FOLDER = '__test__/packages'
const platform = `${process.platform}-${process.arch}`
const given = process.argv.slice(2)
const names = given.length > 0 ? given : readdirSync(join(root, FOLDER)).filter((name) => name.endsWith('.test.mjs'))

if (!process.env.TRAMLINE_PACKED) {
  rmSync(join(root, 'packed'), { recursive: true, force: true })
  run([process.execPath, 'scripts/prebuild.mjs', platform])
  run([process.execPath, 'scripts/pack.mjs'])
}
if (platform === 'linux-x64') installTools('qemu-x86_64')
if (names.includes('electron-example.test.mjs')) installTools('chromium')
installPackages()
installPackages(FOLDER)
run([process.execPath, '--test', '--test-concurrency=1', ...names.map((name) => `${FOLDER}/${name}`)])
