import type { LanguageModelV3, LanguageModelV3StreamPart } from '@ai-sdk/provider'
import type { CompletionOutcome, DeltaListener } from '../completion'
import { parseExactJson } from '../exact-json'
import { parseDouble } from '../json-number'
import { normalizeCompletionOptions } from '../llama-node/options'
import { Model } from '../model'
import { prepareRequest } from '../request'
import type { CompletionOptions } from '../types'
import { toCompletionOptions } from './call'
import { PartWriter, toGenerateResult } from './parts'
import type { Handle } from './pool'

/** The SDK parses the text with `JSON.parse`, which would silently round a long integer. */
function checkNumbers(outcome: CompletionOutcome<unknown>): CompletionOutcome<unknown> {
  const { output, finish } = outcome
  if (finish.is_json) parseExactJson(output.content, parseDouble)
  for (const call of output.getFinishedCalls()) parseExactJson(call.arguments, parseDouble)
  return outcome
}

function runCompletion(llm: Model, options: CompletionOptions, onDelta?: DeltaListener, signal?: AbortSignal) {
  const createCall = () => ({ request: prepareRequest(normalizeCompletionOptions(options)), onDelta, signals: [options.signal, signal] })
  return Model.getEngine(llm).startCompletion(createCall).result.then(checkNumbers)
}

/** Cancelling the stream stops the completion. */
function streamParts(llm: Model, options: CompletionOptions): ReadableStream<LanguageModelV3StreamPart> {
  const stopper = new AbortController()
  let isCancelled = false

  async function write(controller: ReadableStreamDefaultController<LanguageModelV3StreamPart>): Promise<void> {
    const writer = new PartWriter((part) => isCancelled || controller.enqueue(part))
    try {
      const outcome = await runCompletion(llm, options, (delta) => writer.writeDelta(delta), stopper.signal)
      if (options.signal?.aborted) return controller.error(options.signal.reason)
      writer.writeFinish(outcome)
    } catch (error) {
      if (!isCancelled) controller.enqueue({ type: 'error', error })
    }
    if (!isCancelled) controller.close()
  }

  return new ReadableStream({
    start: (controller) => void write(controller),
    cancel() {
      isCancelled = true
      stopper.abort()
    },
  })
}

export function languageModel({ use, ...identity }: Handle): LanguageModelV3 {
  return {
    ...identity,
    // Every URL is claimed, so the SDK downloads one only through the caller's `experimental_download`.
    supportedUrls: { '*/*': [/./] },
    async doGenerate(call) {
      const options = toCompletionOptions(call)
      return toGenerateResult(await use(call.abortSignal, (llm) => runCompletion(llm, options)))
    },
    async doStream(call) {
      const options = toCompletionOptions(call)
      return use(call.abortSignal, async (llm) => ({ stream: streamParts(llm, options) }))
    },
  }
}
