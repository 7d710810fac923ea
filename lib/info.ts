// Queries that require no loaded model.
import { callNative } from './errors'
import { getAddon } from './host'
import { validatePath } from './paths'
import type { BackendDeviceInfo, GGUFModelInfo } from './types'

/** A GGUF file's metadata, without the vocabulary. No weights are read. */
export async function loadLlamaModelInfo(path: string | URL): Promise<GGUFModelInfo> {
  return JSON.parse(await callNative(() => getAddon().readFileMetadata(validatePath(path, 'loadLlamaModelInfo')))) as GGUFModelInfo
}

export async function getBackendDevicesInfo(_variant?: string): Promise<BackendDeviceInfo[]> {
  return JSON.parse(await callNative(() => getAddon().getDevices())) as BackendDeviceInfo[]
}

/** Whether this build has a device of that backend, such as `'cuda'`. */
export async function isLibVariantAvailable(variant = 'default'): Promise<boolean> {
  const devices = await getBackendDevicesInfo().catch(() => [])
  return devices.some(({ backend }) => variant === 'default' || backend.toLowerCase() === variant)
}

/** Loads the addon ahead of its first use. */
export async function initLlama(_variant?: string): Promise<void> {
  getAddon()
}

/** The version of the linked llama.cpp. */
export const BuildInfo = {
  get number(): string {
    return getAddon().getLlamaVersion()
  },
  /** llama.cpp comes from a crate, which does not record the commit. */
  commit: 'unknown',
}
