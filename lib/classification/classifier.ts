// `classifyText`, over either kind of scorer.
import type { TaskCache } from '../task-cache'
import type { Classification, ClassifyOptions } from '../types'
import { type ClassificationTask, type LabelScorer, parseTask } from './task'

export async function classifyText(scorers: TaskCache<ClassificationTask, LabelScorer>, options: ClassifyOptions): Promise<Classification> {
  const task = parseTask(options)
  const { text, signal } = options
  const logits = await (await scorers.getOrCreate(task, signal))(text, signal)
  const maxLogit = logits.reduce((max, logit) => Math.max(max, logit))
  const weights = logits.map((logit) => Math.exp(logit - maxLogit))
  const totalWeight = weights.reduce((sum, weight) => sum + weight)
  return {
    choice: task.labels[logits.indexOf(maxLogit)]!.choice,
    confidence: 1 / totalWeight,
    probabilities: Object.fromEntries(task.labels.map(({ choice }, index) => [choice, weights[index]! / totalWeight])),
  }
}
