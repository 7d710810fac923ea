// Selects one binary per process: a source build, else a usable GPU package, else the fastest supported CPU build.
import { existsSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { TramlineError } from '../errors'
import type { Build } from '../host'
import { findPackage, getBinaryPath, type NodeAddon, tryLoadBinary } from './packages'

interface NodeBuild extends Build {
  addon: NodeAddon
  /** Why each higher-priority GPU package was skipped. */
  skippedPackageErrors?: string[]
}

const PLATFORM = `${process.platform}-${process.arch}`
const PREBUILT_PLATFORMS = ['linux-x64', 'linux-arm64', 'darwin-arm64', 'darwin-x64', 'win32-x64', 'win32-arm64']
/** In priority order. */
const GPU_BUILDS = ['linux-x64', 'win32-x64'].includes(PLATFORM) ? ['cuda', 'vulkan'] : []

const getGpuPackageName = (build: string) => `tramline-${PLATFORM}-${build}`

function isMusl(): boolean {
  return process.platform === 'linux' && !(process.report.getReport() as { header: { glibcVersionRuntime?: string } }).header.glibcVersionRuntime
}

function getInstallHint(): string {
  const fromSource = 'build from source by installing Tramline from its git repository'
  if (!PREBUILT_PLATFORMS.includes(PLATFORM)) return `There is no prebuilt addon for ${PLATFORM}: ${fromSource}.`
  if (isMusl()) return `This system uses musl, as Alpine does, and the prebuilt addon requires glibc. Use an image such as node:slim, or ${fromSource}.`
  return 'Install tramline again with its optional dependencies, and keep it out of any bundle. In a clone, run `npm run build`.'
}

function createLoadError(failedAttempts: string[]): TramlineError {
  return new TramlineError('ERR_ADDON_LOAD', `the native addon did not load. ${getInstallHint()} Tried:${failedAttempts.map((line) => `\n- ${line}`).join('')}`)
}

function loadBinaryOrThrow(path: string, failedAttempts: string[] = []): NodeAddon {
  const addon = tryLoadBinary(path)
  if (typeof addon === 'string') throw createLoadError([...failedAttempts, addon])
  return addon
}

/** Returns the addon, the reason that it is unusable, or undefined if its package is not installed. */
function tryLoadGpuBuild(build: string, hasAvx2: boolean): NodeAddon | string | undefined {
  const lookup = findPackage(getGpuPackageName(build))
  if ('error' in lookup) return lookup.isInstalled ? lookup.error : undefined
  if (!hasAvx2) return `${getGpuPackageName(build)} requires a CPU with AVX2`
  const addon = tryLoadBinary(lookup.path)
  if (typeof addon === 'string') return addon
  const error = addon.getNoGpuReason()
  return error ? `${getGpuPackageName(build)}: ${error}` : addon
}

function selectPrebuilt(failedAttempts: string[]): NodeBuild {
  const lookup = findPackage(`tramline-${PLATFORM}`)
  if ('error' in lookup) throw createLoadError([...failedAttempts, lookup.error])
  // Only the baseline is safe to load on every CPU, so it performs the CPU feature detection.
  const baseline = loadBinaryOrThrow(lookup.path, failedAttempts)
  const cpuBuilds = baseline.getCpuBuilds()

  const supportedBuilds = [...GPU_BUILDS, ...cpuBuilds, 'baseline']
  const requestedBuild = process.env.TRAMLINE_BUILD
  if (requestedBuild && !supportedBuilds.includes(requestedBuild)) throw new TramlineError('ERR_ADDON_LOAD', `TRAMLINE_BUILD is ${requestedBuild}; expected one of ${supportedBuilds.join(', ')}`)

  const gpuErrors: string[] = []
  const candidates = supportedBuilds.slice(requestedBuild ? supportedBuilds.indexOf(requestedBuild) : 0)
  const gpuCandidates = candidates.filter((build) => GPU_BUILDS.includes(build))
  for (const name of gpuCandidates) {
    const addon = tryLoadGpuBuild(name, cpuBuilds.includes('avx2'))
    if (typeof addon === 'object') return { addon, name, skippedPackageErrors: gpuErrors }
    if (addon) gpuErrors.push(addon)
  }

  const name = candidates.find((build) => cpuBuilds.includes(build))
  const addon = name ? loadBinaryOrThrow(getBinaryPath(dirname(lookup.path), name)) : baseline
  const defaultReason = gpuCandidates.length > 0 ? `no GPU package is installed (${gpuCandidates.map(getGpuPackageName).join(' or ')})` : `TRAMLINE_BUILD is ${requestedBuild}`
  return { addon, name: name ?? 'baseline', noGpuReason: GPU_BUILDS.length > 0 ? gpuErrors.join('; ') || defaultReason : undefined }
}

function selectBuild(): NodeBuild {
  const source = getBinaryPath(join(__dirname, '..'))
  return existsSync(source) ? { addon: loadBinaryOrThrow(source), name: 'source' } : selectPrebuilt([`${source} is missing`])
}

let selectedBuild: NodeBuild | undefined

export const chooseBuild = (): NodeBuild => (selectedBuild ??= selectBuild())
