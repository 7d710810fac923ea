// The chat in which a model's answer is the extracted object.
import { indexDocuments } from '../lexical-similarity'
import type { ExtractionExample } from '../types'
import { normalizeLineBreaks } from './source'
import type { ExtractionTask, Member } from './task'

const SYSTEM_MESSAGE = 'Extract facts from the text. Copy each value exactly from the text. Use null for a key that the text does not mention.'
const IMAGE_SYSTEM_MESSAGE = 'Extract facts from the image. Copy each value exactly. Use null for a key that the image does not show.'
const MAX_EXAMPLE_CHARACTERS = 8192
const MAX_NEAREST_EXAMPLE_COUNT = 8

const formatQuestion = (text: string) => ({ role: 'user', content: `Text: "${text}"` })
/** The layout that the model is constrained to: one line, with a space after each colon and comma. */
const formatAnswer = (object: unknown) => ({ role: 'assistant', content: JSON.stringify(object, null, 1).replace(/,\n */g, ', ').replace(/\n */g, '') })

/** All examples if they fit, which the prefix cache then keeps. Otherwise the nearest that fit, with the nearest last. */
function createExampleSelector(examples: readonly ExtractionExample[], maxCharacters: number): (text: string) => readonly ExtractionExample[] {
  const sizes = examples.map((example) => JSON.stringify(example).length)
  if (sizes.reduce((sum, size) => sum + size, 0) <= maxCharacters) return () => examples
  const computeSimilarities = indexDocuments(examples.map(({ text }) => text))
  return (text) => {
    const [similarities, selected] = [computeSimilarities(text), [] as ExtractionExample[]]
    let freeCharacters = maxCharacters
    for (const index of [...examples.keys()].sort((left, right) => similarities[right]! - similarities[left]!)) {
      if (sizes[index]! > freeCharacters || selected.length === MAX_NEAREST_EXAMPLE_COUNT) continue
      freeCharacters -= sizes[index]!
      selected.unshift(examples[index]!)
    }
    return selected
  }
}

/** Small vision models are trained on such questions, and answer them better than they follow a schema. */
function formatImageQuestion({ key, plainDescription }: Member, instructions: string) {
  const name = key.replace(/(?<=\p{Ll})\p{Lu}/gu, (letter) => ` ${letter.toLowerCase()}`).replaceAll('_', ' ')
  return { role: 'user', content: `${instructions}\nWhat is the ${name}${plainDescription && ` (${plainDescription})`}?`.trim() }
}

export interface Prompt {
  messages: { role: string; content: string }[]
  /** Whether it asks for one member in plain words, without the schema. */
  isQuestion: boolean
}

/** Returns the prompt of each member, for one chunk's text. */
export type PromptFactory = (text: string, hasImages: boolean) => (member: Member | undefined) => Prompt

/** Except to a question, the engine appends the schema's description to the system message. */
export function createPromptFactory({ instructions, examples }: ExtractionTask, contextSize: number): PromptFactory {
  // A token has about three characters, so most of the context stays free.
  const selectExamples = createExampleSelector(examples, Math.min(contextSize, MAX_EXAMPLE_CHARACTERS))
  return (text, hasImages) => {
    const hasOnlyImages = hasImages && !text
    const messages = [
      { role: 'system', content: `${hasImages ? IMAGE_SYSTEM_MESSAGE : SYSTEM_MESSAGE}\n${instructions}`.trim() },
      ...selectExamples(text).flatMap((example) => [formatQuestion(normalizeLineBreaks(example.text).trim()), formatAnswer(example.object)]),
      hasOnlyImages ? { role: 'user', content: 'Answer in JSON.' } : formatQuestion(text),
    ]
    return (member) =>
      hasOnlyImages && examples.length === 0 && member?.plainDescription !== undefined
        ? { messages: [formatImageQuestion(member, instructions)], isQuestion: true }
        : { messages, isQuestion: false }
  }
}
