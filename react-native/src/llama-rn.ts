// The llama.rn-compatible API, implemented on `Model`.
import { TramlineError } from '../../lib/errors'
import { assertOptions } from '../../lib/json'
import { createMediaError } from '../../lib/llama-node/options'
import { loadModel } from '../../lib/load'
import type { Model } from '../../lib/model'
import type { CompletionOptions, CompletionResult, LoadOptions, ModelInfo, TokenCallback } from '../../lib/types'

export interface ContextParams extends LoadOptions {
  /** Must not be true. */
  is_model_asset?: boolean
  /** Must not be true. */
  is_model_draft_asset?: boolean
  no_gpu_devices?: boolean
  /** Has no effect. */
  use_progress_callback?: boolean
}

export interface CompletionParams<Output = unknown> extends CompletionOptions<Output> {
  /** The same as `typ_p`. */
  typical_p?: number
  /** Has no effect: the thread count is set at load time. */
  n_threads?: number
  /** Has no effect. */
  emit_partial_completion?: boolean
  /** Must be empty. */
  guide_tokens?: readonly number[]
}

export type LlamaCompletionResult<Output = unknown> = CompletionResult<Output> &
  Required<Pick<CompletionResult, 'reasoning_content' | 'tool_calls'>> & { stopped_word: boolean; stopped_limit: boolean }

interface LlamaRnExtensions {
  readonly gpu: boolean
  readonly reasonNoGPU: string
  readonly devices: string[]
  readonly model: ModelInfo
  readonly systemInfo: string
  completion<Output = unknown>(params: CompletionParams<Output>, onToken?: TokenCallback<Output>): Promise<LlamaCompletionResult<Output>>
  stopCompletion(): Promise<void>
  release(): Promise<void>
}

/** A `Model`, with llama.rn's fields and option names. */
export type LlamaContext = LlamaRnExtensions & Omit<Model, keyof LlamaRnExtensions>

const contexts = new Set<LlamaContext>()

function toContext(llm: Model): LlamaContext {
  const [complete, stop, release] = [llm.completion.bind(llm), llm.stopCompletion.bind(llm), llm.release.bind(llm)]
  const { type, gpus, reason } = llm.device
  const context: LlamaContext = Object.assign(llm, {
    gpu: type === 'gpu',
    reasonNoGPU: type === 'gpu' ? '' : reason,
    devices: gpus,
    model: llm.getModelInfo(),
    systemInfo: llm.getSystemInfo(),
    async completion(params, onToken) {
      assertOptions(params, 'completion')
      const { typical_p, guide_tokens, n_threads: _threads, emit_partial_completion: _emit, ...options } = params
      if (guide_tokens?.length) throw createMediaError('guide_tokens')
      const result = await complete({ typ_p: typical_p, ...options }, onToken)
      return { reasoning_content: '', tool_calls: [], ...result, stopped_word: result.stopped_words, stopped_limit: result.stopped_limited }
    },
    stopCompletion: async () => stop(),
    release() {
      contexts.delete(context)
      return release()
    },
  } satisfies LlamaRnExtensions)
  contexts.add(context)
  return context
}

export async function initLlama(params: ContextParams, onProgress?: (percent: number) => void): Promise<LlamaContext> {
  assertOptions(params, 'initLlama')
  const { is_model_asset, is_model_draft_asset, no_gpu_devices, use_progress_callback: _progress, ...options } = params
  if (is_model_asset || is_model_draft_asset)
    throw new TramlineError('ERR_UNSUPPORTED', 'is_model_asset and is_model_draft_asset are not supported: pass the absolute path of the model file')
  return toContext(await loadModel({ ...options, ...(no_gpu_devices && { n_gpu_layers: 0 }) }, onProgress))
}

/** Releases every context that `initLlama` has returned. */
export async function releaseAllLlama(): Promise<void> {
  await Promise.all([...contexts].map((context) => context.release()))
}
