// Runs the constraint cases through the built package. A baseline may only rise.
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { root, run } from './run.mjs'

const runCases = (file, minPassFraction, ...flags) =>
  run([process.execPath, 'bench/conformance.mjs', '--ours', '.', '--min-pass', `${minPassFraction}`, ...flags, file])

runCases('tests/data/reported.jsonl', 1)

// These two are third-party data, so they are kept outside the project.
const baselines = {
  '../shared/cases/maskbench.jsonl.gz': { defaultOrder: 2875 / 2915, anyOrder: 2906 / 2915 },
  '../shared/cases/json-schema-suite.jsonl.gz': { defaultOrder: 518 / 526, anyOrder: 524 / 526 },
}
for (const [file, { defaultOrder, anyOrder }] of Object.entries(baselines)) {
  if (existsSync(join(root, file))) {
    runCases(file, defaultOrder)
    runCases(file, anyOrder, '--any-order')
  } else console.error(`Skipped ${file}: the file does not exist.`)
}
