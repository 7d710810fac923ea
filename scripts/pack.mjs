// Writes the tarballs to publish: tramline's, and that of each other package whose binaries are built.
//
//   node scripts/pack.mjs [folder]
import { cpSync, existsSync, mkdirSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join, resolve } from 'node:path'
import { npm, readJson, root } from './run.mjs'
import { compileTypeScript } from './typescript.mjs'

const destination = resolve(process.argv[2] ?? join(root, 'packed'))

/** `fill` puts the package's files into a folder. */
function pack(manifest, fill) {
  const folder = mkdtempSync(join(tmpdir(), 'tramline-pack-'))
  fill(folder)
  cpSync(join(root, 'LICENSE'), join(folder, 'LICENSE'))
  writeFileSync(join(folder, 'package.json'), `${JSON.stringify(manifest, null, 2)}\n`)
  npm(['pack', '--loglevel=warn'], { cwd: folder, env: { ...process.env, npm_config_pack_destination: destination } })
  rmSync(folder, { recursive: true })
}

/** The manifests in the clone are private, so that none is published without its binaries. */
function packCompiled(source, { private: _private, scripts: _scripts, devDependencies: _devDependencies, ...manifest }) {
  pack(manifest, (folder) => {
    compileTypeScript(source, join(folder, 'dist'))
    for (const name of ['README.md', ...manifest.files.filter((file) => file !== 'dist')]) cpSync(join(root, source, name), join(folder, name), { recursive: true })
  })
}

const main = readJson('package.json')
const platforms = readdirSync(join(root, 'npm')).map((folder) => ({ folder, ...readJson('npm', folder, 'package.json') }))
const listed = (isGpu, value) => Object.fromEntries(platforms.filter(({ prebuild }) => Boolean(prebuild.gpu) === isGpu).map(({ name }) => [name, value]))

mkdirSync(destination, { recursive: true })

// The clone's manifest lists no binary package, so that an install from git takes none of another commit.
const manifest = {
  ...main,
  optionalDependencies: listed(false, main.version),
  // Strict package managers let a package see only those that it lists.
  peerDependencies: { ...main.peerDependencies, ...listed(true, main.version) },
  peerDependenciesMeta: { ...main.peerDependenciesMeta, ...listed(true, { optional: true }) },
}
packCompiled('.', manifest)

for (const { folder: name, prebuild: _prebuild, ...own } of platforms) {
  if (!existsSync(join(root, 'npm', name, 'tramline.node'))) continue
  pack({ ...own, version: main.version, license: main.license, preferUnplugged: true }, (folder) => cpSync(join(root, 'npm', name), folder, { recursive: true }))
}

if (existsSync(join(root, 'react-native/prebuilt'))) packCompiled('react-native', { ...readJson('react-native/package.json'), version: main.version })
