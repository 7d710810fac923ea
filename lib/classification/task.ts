// Validates the options of `classifyText`.
import { assertSignal } from '../abort'
import { assertKnownOptions, assertOption, toPlainData, validateText } from '../json'
import type { ClassifyOptions } from '../types'

export interface Label {
  choice: string
  /** The choice as a model reads it. */
  name: string
  description: string
  examples: string[]
}

/** Everything but the text. */
export interface ClassificationTask {
  instructions: string
  labels: Label[]
}

/** Resolves to one logit per label. */
export type LabelScorer = (text: string, signal: AbortSignal | undefined) => Promise<number[]>

function parseChoices(choices: ClassifyOptions['choices']): Map<string, Label> {
  const entries: unknown[][] = Array.isArray(choices) ? choices.map((choice) => [choice, '']) : Object.entries(choices ?? {})
  const isValid = typeof choices === 'object' && entries.length > 0 && entries.every((entry) => entry.every((text) => typeof text === 'string'))
  assertOption(isValid, 'choices', 'be a non-empty array of labels, or an object that maps labels to descriptions')
  const labels = new Map<string, Label>()
  for (const [choice, description] of entries as [string, string][]) {
    assertOption(choice.trim() !== '' && !labels.has(choice), 'choices', `have no blank or duplicate label, and has ${JSON.stringify(choice)}`)
    labels.set(choice, { choice, name: choice.replaceAll('_', ' '), description, examples: [] })
  }
  // Models read words better than identifiers, but the names must stay distinct.
  if (new Set(Array.from(labels.values(), ({ name }) => name)).size < labels.size) labels.forEach((label) => (label.name = label.choice))
  return labels
}

export function parseTask(options: ClassifyOptions): ClassificationTask {
  assertKnownOptions(options, 'classifyText', ['text', 'choices', 'instructions', 'examples', 'signal'])
  validateText(options.text, 'the option text of classifyText')
  assertSignal(options.signal)
  const { choices, instructions = '', examples = [] } = toPlainData({ ...options, text: undefined, signal: undefined })
  assertOption(typeof instructions === 'string', 'instructions', 'be a string')
  assertOption(Array.isArray(examples), 'examples', 'be an array of { text, choice }')
  const labels = parseChoices(choices)
  for (const [index, example] of examples.entries()) {
    const label = labels.get(example?.choice)
    assertOption(label !== undefined && typeof example.text === 'string', `examples[${index}]`, 'be { text, choice }, with a choice that is in choices')
    label.examples.push(example.text)
  }
  return { instructions, labels: [...labels.values()] }
}
