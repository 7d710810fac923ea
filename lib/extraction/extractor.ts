// `extractObject`: splits the text, reads each chunk, and assembles the result.
import { onAbort, rejectOnAbort } from '../abort'
import { toObject } from '../constraint'
import type { Engine } from '../engine'
import { TramlineError } from '../errors'
import { toImageUrls } from '../images'
import { assertCallback } from '../json'
import { PartialJson } from '../partial-json'
import { Semaphore } from '../semaphore'
import { TaskCache } from '../task-cache'
import type { Extraction, ExtractOptions, PartialExtractionCallback } from '../types'
import { ChunkAnswer } from './chunk-answer'
import { splitText } from './chunks'
import { findMentions, type Mention } from './mentions'
import { mergeNodes } from './merging'
import { createPromptFactory, type PromptFactory } from './prompt'
import { describeFields, pruneAnswer } from './pruning'
import { readValue } from './reader'
import { Source, type Span } from './source'
import { type CompiledSchema, compileSchema, type ExtractionTask, parseTask } from './task'
import { serializeNode, type ValueNode } from './tree'

/** Leaves about half of the context for the rest of the prompt and the answer. A chunk that does not fit is split again. */
const CHUNK_CHARACTERS_PER_TOKEN = 2
const MIN_CHUNK_LENGTH = 64
/** Two chunks of this fraction cover the one that did not fit, with their overlap. */
const RESPLIT_FRACTION = 0.65
/** Over all calls. It keeps their requests below the queue's limit. */
const MAX_ACTIVE_CHUNK_COUNT = 32
const MAX_PARTIAL_TIME_FRACTION = 0.05

interface PreparedTask {
  schema: CompiledSchema
  createPrompts: PromptFactory
  contextSize: number
}

interface ExtractionCall extends PreparedTask {
  text: string
  imageUrls: string[]
  mentions: Mention[]
  signal: AbortSignal
  answers: Set<ChunkAnswer>
  onProgress(): void
}

function assembleAnswer({ answers, schema, text }: ExtractionCall): ValueNode {
  const [first, ...others] = [...answers].sort((left, right) => left.start - right.start)
  return pruneAnswer(others.reduce((merged, other) => mergeNodes(merged, other.getRoot(), other.start), first!.getRoot()), text, schema)
}

/** A partial answer takes time in proportion to the text so far, so after the first chunk they are throttled. */
function createProgressListener(call: ExtractionCall, onPartial: (partial: Extraction) => void): () => void {
  let nextTime = 0
  return () => {
    const startTime = Date.now()
    if (call.answers.size > 1 && startTime < nextTime) return
    const answer = assembleAnswer(call)
    // The space terminates a number at the root.
    const partial = { object: new PartialJson().push(`${serializeNode(answer)} `)(), fields: describeFields(answer) }
    nextTime = startTime + (Date.now() - startTime) / MAX_PARTIAL_TIME_FRACTION
    onPartial(partial)
  }
}

export class Extractor {
  readonly tasks: TaskCache<ExtractionTask, PreparedTask>
  readonly #engine: Engine
  readonly #chunkSlots = new Semaphore(MAX_ACTIVE_CHUNK_COUNT)

  constructor(engine: Engine, getContextSize: () => number) {
    this.#engine = engine
    this.tasks = new TaskCache(async (task) => {
      const contextSize = getContextSize()
      return { schema: await compileSchema(task.schema), createPrompts: createPromptFactory(task, contextSize), contextSize }
    })
  }

  async extractObject<Output>(options: ExtractOptions<Output>, onPartial?: PartialExtractionCallback): Promise<Extraction<Output>> {
    const { task, constraint } = parseTask(options)
    assertCallback(onPartial, 'onPartial')
    const { text = '', signal } = options
    const imageUrls = toImageUrls(options.images)
    const prepared = await this.tasks.getOrCreate(task, signal)
    const controller = new AbortController()
    const maxLength = Math.max(MIN_CHUNK_LENGTH, CHUNK_CHARACTERS_PER_TOKEN * prepared.contextSize)
    const call: ExtractionCall = {
      ...prepared,
      text,
      imageUrls,
      mentions: findMentions(text, prepared.schema.json),
      signal: controller.signal,
      answers: new Set(),
      onProgress: () => {},
    }
    const result = new Promise<void>((resolve, reject) => {
      if (onPartial) call.onProgress = createProgressListener(call, (partial) => void Promise.resolve(onPartial(partial)).catch(reject))
      this.#readRange(call, [0, text.length], maxLength).then(resolve, reject)
    })
    // An abort or the first failure stops the other requests.
    await rejectOnAbort(result, signal).finally(() => controller.abort())

    const answer = assembleAnswer(call)
    const json = serializeNode(answer)
    if (!prepared.schema.grammar.accepts(json)) {
      const message = 'the assembled answer breaks the schema. A text with several chunks may have more items than maxItems allows; raise that or n_ctx'
      throw Object.assign(new TramlineError('ERR_CONSTRAINT_VIOLATED', message), { text: json })
    }
    return { object: await toObject(constraint, json), fields: describeFields(answer) }
  }

  async #readRange(call: ExtractionCall, range: Span, maxLength: number): Promise<void> {
    await Promise.all(splitText(call.text, range, maxLength).map(async (span) => {
      try {
        await this.#chunkSlots.run(() => this.#readChunk(call, span))
      } catch (error) {
        // An answer that is too long has cost a whole context, so it gets fewer attempts.
        const minLengths = { ERR_PROMPT_TOO_LONG: MIN_CHUNK_LENGTH, ERR_EXTRACTION_INCOMPLETE: call.contextSize / 4 }
        const [minLength = Infinity, length] = [(minLengths as Record<string, number>)[(error as TramlineError)?.code], span[1] - span[0]]
        if (length <= minLength) throw error
        await this.#readRange(call, span, Math.ceil(length * RESPLIT_FRACTION))
      }
    }))
  }

  async #readChunk(call: ExtractionCall, span: Span): Promise<void> {
    if (call.signal.aborted) return
    const { schema, answers, imageUrls } = call
    const [source, controller] = [new Source(call.text, span, call.mentions), new AbortController()]
    const removeListener = onAbort(call.signal, () => controller.abort())
    const request = { engine: this.#engine, schema, source, getPrompt: call.createPrompts(source.getPromptText(), imageUrls.length > 0), imageUrls, signal: controller.signal }
    const answer = new ChunkAnswer(source, schema.members)
    try {
      await Promise.all((schema.members ?? [undefined]).map((member, index) => readValue(request, member, (value) => {
        if (controller.signal.aborted) return
        answer.setValue(index, value)
        answers.add(answer)
        call.onProgress()
      })))
    } catch (error) {
      controller.abort()
      answers.delete(answer)
      throw error
    } finally {
      removeListener()
    }
  }
}
