// Locates and loads the addon's binaries.
import { existsSync, readFileSync } from 'node:fs'
import * as modules from 'node:module'
import { dirname, join } from 'node:path'
import { getErrorMessage } from '../errors'
import type { Addon, NativeJob } from '../native'

export interface CheckpointInfo {
  weight_files: string[]
  default_quant: string
  has_projector: boolean
}

export interface NodeAddon extends Addon {
  /** Validates the directory's config and tokenizer files. Returns the JSON of a `CheckpointInfo`. */
  inspectCheckpoint(directory: string): Promise<string>
  Conversion: new (directory: string, name: string, quant: string, modelPath: string, projectorPath: string) => NativeJob<void>
  /** The x64 builds that this CPU supports, excluding the baseline, fastest first. */
  getCpuBuilds(): string[]
  /** Blocks until no background task is inside llama.cpp. */
  waitForNativeCalls(): void
  /** Initializes the GPU backend. */
  getNoGpuReason(): string | null
}

export const { version: VERSION } = require('../../package.json') as { version: string }

/** Bundlers follow `require` and a call of `createRequire` by name. They would fail on a package that is not installed. */
const requireAtRunTime = Reflect.apply(modules.createRequire, undefined, [__filename]) as NodeJS.Require

/** The path of a package's binary, or the reason that it has no usable binary. */
export type PackageLookup = { path: string } | { error: string; isInstalled: boolean }

export function findPackage(name: string): PackageLookup {
  let manifestPath: string
  try {
    manifestPath = requireAtRunTime.resolve(`${name}/package.json`)
  } catch {
    return { error: `${name} is not installed: it cannot be resolved from ${__dirname}`, isInstalled: false }
  }
  const { version } = JSON.parse(readFileSync(manifestPath, 'utf8')) as { version: string }
  if (version === VERSION) return { path: getBinaryPath(dirname(manifestPath)) }
  return { error: `${name} is version ${version}; install ${name}@${VERSION}`, isInstalled: true }
}

/** The OS cannot load a library from an Electron asar archive, so packagers copy it to `.asar.unpacked`. */
export function getBinaryPath(directory: string, build?: string): string {
  return join(directory.replace(/\.asar(?=[\\/]|$)/, '.asar.unpacked'), build ? `tramline.${build}.node` : 'tramline.node')
}

/** Returns the addon, or an error message if it did not load. */
export function tryLoadBinary(path: string): NodeAddon | string {
  if (!existsSync(path)) return `${path} is missing${path.includes('.asar.unpacked') ? '; have the packager unpack **/*.node' : ''}`
  try {
    return requireAtRunTime(path) as NodeAddon
  } catch (error) {
    return `${path} did not load: ${getErrorMessage(error)}`
  }
}
