// Adapts the delta stream to the AI SDK's parts.
import type {
  LanguageModelV3FinishReason, LanguageModelV3GenerateResult, LanguageModelV3StreamPart, LanguageModelV3ToolCall,
} from '@ai-sdk/provider'
import type { CompletionOutcome } from '../completion'
import { toTimings } from '../llama-node/completion'
import type { FinishReason, OutputDelta } from '../wire'

const FINISH_REASONS: Record<FinishReason, LanguageModelV3FinishReason['unified']> = {
  stop: 'stop', length: 'length', context_full: 'length', repetition: 'length', tool_calls: 'tool-calls', abort: 'other',
}

const toCalls = ({ output }: CompletionOutcome<unknown>): LanguageModelV3ToolCall[] =>
  output.getFinishedCalls().map((call) => ({ type: 'tool-call', toolCallId: call.id, toolName: call.name, input: call.arguments }))

function toFinishFields({ finish, usage }: CompletionOutcome<unknown>): Pick<LanguageModelV3GenerateResult, 'finishReason' | 'usage' | 'providerMetadata'> {
  const { prompt_tokens, cached_tokens, draft_tokens } = usage
  const metadata = { complete: finish.is_complete, truncated: usage.is_truncated, draft_tokens, draft_tokens_accepted: usage.accepted_draft_tokens }
  return {
    finishReason: { unified: FINISH_REASONS[finish.reason], raw: finish.reason },
    usage: {
      inputTokens: { total: prompt_tokens, noCache: prompt_tokens - cached_tokens, cacheRead: cached_tokens, cacheWrite: undefined },
      outputTokens: { total: usage.generated_tokens, text: undefined, reasoning: undefined },
    },
    providerMetadata: { tramline: { ...metadata, timings: { ...toTimings(usage) } } },
  }
}

export function toGenerateResult(outcome: CompletionOutcome<unknown>): LanguageModelV3GenerateResult {
  const texts = [{ type: 'reasoning', text: outcome.output.reasoning }, { type: 'text', text: outcome.output.content }] as const
  return { content: [...texts.filter(({ text }) => text), ...toCalls(outcome)], ...toFinishFields(outcome), warnings: [] }
}

/** The SDK wants each run of text opened and closed. */
export class PartWriter {
  readonly #write: (part: LanguageModelV3StreamPart) => void
  #open: { kind: 'reasoning' | 'text'; id: string } | undefined
  #runs = 0
  readonly #callIds = new Set<string>()

  constructor(write: (part: LanguageModelV3StreamPart) => void) {
    this.#write = write
    write({ type: 'stream-start', warnings: [] })
  }

  writeDelta({ parts }: OutputDelta): void {
    this.#addText('reasoning', parts.reasoning)
    this.#addText('text', parts.content)
    for (const { id, name, arguments: delta } of parts.calls) {
      if (!this.#callIds.has(id)) this.#write({ type: 'tool-input-start', id, toolName: name })
      if (delta) this.#write({ type: 'tool-input-delta', id, delta })
      this.#callIds.add(id)
    }
  }

  writeFinish(outcome: CompletionOutcome<unknown>): void {
    this.#closeText()
    for (const id of this.#callIds) this.#write({ type: 'tool-input-end', id })
    for (const call of toCalls(outcome)) this.#write(call)
    this.#write({ type: 'finish', ...toFinishFields(outcome) })
  }

  #addText(kind: 'reasoning' | 'text', delta: string): void {
    if (!delta) return
    if (this.#open?.kind !== kind) {
      this.#closeText()
      this.#open = { kind, id: String(this.#runs++) }
      this.#write({ type: `${kind}-start`, id: this.#open.id })
    }
    this.#write({ type: `${kind}-delta`, id: this.#open.id, delta })
  }

  #closeText(): void {
    if (this.#open) this.#write({ type: `${this.#open.kind}-end`, id: this.#open.id })
  }
}
