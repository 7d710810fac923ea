// Models from the Hugging Face hub. This directory is imported only for an hf: model.
import { createHash } from 'node:crypto'
import { existsSync } from 'node:fs'
import { getErrorMessage, TramlineError } from '../errors'
import type { FetchOptions, ModelFiles } from '../host'
import { RepoCache, type Selection } from './cache'
import { convertCheckpoint, hasSafetensors } from './convert'
import { parseReference, type Reference } from './reference'
import { Repository } from './repository'
import { formatNames, listGgufFiles, listModels, mayBeDraftHead, selectModel, selectProjector } from './selection'

async function fetchSelection(repository: Repository, reference: Reference, { signal, onStatus, needsProjector }: FetchOptions): Promise<Selection> {
  const files = listGgufFiles(repository.files)
  const model = selectModel(files, reference)
  if (model) {
    const projectorPaths = selectProjector(files, model)?.paths ?? []
    await repository.fetchFiles([...model.paths, ...(needsProjector ? projectorPaths : [])], onStatus)
    const getLocalPath = (path: string) => repository.getLocalPath(path)
    return { modelPaths: model.paths.map(getLocalPath), projectorPath: projectorPaths.map(getLocalPath)[0] }
  }
  if (!reference.path && hasSafetensors(repository)) return convertCheckpoint(repository, reference.quant, signal, onStatus)
  const [missing, alternatives] = [reference.path ?? reference.quant, listModels(files)]
  throw repository.createMissingError(alternatives.length > 0 ? `${missing}; choose one of ${formatNames(alternatives)}` : (reference.path ?? 'GGUF model or safetensors weights'))
}

function getSelectionKey({ quant, path }: Reference): string {
  if (path) return `file-${createHash('sha1').update(path).digest('hex')}`
  return quant ? `quant-${quant}` : 'default'
}

/** The local GGUF files for what follows `hf:`. Once they are cached the hub is not asked again, so they never change by themselves. */
export async function fetchModel(referenceText: string, options: FetchOptions): Promise<ModelFiles> {
  const reference = parseReference(referenceText)
  const [cache, key] = [new RepoCache(reference.repo), getSelectionKey(reference)]
  const getProjectorPath = ({ projectorPath }: Selection) => (options.needsProjector ? projectorPath : undefined)
  try {
    let selection = await cache.readSelection(key, (path) => !mayBeDraftHead(path))
    if (!selection || ![...selection.modelPaths, getProjectorPath(selection)].every((path) => !path || existsSync(path))) {
      const repository = await Repository.open(cache, options.signal)
      selection = await fetchSelection(repository, reference, options)
      if (repository.isCurrent) await cache.writeSelection(key, repository.revision, selection)
    }
    return { modelPath: selection.modelPaths[0]!, projectorPath: getProjectorPath(selection) }
  } catch (error) {
    if (error instanceof TramlineError) throw error
    const message = `${reference.repo} could not be cached (${getErrorMessage(error)}). Set HF_HOME to a writable directory with free space`
    throw new TramlineError('ERR_MODEL_DOWNLOAD', message, { cause: error })
  }
}
