import { rmSync } from 'node:fs'
import { join } from 'node:path'
import { installPackages } from './prerequisites.mjs'
import { root, run } from './run.mjs'

/** Compiles a package's TypeScript into an empty folder, by default its dist/. */
export function compileTypeScript(folder = '.', to = join(root, folder, 'dist')) {
  installPackages()
  installPackages(folder)
  rmSync(to, { recursive: true, force: true })
  run([process.execPath, 'node_modules/typescript/bin/tsc', '--project', folder, '--outDir', to])
}
