// Resolves the options of `loadModel` to local files.
import { TramlineError } from './errors'
import { type FetchOptions, host, HUB_PREFIX, type ModelFiles } from './host'
import { assertOption } from './json'
import { normalizeLoadOptions } from './llama-node/options'
import { resolveAdapterPaths } from './model'
import { toPath } from './paths'
import type { LoadOptions, MultimodalOptions } from './types'

/** Separates the options that Rust takes. Its paths may still be `hf:` references. */
export function splitLoadOptions(options: LoadOptions) {
  const { embd_normalize, signal: _signal, mmproj, image_min_tokens, image_max_tokens, ...rest } = normalizeLoadOptions(options)
  if (!Number.isInteger(embd_normalize ?? 0)) throw new TramlineError('ERR_INVALID_OPTION', 'the option embd_normalize must be an integer')
  const projector = toPath(mmproj) ?? undefined
  assertOption(projector === undefined || projector === false || typeof projector === 'string', 'mmproj', 'be a path, an hf: file or false')
  for (const [name, count] of Object.entries({ image_min_tokens, image_max_tokens })) assertOption(Number.isInteger(count ?? 0), name, 'be an integer')
  const nativeOptions = {
    ...rest,
    model: toPath(rest.model),
    model_draft: toPath(rest.model_draft),
    lora_list: resolveAdapterPaths(rest.lora_list ?? []),
    image_directories: Array.isArray(rest.image_directories) ? rest.image_directories.map(toPath) : rest.image_directories,
  }
  return { nativeOptions, projector, imageLimits: { image_min_tokens, image_max_tokens } }
}

/** Downloads each `hf:` reference that is not cached. */
export async function resolveModelFiles(
  { nativeOptions, projector, imageLimits }: ReturnType<typeof splitLoadOptions>,
  fetchOptions: Omit<FetchOptions, 'needsProjector'>,
): Promise<{ options: typeof nativeOptions; projector: MultimodalOptions | undefined }> {
  const resolveSource = async (source: string, needsProjector = false): Promise<ModelFiles> =>
    typeof source === 'string' && source.startsWith(HUB_PREFIX) ? host.fetchModel(source.slice(HUB_PREFIX.length), { ...fetchOptions, needsProjector }) : { modelPath: source }
  const { model, model_draft, vocab_only, embedding } = nativeOptions
  const { modelPath, projectorPath } = await resolveSource(model, projector === undefined && !vocab_only && !embedding)
  const path = projector ? (await resolveSource(projector)).modelPath : projectorPath
  const options = { ...nativeOptions, model: modelPath, model_draft: model_draft && (await resolveSource(model_draft)).modelPath }
  return { options, projector: path === undefined ? undefined : { path, ...imageLimits } }
}
