import type { EmbeddingModelV3, RerankingModelV3 } from '@ai-sdk/provider'
import type { Handle } from './pool'

export function embeddingModel({ use, ...identity }: Handle): EmbeddingModelV3 {
  return {
    ...identity,
    maxEmbeddingsPerCall: Infinity,
    supportsParallelCalls: false,
    doEmbed: ({ values, abortSignal: signal, providerOptions }) =>
      use(signal, async (llm) => {
        const results = await llm.embedding(values, { ...providerOptions?.tramline, signal })
        return { embeddings: results.map(({ embedding }) => [...embedding]), warnings: [] }
      }),
  }
}

export function rerankingModel({ use, ...identity }: Handle): RerankingModelV3 {
  return {
    ...identity,
    doRerank: ({ query, documents, topN, abortSignal: signal }) =>
      use(signal, async (llm) => {
        const texts = documents.type === 'text' ? documents.values : documents.values.map((document) => JSON.stringify(document))
        const ranked = await llm.rerank(query, texts, { signal })
        return { ranking: ranked.slice(0, topN).map(({ index, score }) => ({ index, relevanceScore: score })) }
      }),
  }
}
