// Runs the requests for one chunk. Each key of the root gets its own, after a shared prefix: a small model that writes
// them in sequence imitates its earlier answers, so that one `null` leads to more.
import { createAbortError } from '../abort'
import type { Engine } from '../engine'
import { TramlineError } from '../errors'
import type { AccumulatedOutput } from '../output'
import { prepareRequest } from '../request'
import { assignSpans, markForbiddenSigns } from './grounding'
import { truncateLoop } from './merging'
import { parseOutput } from './output-parser'
import type { Prompt, PromptFactory } from './prompt'
import { Source } from './source'
import type { CompiledSchema, Member } from './task'
import { createScalar, listScalars, type ValueNode } from './tree'

/** A value that starts less probably than this would be removed, so it is not read to its end. */
const MIN_START_LOG_PROBABILITY = -4
const MAX_FREE_ANSWER_TOKEN_COUNT = 256

export interface ChunkRequest {
  engine: Engine
  schema: CompiledSchema
  source: Source
  getPrompt: ReturnType<PromptFactory>
  /** Paths or data URLs. With images, strings are not copied from `source`. */
  imageUrls: string[]
  signal: AbortSignal
}

/**
 * The segments of the model's unconstrained answer, or null if it is too long. A string is copied from them, because a
 * small vision model often does not close a free one.
 */
async function readFreeAnswer({ engine, imageUrls, signal }: ChunkRequest, { messages }: Prompt): Promise<Source['segments'] | null> {
  const request = prepareRequest({ messages, temperature: 0, n_predict: MAX_FREE_ANSWER_TOKEN_COUNT, enable_thinking: false })
  request.fields.media_paths = imageUrls
  const { output: { text }, finish } = await engine.startCompletion(() => ({ request, signals: [signal] })).result
  if (finish.reason === 'abort') throw createAbortError()
  return finish.is_complete && text.trim() ? new Source(text, [0, text.length], []).segments : null
}

/** Passes the value of `member`, or without one the whole answer, to `onValue` as it grows and when it is complete. */
export async function readValue(chunk: ChunkRequest, member: Member | undefined, onValue: (value: ValueNode) => void): Promise<void> {
  const { engine, schema, source, getPrompt, imageUrls, signal } = chunk
  const prompt = getPrompt(member)
  const { messages, isQuestion } = prompt
  const prefill_text = member ? `{${JSON.stringify(member.key)}:` : ''
  const request = { ...prepareRequest({ messages, schema_in_prompt: !isQuestion, prefill_text, json_layout: 'single_line', enable_thinking: false }), grammar: schema.grammar }
  request.fields.media_paths = imageUrls
  request.fields.extraction = {
    source_segments: imageUrls.length === 0 ? source.segments : isQuestion && member?.mayBeString ? await readFreeAnswer(chunk, prompt) : null,
    is_start_renormalized: isQuestion,
    is_single_member: member !== undefined,
    min_log_probability: member?.mayBeAbsent ? MIN_START_LOG_PROBABILITY : null,
  }

  const loopController = new AbortController()
  function parseValue({ text, tokenScores }: AccumulatedOutput, isComplete: boolean): ValueNode | undefined {
    const json = prefill_text + text
    const root = parseOutput(json, tokenScores, prefill_text.length, isComplete)
    // A copy of the model's own answer is no evidence.
    if (root && isQuestion) for (const { node } of listScalars(root)) node.isCopied = false
    if (root) assignSpans(root, source)
    if (root && isComplete) markForbiddenSigns(root, source, ({ offset, literal }) => schema.grammar.acceptsPrefix(`${json.slice(0, offset)}-${literal}`))
    const value = member && root?.kind === 'object' ? root.members.get(member.key) : root
    if (value?.kind === 'array' && truncateLoop(value.items)) loopController.abort()
    return value
  }
  function handleDelta({ text }: { text: string }, output: AccumulatedOutput): void {
    const value = text.includes(',') ? parseValue(output, false) : undefined
    if (value) onValue(value)
  }

  const call = { request, signals: [signal, loopController.signal], onDelta: member?.isScalar ? undefined : handleDelta }
  const { output, finish } = await engine.startCompletion(() => call).result
  if (finish.is_complete || loopController.signal.aborted) return onValue(parseValue(output, finish.is_complete)!)
  if (finish.reason === 'stop') return onValue(member?.mayBeEmpty ? { kind: 'array', items: [] } : createScalar('""'))
  if (finish.reason === 'abort') throw createAbortError()
  const cause = finish.reason === 'repetition' ? 'the model repeated itself' : 'it does not fit in the context'
  const message = `the answer is incomplete because ${cause}; set maxItems or maxLength in the schema, or raise n_ctx up to the model's trained length`
  throw Object.assign(new TramlineError('ERR_EXTRACTION_INCOMPLETE', message), { text: prefill_text + output.text })
}
