// The licence texts of all that a binary holds, which must travel with it.
import { readdirSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { cargoMetadata } from './builds.mjs'
import { output, root } from './run.mjs'

/** `features` are cargo's flags. Crates with the same text share one copy of it. */
export function licences(target, features = []) {
  const tree = output(['cargo', 'tree', `--target=${target}`, '--edges=normal,no-proc-macro', '--prefix=none', '--format={p}', ...features])
  const linked = new Set(tree.split('\n').map((line) => line.split(' ', 2).join(' ')))
  const crates = cargoMetadata(...features).packages.filter(({ name, version, source }) => source && linked.has(`${name} v${version}`))

  const users = new Map()
  for (const { name, version, license, authors, repository, manifest_path } of crates) {
    const folder = dirname(manifest_path)
    const files = readdirSync(folder, { withFileTypes: true }).filter((entry) => entry.isFile() && /^(licen[cs]e|copying|notice)/i.test(entry.name))
    const paths = [...files.map((file) => file.name), ...(name === 'llama-cpp-sys-2' ? ['llama.cpp/LICENSE'] : [])]
    const texts = paths.map((path) => readFileSync(join(folder, path), 'utf8').trim())
    const unstated = `Under ${license}, by ${authors.join(', ') || 'its authors'}. The text is at ${repository}.`
    for (const text of texts.length > 0 ? texts : [unstated]) users.set(text, [...(users.get(text) ?? []), `${name} ${version}`])
  }
  const sections = [...users].map(([text, names]) => `${names.join(', ')}\n\n${text}`)
  return `${[readFileSync(join(root, 'NOTICES.md'), 'utf8').trim(), ...sections].join(`\n\n${'='.repeat(80)}\n`)}\n`
}
