// Builds the TypeScript, and the addon for this machine, into dist/.
//
//   npm run build [-- --gpu cuda|vulkan]
import { copyFileSync } from 'node:fs'
import { join } from 'node:path'
import { parseArgs } from 'node:util'
import { buildLibrary } from './builds.mjs'
import { installBuildTools } from './prerequisites.mjs'
import { output, root } from './run.mjs'
import { compileTypeScript } from './typescript.mjs'

const { gpu } = parseArgs({ options: { gpu: { type: 'string' } } }).values

installBuildTools()
const lacksAvx2 = process.arch === 'x64' && !output(['rustc', '--print=cfg', '-Ctarget-cpu=native']).includes('"avx2"')
const { library } = buildLibrary({ gpu, processor: lacksAvx2 ? 'baseline' : 'avx2' })
compileTypeScript()
copyFileSync(library, join(root, 'dist/tramline.node'))
