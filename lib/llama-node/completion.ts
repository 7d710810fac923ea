// Adapts the delta stream to llama.node's chunks and results.
import { restoreOptions } from '../chat-parser'
import type { CompletionOutcome, DeltaListener } from '../completion'
import type { Engine, RequestHandle } from '../engine'
import { assertCallback, assertOptions } from '../json'
import type { AccumulatedOutput } from '../output'
import { PartialJson } from '../partial-json'
import { type PreparedRequest, prepareRequest } from '../request'
import type { Chunk, CompletionOptions, CompletionResult, ReplyParts, Timings, TokenCallback } from '../types'
import type { TokenProbabilities, ToolCall, Usage } from '../wire'
import { normalizeCompletionOptions } from './options'

const toReplyParts = ({ content, reasoning }: AccumulatedOutput, calls: ToolCall[], probabilities: TokenProbabilities[]): ReplyParts => ({
  content,
  ...(reasoning && { reasoning_content: reasoning }),
  ...(calls.length > 0 && {
    tool_calls: calls.map(({ id, name, arguments: text }) => ({ type: 'function', id, function: { name, arguments: text } })),
  }),
  ...(probabilities.length > 0 && {
    completion_probabilities: probabilities.map(({ token, text, top }) => ({
      id: token,
      content: text,
      probs: top.map((candidate) => ({ id: candidate.token, tok_str: candidate.text, prob: candidate.probability })),
    })),
  }),
})

export function toTimings({ prefill_tokens, prefill_ms, generated_tokens, decode_ms }: Usage): Timings {
  const divide = (dividend: number, divisor: number) => (divisor > 0 ? dividend / divisor : 0)
  return {
    prompt_n: prefill_tokens,
    prompt_ms: prefill_ms,
    prompt_per_token_ms: divide(prefill_ms, prefill_tokens),
    prompt_per_second: divide(1000 * prefill_tokens, prefill_ms),
    predicted_n: generated_tokens,
    predicted_ms: decode_ms,
    predicted_per_token_ms: divide(decode_ms, generated_tokens),
    predicted_per_second: divide(1000 * generated_tokens, decode_ms),
  }
}

function toResult<Output>({ output, finish, usage, ...parsed }: CompletionOutcome<Output>): CompletionResult<Output> {
  const { reason, stop_string } = finish
  return {
    text: output.text,
    ...toReplyParts(output, output.getFinishedCalls(), output.probabilities),
    ...parsed,
    finish_reason: reason,
    complete: finish.is_complete,
    tokens_predicted: usage.generated_tokens,
    tokens_evaluated: usage.prompt_tokens,
    tokens_cached: usage.cached_tokens,
    draft_tokens: usage.draft_tokens,
    draft_tokens_accepted: usage.accepted_draft_tokens,
    passes: usage.decode_passes,
    truncated: usage.is_truncated,
    context_full: reason === 'context_full',
    interrupted: reason === 'abort',
    stopped_eos: (reason === 'stop' || reason === 'tool_calls') && !stop_string,
    stopped_words: Boolean(stop_string),
    stopped_limited: reason === 'length',
    stopping_word: stop_string ?? '',
    chat_format: 0,
    timings: toTimings(usage),
  }
}

function createChunkListener<Output>({ fields, constraint }: PreparedRequest<Output>, onToken: TokenCallback<Output>): DeltaListener {
  const partialJson = constraint.isJson ? new PartialJson() : undefined
  let reportedCount = 0
  return ({ text, parts }, output) => {
    // These include the probabilities of earlier deltas that had no text.
    const probabilities = output.probabilities.slice(reportedCount)
    reportedCount = output.probabilities.length
    const chunk: Chunk<Output> = {
      token: text,
      accumulated_text: (fields.prefill_text ?? '') + output.text,
      ...toReplyParts(output, output.calls, probabilities),
      delta: { content: parts.content, reasoning_content: parts.reasoning },
    }
    // `partial` is built on first access, so a caller that ignores it does not pay for it.
    const buildSnapshot = partialJson?.push(parts.content)
    let partial: unknown
    if (buildSnapshot) Object.defineProperty(chunk, 'partial', { enumerable: true, get: () => (partial ??= buildSnapshot()) })
    return onToken(chunk)
  }
}

/** `signal` stops the completion, as the one in `options` does. */
export function startCompletion<Output>(
  engine: Engine,
  options: CompletionOptions<Output>,
  { onToken, signal, isTracked }: { onToken?: TokenCallback<Output> | undefined; signal?: AbortSignal; isTracked?: boolean },
): RequestHandle<CompletionResult<Output>> {
  const { id, result } = engine.startCompletion(() => {
    assertCallback(onToken, 'onToken')
    assertOptions(options, 'completion')
    const request = prepareRequest(normalizeCompletionOptions(restoreOptions(options)))
    return { request, onDelta: onToken ? createChunkListener(request, onToken) : undefined, signals: [options.signal, signal], isTracked }
  })
  return { id, result: result.then(toResult) }
}
