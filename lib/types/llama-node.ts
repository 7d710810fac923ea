// The names under which llama.node's callers import types.
export type { ResponseFormat as CompletionResponseFormat } from '../constraint'
export type { Model as LlamaContext } from '../model'
export type { Parallel as LlamaParallelAPI, ParallelResult as LlamaParallelCompletionResult } from '../llama-node/parallel'
export type { FormattedChat as FormattedChatResult, FormattedChat as JinjaFormattedChatResult } from './chat'
export type {
  Chunk as LlamaCompletionToken,
  CompletionOptions as LlamaCompletionOptions,
  CompletionOptions as LlamaParallelCompletionOptions,
  CompletionResult as LlamaCompletionResult,
} from './completion'
export type { RequestStatus as ParallelRequestStatus, RerankOptions as RerankParams } from './info'
export type { CacheType as LlamaKvCacheType, LoadOptions as LlamaModelOptions, LoadOptions as LlamaModelOptionsExtended } from './load'
export type LibVariant = 'default' | 'vulkan' | 'cuda' | 'snapdragon'
