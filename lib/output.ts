import type { OutputDelta, TokenProbabilities, TokenScore, ToolCall } from './wire'

/** The sum of a completion's deltas. */
export class AccumulatedOutput {
  text = ''
  content = ''
  reasoning = ''
  /** Those from `finishedCallCount` on have incomplete arguments. */
  readonly calls: ToolCall[] = []
  finishedCallCount = 0
  readonly probabilities: TokenProbabilities[] = []
  readonly tokenScores: TokenScore[] = []

  append({ text, parts, probabilities, token_scores }: OutputDelta): void {
    this.text += text
    this.content += parts.content
    this.reasoning += parts.reasoning
    for (const { index, ...call } of parts.calls) this.calls[index] = { ...call, arguments: (this.calls[index]?.arguments ?? '') + call.arguments }
    this.finishedCallCount = parts.finished_call_count
    this.probabilities.push(...probabilities)
    this.tokenScores.push(...token_scores)
  }

  getFinishedCalls(): ToolCall[] {
    return this.calls.slice(0, this.finishedCallCount)
  }
}
