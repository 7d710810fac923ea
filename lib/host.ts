// The runtime services that the facade requires. Each entry point registers an implementation.
import type { Addon } from './native'
import type { LoadStatus } from './types/load'

/** One binary of the Rust core. */
export interface Build {
  addon: Addon
  name: string
  /** Why no GPU package was selected, on a platform that has them. */
  noGpuReason?: string
}

export const HUB_PREFIX = 'hf:'

export interface FetchOptions {
  signal: AbortSignal
  onStatus?: ((status: LoadStatus) => void) | undefined
  /** Whether to fetch the model's vision projector too, if it has one. */
  needsProjector: boolean
}

export interface ModelFiles {
  modelPath: string
  projectorPath?: string | undefined
}

export interface Host {
  /** Loads the binary on first use. */
  getBuild(): Build
  fileUrlToPath(url: string): string
  encodeBase64(bytes: Uint8Array): string
  /** `reference` is what follows `hf:`. */
  fetchModel(reference: string, options: FetchOptions): Promise<ModelFiles>
}

export let host: Host

export function setHost(implementation: Host): void {
  host = implementation
}

/** Wrap calls to it in `callNative`. */
export const getAddon = (): Addon => host.getBuild().addon
