// Converts a repository of safetensors to GGUF, in the cache.
import { existsSync } from 'node:fs'
import { basename, dirname } from 'node:path'
import { callNative } from '../errors'
import { runJob } from '../job'
import { chooseBuild } from '../node/builds'
import type { CheckpointInfo } from '../node/packages'
import { prepareDirectory, type Selection } from './cache'
import { type StatusListener, withProgress } from './progress'
import type { Repository } from './repository'

const WEIGHT_FILES = ['model.safetensors', 'model.safetensors.index.json']
const METADATA_FILES = [
  'config.json', 'generation_config.json', 'tokenizer.json', 'tokenizer_config.json', 'chat_template.jinja', 'chat_template.json',
  'preprocessor_config.json', 'modules.json', '1_Pooling/config.json', 'model.safetensors.index.json',
]

export const hasSafetensors = (repository: Repository): boolean => WEIGHT_FILES.some((path) => repository.hasFile(path))

/** The weights are downloaded only once the metadata files are known to be supported. */
export async function convertCheckpoint(repository: Repository, requestedQuant: string | undefined, signal: AbortSignal, onStatus?: StatusListener): Promise<Selection> {
  const { cache, revision } = repository
  const [{ addon }, directory, name] = [chooseBuild(), cache.getSnapshotPath(revision), basename(cache.repo)]
  await repository.fetchFiles(METADATA_FILES.filter((path) => repository.hasFile(path)))
  const { weight_files, default_quant, has_projector } = JSON.parse(await callNative(() => addon.inspectCheckpoint(directory))) as CheckpointInfo
  const quant = requestedQuant ?? default_quant
  const [modelPath, projectorPath] = [cache.getConvertedPath(revision, quant), cache.getConvertedPath(revision, quant, 'mmproj-')]
  if (!existsSync(modelPath) || (has_projector && !existsSync(projectorPath))) {
    const conversion = callNative(() => new addon.Conversion(directory, name, quant, modelPath, projectorPath))
    await repository.fetchFiles(weight_files, onStatus)
    await prepareDirectory(dirname(modelPath))
    await withProgress(`Converting ${name} to ${quant}`, onStatus, async (report) => {
      await runJob(conversion, signal, (fraction) => report({ phase: 'convert', fraction }))
      report({ phase: 'convert', fraction: 1 })
    })
  }
  return { modelPaths: [modelPath], projectorPath: has_projector ? projectorPath : undefined }
}
