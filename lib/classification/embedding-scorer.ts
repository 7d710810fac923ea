// Scores labels by the cosine similarity of the text to each label's centroid.
import type { Engine } from '../engine'
import { splitVectors } from '../llama-node/pooling'
import type { ClassificationTask, LabelScorer } from './task'

/** In units of the mean distance between centroids, since models differ widely in the range of their similarities. */
const TEMPERATURE = 0.07
const MIN_MEAN_DISTANCE = 0.01

const computeDotProduct = (left: number[], right: number[]) => left.reduce((sum, value, index) => sum + value * right[index]!, 0)
const sumVectors = (vectors: number[][]) => vectors.reduce((sum, vector) => sum.map((value, index) => value + vector[index]!))

function normalizeVector(vector: number[]): number[] {
  const norm = Math.sqrt(computeDotProduct(vector, vector)) || 1
  return vector.map((value) => value / norm)
}

/** The mean of one minus the similarity, over all pairs of different unit vectors. */
function computeMeanDistance(vectors: number[][]): number {
  const [sum, count] = [sumVectors(vectors), vectors.length]
  return 1 - (computeDotProduct(sum, sum) - count) / Math.max(1, count * (count - 1))
}

export async function createEmbeddingScorer(engine: Engine, { labels }: ClassificationTask, setupSignal: AbortSignal | undefined): Promise<LabelScorer> {
  const embedTexts = async (texts: string[], signal: AbortSignal | undefined) =>
    splitVectors(await engine.startCommand(() => ({ command: { embed: { texts, embd_normalize: 2 } }, signal })).result, texts.length)
  const centroids: number[][] = []
  for (const { name, description, examples } of labels)
    centroids.push(normalizeVector(sumVectors(await embedTexts([description ? `${name}: ${description}` : name, ...examples], setupSignal))))
  const temperature = TEMPERATURE * Math.max(computeMeanDistance(centroids), MIN_MEAN_DISTANCE)
  return async (text, signal) => {
    const [embedding] = await embedTexts([text], signal)
    return centroids.map((centroid) => computeDotProduct(centroid, embedding!) / temperature)
  }
}
