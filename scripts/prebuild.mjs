// Builds the binaries of one package under npm/, with the compiler that the environment names.
//
//   node scripts/prebuild.mjs linux-x64
import { copyFileSync, readdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { buildLibrary, PROCESSORS } from './builds.mjs'
import { licences } from './licences.mjs'
import { installBuildTools } from './prerequisites.mjs'
import { fail, readJson, root } from './run.mjs'

const [name] = process.argv.slice(2)
const names = readdirSync(join(root, 'npm'))
if (!names.includes(name)) fail(`Name one of these packages: ${names.join(', ')}.`)
const { target, gpu } = readJson('npm', name, 'package.json').prebuild

const env = {
  MACOSX_DEPLOYMENT_TARGET: '13.0',
  // Then Windows needs no Visual C++ runtime.
  ...(target.endsWith('msvc') && { LLAMA_STATIC_CRT: '1', CMAKE_MSVC_RUNTIME_LIBRARY: 'MultiThreaded', RUSTFLAGS: '-Ctarget-feature=+crt-static' }),
}

installBuildTools()
const hasSeveral = target.startsWith('x86_64') && !gpu
for (const processor of hasSeveral ? Object.keys(PROCESSORS) : ['avx2']) {
  const command = ['rustc', '--crate-type=cdylib', '--features=portable']
  const { library } = buildLibrary({ command, target, processor, gpu, env, rustc: ['-Cstrip=symbols'] })
  copyFileSync(library, join(root, 'npm', name, hasSeveral && processor !== 'baseline' ? `tramline.${processor}.node` : 'tramline.node'))
}
writeFileSync(join(root, 'npm', name, 'THIRD_PARTY_LICENSES.txt'), licences(target))
