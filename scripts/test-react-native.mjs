// Runs the React Native package's tests in Hermes, on a Linux machine, through the same C++ and Rust as an app.
import { createRequire } from 'node:module'
import { basename, dirname, join } from 'node:path'
import { cargoMetadata, targetFolder } from './builds.mjs'
import { buildCore } from './mobile.mjs'
import { installBuildTools, installTools } from './prerequisites.mjs'
import { output, root, run } from './run.mjs'
import { compileTypeScript } from './typescript.mjs'

const packageDirectory = join(root, 'react-native')
const work = join(targetFolder(), 'hermes')

function buildHost() {
  const core = join(work, 'core')
  buildCore({ library: core, header: core })
  const manifest = `--manifest-path=${join(packageDirectory, 'test/hermes/Cargo.toml')}`
  const hermes = cargoMetadata(manifest, '--locked').packages.find(({ name }) => name === 'hermes-engine')
  const [hermesSourceDirectory, buildDirectory] = [join(dirname(hermes.manifest_path), 'hermes-vendor'), join(work, 'build')]
  const variables = [`-DHERMES_SOURCE_DIRECTORY=${hermesSourceDirectory}`, `-DCORE_DIRECTORY=${core}`]
  run(['cmake', '--log-level=WARNING', '-G', 'Ninja', '-S', join(packageDirectory, 'test/hermes'), '-B', buildDirectory, ...variables])
  run(['ninja', '--quiet', '-C', buildDirectory, 'hermes-host'])
  return join(buildDirectory, 'hermes-host')
}

/** With Metro and its Babel preset, as an app is bundled. */
async function bundle(entry) {
  const require = createRequire(join(packageDirectory, 'package.json'))
  const [Metro, { getDefaultConfig, mergeConfig }] = [require('metro'), require('metro-config')]
  const environment = { type: 'sourceFile', filePath: join(packageDirectory, 'test/environment.js') }
  const config = mergeConfig(await getDefaultConfig(packageDirectory), {
    reporter: { update() {} },
    cacheStores: [],
    maxWorkers: 1,
    watchFolders: [packageDirectory],
    transformer: { babelTransformerPath: require.resolve('@react-native/metro-babel-transformer') },
    resolver: {
      useWatchman: false,
      unstable_enablePackageExports: false,
      resolveRequest: (context, name, platform) => (name === 'react-native' ? environment : context.resolveRequest(context, name, platform)),
    },
  })
  const out = join(work, 'bundle.js')
  await Metro.runBuild(config, { entry, out, platform: 'android', dev: false, minify: false, customTransformOptions: {}, unstable_transformProfile: 'hermes-stable' })
  return out
}

installBuildTools()
installTools('ninja', 'icu')
compileTypeScript('react-native')
const pullModel = (name) => output([process.execPath, 'dist/cli/main.js', 'pull', `hf:HuggingFaceTB/${name}`]).trim()
const [model, visionModel] = ['SmolLM2-135M-Instruct', 'SmolVLM-256M-Instruct'].map(pullModel)
const paths = { model, visionModel, projector: join(dirname(visionModel), `mmproj-${basename(visionModel)}`), image: join(root, '__test__/fixtures/rotated-receipt.jpg') }
run([buildHost(), await bundle(process.argv[2] ?? 'test/app.js'), JSON.stringify(paths)], { timeout: 300_000 })
