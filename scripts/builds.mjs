// The ways in which llama.cpp can be built, as CMake settings, and the cargo call that applies them.
import { existsSync, readdirSync, readFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { fail, output } from './run.mjs'

const AVX2 = ['SSE42', 'AVX', 'AVX2', 'BMI2', 'F16C', 'FMA']
const AVX512 = [...AVX2, 'AVX512', 'AVX512_VNNI']

/** For x64. `src/llama/placement.rs` says which of them a processor can run. */
export const PROCESSORS = { baseline: [], avx512: AVX512, avx2: AVX2 }

function cmakeSettings({ target, processor, gpu }) {
  if (![undefined, 'cuda', 'vulkan'].includes(gpu)) fail(`There is no GPU build named ${gpu}. Choose cuda or vulkan.`)
  const switches = {
    ...Object.fromEntries(AVX512.map((name) => [name, PROCESSORS[processor].includes(name)])),
    CUDA: gpu === 'cuda',
    ...(gpu === 'cuda' && { CUDA_NCCL: false }),
    // The GPUs of Intel Macs are slower than their processors.
    ...(target?.startsWith('x86_64-apple') && { METAL: false }),
  }
  return Object.fromEntries(Object.entries(switches).map(([name, isOn]) => [`GGML_${name}`, isOn ? 'ON' : 'OFF']))
}

export const cargoMetadata = (...flags) => JSON.parse(output(['cargo', 'metadata', '--format-version=1', ...flags]))

export const targetFolder = () => cargoMetadata('--no-deps').target_directory

/**
 * llama-cpp-sys-2 configures CMake only once. This makes it do so again where the settings differ.
 * The objects stay, so only ggml's CPU backend is compiled anew.
 */
function forgetOtherSettings(folder, settings) {
  for (const name of existsSync(folder) ? readdirSync(folder).filter((entry) => entry.startsWith('llama-cpp-sys-2-')) : []) {
    const cache = join(folder, name, 'out/build/CMakeCache.txt')
    if (!existsSync(cache)) continue
    const text = readFileSync(cache, 'utf8')
    if (Object.entries(settings).every(([key, value]) => text.includes(`${key}:BOOL=${value}`))) continue
    for (const stale of ['output', 'out/build/CMakeCache.txt', 'out/lib', 'out/lib64']) rmSync(join(folder, name, stale), { recursive: true, force: true })
  }
}

/** Returns the library, and the folder that the crate's build script wrote to. */
export function buildLibrary({ command = ['build'], target, processor = 'avx2', gpu, rustc = [], env = {} }) {
  const settings = cmakeSettings({ target, processor, gpu })
  forgetOtherSettings(join(targetFolder(), target ?? '', 'release/build'), settings)
  // Those that are off anyway are left out, or a plain cargo command would see a change and compile again.
  const given = Object.entries(settings).filter(([key, value]) => value === 'ON' || !/AVX512|CUDA$/.test(key))
  const flags = [
    '--release', '--lib', '--locked', '--message-format=json-render-diagnostics',
    ...(gpu === 'vulkan' ? ['--features=vulkan'] : []),
    ...(target ? [`--target=${target}`] : []),
    ...(rustc.length > 0 ? ['--', ...rustc] : []),
  ]
  const report = output(['cargo', ...command, ...flags], { env: { ...process.env, ...Object.fromEntries(given), ...env } })
  const messages = report.trim().split('\n').map((line) => JSON.parse(line))
  const { filenames, package_id } = messages.findLast(({ reason, target }) => reason === 'compiler-artifact' && target.name === 'tramline')
  const { out_dir } = messages.find((message) => message.reason === 'build-script-executed' && message.package_id === package_id)
  return { library: filenames.find((file) => /\.(so|dylib|dll|a)$/.test(file)), generated: out_dir }
}
