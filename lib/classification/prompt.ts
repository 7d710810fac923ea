// The chat in which a model's answer is a label.
import type { ClassificationTask, Label } from './task'

const ANSWER_SUFFIX = '".'
const MAX_EXAMPLE_CHARACTERS = 8192
/** These answer a question. As categories, a model takes them for the text's sentiment. */
const POLAR_LABEL = /^(yes|no|true|false)$/i

export interface ClassificationPrompt {
  createMessages(text: string): { role: string; content: string }[]
  answerPrefix: string
  /** What follows `answerPrefix`, for each label. */
  answers: string[]
  hasExamples: boolean
}

/** The same number for each label that has that many, since a label without examples would be at a disadvantage. */
function selectExamples(labels: Label[], overhead: number, maxCharacters: number): { name: string; text: string }[] {
  const selected = []
  for (let rank = 0, characterCount = 0; ; rank++) {
    const round = labels.flatMap(({ name, examples }) => examples.slice(rank, rank + 1).map((text) => ({ name, text })))
    characterCount += round.reduce((sum, { name, text }) => sum + overhead + name.length + text.length, 0)
    if (round.length === 0 || characterCount > maxCharacters) return selected
    selected.push(...round)
  }
}

export function createPrompt({ instructions, labels }: ClassificationTask, contextSize: number): ClassificationPrompt {
  const isPolar = labels.some(({ name }) => POLAR_LABEL.test(name))
  const shortPrefix = isPolar ? 'The answer is "' : 'Category: "'
  const createQuestion = (text: string) => ({ role: 'user', content: `Text: "${text}"${isPolar ? `\n\n${instructions}` : ''}`.trim() })

  // A list of bare labels is left out: a small model then copies from it, whatever the text says.
  const definitions = labels.filter(({ description }) => description).map(({ name, description }) => `- ${name}: ${description}`)
  const systemLines = [isPolar ? 'Answer the question about the text.' : `Classify the text. ${instructions}`.trim(), ...definitions]
  // A token has about four characters, so most of the context stays free.
  const examples = selectExamples(labels, createQuestion('').content.length + shortPrefix.length, Math.min(contextSize, MAX_EXAMPLE_CHARACTERS))
  // Examples show what the short form means, and each token of the prefix is evaluated for every text.
  const answerPrefix = isPolar || examples.length > 0 ? shortPrefix : 'The best fitting category is "'
  const prefixMessages = [
    { role: 'system', content: systemLines.join('\n') },
    ...examples.flatMap(({ name, text }) => [createQuestion(text), { role: 'assistant', content: answerPrefix + name + ANSWER_SUFFIX }]),
  ]
  return {
    createMessages: (text) => [...prefixMessages, createQuestion(text)],
    answerPrefix,
    answers: labels.map(({ name }) => name + ANSWER_SUFFIX),
    hasExamples: examples.length > 0,
  }
}
