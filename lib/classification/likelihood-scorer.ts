// Scores labels by their likelihood as a chat model's answer, corrected for its prior, and by lexical similarity.
import type { Engine } from '../engine'
import { indexDocuments } from '../lexical-similarity'
import type { ScoredText, ScoringRequest } from '../wire'
import { createPrompt } from './prompt'
import type { ClassificationTask, LabelScorer } from './task'

// docs/accuracy.md says how these were chosen. Examples already remove part of the prior.
const WEIGHTS_WITHOUT_EXAMPLES = { priorWeight: 0.7, maxDeficit: 4.5 }
const WEIGHTS_WITH_EXAMPLES = { priorWeight: 0.5, maxDeficit: 2 }
const SIMILARITY_WEIGHT = 7
/** The scores of long or unusual labels vary more, so the temperature is a power of their mean surprisal under the prior. */
const TEMPERATURE = { factor: 0.22, exponent: 0.75 }
/** Each evaluated label takes a forward pass. The others keep the prior's log-probability for their remaining tokens. */
const MAX_EVALUATED_LABEL_COUNT = 6

type EvaluationLimits = Pick<ScoringRequest, 'max_count' | 'max_deficit'>
const NO_LIMITS: EvaluationLimits = { max_count: null, max_deficit: null }

const getSum = (values: number[]) => values.reduce((sum, value) => sum + value, 0)

/** In `values`, each row follows its length. */
function splitRows(values: number[]): number[][] {
  const rows = []
  for (let start = 0; start < values.length; start += values[start]! + 1) rows.push(values.slice(start + 1, start + 1 + values[start]!))
  return rows
}

export async function createLikelihoodScorer(
  engine: Engine,
  task: ClassificationTask,
  contextSize: number,
  setupSignal: AbortSignal | undefined,
): Promise<LabelScorer> {
  const { createMessages, answerPrefix, answers, hasExamples } = createPrompt(task, contextSize)
  async function scoreTokens(text: string, continuations: ScoredText[], limits: EvaluationLimits, signal: AbortSignal | undefined) {
    const score = { messages: createMessages(text), prefill_text: answerPrefix, continuations, ...limits }
    return splitRows(await engine.startCommand(() => ({ command: { score }, signal })).result)
  }

  // The answer for an empty text is the model's prior over the labels.
  const priors = await scoreTokens('', answers.map((text) => ({ text, estimates: [], bias: 0 })), NO_LIMITS, setupSignal)
  const { priorWeight, maxDeficit } = hasExamples ? WEIGHTS_WITH_EXAMPLES : WEIGHTS_WITHOUT_EXAMPLES
  const meanSurprisal = -getSum(priors.flat()) / priors.length
  const temperature = TEMPERATURE.factor * Math.max(1, meanSurprisal) ** TEMPERATURE.exponent
  const computeSimilarities = indexDocuments(task.labels.map(({ name, description, examples }) => [name, description, ...examples].join(' ')))

  return async (text, signal) => {
    const continuations = computeSimilarities(text).map((similarity, index) => {
      const estimates = priors[index]!
      return { text: answers[index]!, estimates, bias: SIMILARITY_WEIGHT * similarity - priorWeight * getSum(estimates) }
    })
    const rows = await scoreTokens(text, continuations, { max_count: MAX_EVALUATED_LABEL_COUNT, max_deficit: maxDeficit }, signal)
    return rows.map((row, index) => (getSum(row) + continuations[index]!.bias) / temperature)
  }
}
