import { assertSignal, onAbort, rejectOnAbort } from './abort'
import { callNative, TramlineError } from './errors'
import { getAddon } from './host'
import { runJob } from './job'
import { assertCallback, assertOptions, toJson } from './json'
import { Model } from './model'
import { resolveModelFiles, splitLoadOptions } from './model-files'
import type { LoadOptions, LoadProgressCallback, LoadStatus, MemoryEstimate } from './types'

/** Each phase takes this part of the percentage that remains when it starts, since the later phases are not yet known. */
const PHASE_WEIGHTS = { download: 0.8, convert: 0.6, load: 1 }

/** Calls `onProgress` whenever the percentage of all phases rises. It stays below 100. */
function createStatusListener(onProgress: LoadProgressCallback): (status: LoadStatus) => void {
  let [lastPercent, startPercent] = [-1, 0]
  let lastPhase: LoadStatus['phase'] | undefined
  return (status) => {
    if (status.phase !== lastPhase || (status.phase === 'download' && status.downloaded_bytes === 0)) [lastPhase, startPercent] = [status.phase, Math.min(lastPercent + 1, 99)]
    const percent = Math.floor(startPercent + (99 - startPercent) * PHASE_WEIGHTS[status.phase] * status.fraction)
    if (percent > lastPercent) onProgress((lastPercent = percent), status)
  }
}

async function openModel(options: LoadOptions, signal: AbortSignal, onStatus: (status: LoadStatus) => void): Promise<Model> {
  const parts = splitLoadOptions(options)
  const createJob = (nativeOptions: object) => callNative(() => getAddon().load(toJson(nativeOptions)))
  createJob(parts.nativeOptions) // Validates the options before any download.
  const files = await resolveModelFiles(parts, { signal, onStatus })
  onStatus({ phase: 'load', fraction: 0 })
  const context = await runJob(createJob(files.options), signal, (fraction) => onStatus({ phase: 'load', fraction }))
  const model = new Model(context, { ...parts.nativeOptions, embd_normalize: options.embd_normalize })
  if (!files.projector || signal.aborted) return model
  await model.initMultimodal(files.projector).catch(async (error: TramlineError) => {
    // A repository's projector may be for audio, or for another of its models. The model still reads text.
    if (parts.projector === undefined && error.code === 'ERR_MODEL_UNSUPPORTED') return
    await model.release()
    throw error
  })
  return model
}

/** Loads a model off the event loop. `onProgress` gets integers that rise from 0 to 100 as it is downloaded, converted and read. */
export async function loadModel(options: LoadOptions, onProgress?: LoadProgressCallback): Promise<Model> {
  assertOptions(options, 'loadModel')
  assertSignal(options.signal)
  assertCallback(onProgress, 'onProgress')

  // The call rejects with this controller's abort reason.
  const controller = new AbortController()
  const createAbortError = () => new TramlineError('ERR_ABORTED', 'loading was aborted', { cause: options.signal?.reason })
  const removeAbortListener = onAbort(options.signal, () => controller.abort(createAbortError()))
  function reportProgress(percent: number, status: LoadStatus): void {
    try {
      if (!controller.signal.aborted) onProgress?.(percent, status)
    } catch (error) {
      controller.abort(error)
    }
  }

  let model: Model | undefined
  try {
    model = await openModel(options, controller.signal, createStatusListener(reportProgress))
    reportProgress(100, { phase: 'load', fraction: 1 })
    controller.signal.throwIfAborted()
    return model
  } catch (error) {
    await model?.release()
    throw controller.signal.aborted ? controller.signal.reason : error
  } finally {
    removeAbortListener()
  }
}

/** The memory that `loadModel` would use with these options once its context is full. No weights are read. */
export async function estimateMemory(options: LoadOptions): Promise<MemoryEstimate> {
  assertOptions(options, 'estimateMemory')
  assertSignal(options.signal)
  const [parts, signal] = [splitLoadOptions(options), options.signal ?? new AbortController().signal]
  callNative(() => getAddon().load(toJson(parts.nativeOptions))) // Validates the options before any download.
  const files = await rejectOnAbort(resolveModelFiles(parts, { signal }), signal)
  return JSON.parse(await callNative(() => getAddon().estimateMemory(toJson(files)))) as MemoryEstimate
}
