export interface ClassificationExample<Choice extends string = string> {
  text: string
  choice: Choice
}

export interface ClassifyOptions<Choice extends string = string> {
  text: string
  /** The labels, or each label's description. */
  choices: readonly Choice[] | Readonly<Record<Choice, string>>
  /** The question that the label answers. An embedding model does not use it. */
  instructions?: string
  examples?: readonly ClassificationExample<NoInfer<Choice>>[]
  /** The call then rejects with `ERR_ABORTED`. */
  signal?: AbortSignal
}

export interface Classification<Choice extends string = string> {
  /** The most probable label. */
  choice: Choice
  /** The probability of `choice`. */
  confidence: number
  /** They sum to 1. */
  probabilities: Record<Choice, number>
}
