// A provider for the AI SDK.
import type { EmbeddingModelV3, LanguageModelV3, ProviderV3, RerankingModelV3 } from '@ai-sdk/provider'
import { createMediaError } from '../llama-node/options'
import { languageModel } from './language-model'
import { type ModelSettings, type ModelSource, Pool } from './pool'
import { embeddingModel, rerankingModel } from './scoring-models'

export type { ModelSettings, ModelSource }

export interface TramlineProvider extends ProviderV3 {
  (model: ModelSource, settings?: ModelSettings): LanguageModelV3
  languageModel(model: ModelSource, settings?: ModelSettings): LanguageModelV3
  embeddingModel(model: ModelSource, settings?: ModelSettings): EmbeddingModelV3
  rerankingModel(model: ModelSource, settings?: ModelSettings): RerankingModelV3
  /** Frees the models that this provider loaded. The next call loads them again. */
  release(): Promise<void>
}

/** A model loads at its first call, and is shared by all that name it with the same settings. */
export function createTramline(defaults: ModelSettings = {}): TramlineProvider {
  const pool = new Pool(defaults)
  const language = (model: ModelSource, settings?: ModelSettings) => languageModel(pool.handle(model, settings))
  return Object.assign(language, {
    specificationVersion: 'v3' as const,
    languageModel: language,
    embeddingModel: (model: ModelSource, settings?: ModelSettings) => embeddingModel(pool.handle(model, settings, { embedding: true })),
    rerankingModel: (model: ModelSource, settings?: ModelSettings) => rerankingModel(pool.handle(model, settings, { pooling_type: 'rank' })),
    imageModel(): never {
      throw createMediaError('imageModel')
    },
    release: () => pool.release(),
  })
}

export const tramline: TramlineProvider = createTramline()
