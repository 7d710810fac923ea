// The Rust core, as each binding exposes it.

export interface NativeGrammar {
  accepts(text: string): boolean
  acceptsPrefix(text: string): boolean
  matcher(vocabulary: NativeVocabulary): NativeMatcher
}

export interface NativeVocabulary {
  size(): number
  getEosTokens(): number[]
  text(token: number): number[]
}

export interface NativeMatcher {
  writeMask(words: Uint32Array): void
  applyMask(logits: Float32Array): void
  validTokens(): number[]
  accept(token: number): boolean
  acceptString(text: string): boolean
  rollback(count: number): void
  reset(): void
  isComplete(): boolean
  expected(): { forced: string; bytes: number[] }
  fork(): NativeMatcher
  cacheStats(): { hits: number; misses: number } | null
}

export interface NativeSampler {
  accept(tokens: number[]): void
  sample(logits: Float32Array, negative?: Float32Array): number
}

/** Each string result is the JSON of a type in `wire.ts`. `src/host/context.rs` documents the methods. */
export interface NativeContext {
  submit(id: number, submissionJson: string, grammar?: NativeGrammar): void
  recordRefusedCompletion(id: number): void
  cancel(id: number): void
  cancelRunningCompletions(): number[]
  cancelComputations(): void
  shutDown(): void
  /** Resolves to whether work remains in progress. */
  step(): Promise<boolean>
  takeEvents(): string
  getStatus(): string
  release(): Promise<void>
  getMetadata(): string
  getTemplateSupport(): string
  formatChat(requestJson: string): string
  getVocabulary(): NativeVocabulary
  tokenize(text: string): Promise<number[]>
  tokenizeWithImages(requestJson: string): Promise<string>
  detokenize(tokens: number[]): Promise<string>
}

/** Long work on a worker thread. It is polled, because no native thread calls JavaScript. */
export interface NativeJob<Result> {
  run(): Promise<Result>
  /** From 0 to 1. */
  progress(): number
  cancel(): void
}

export interface Addon {
  compileGrammar(optionsJson: string): Promise<NativeGrammar>
  vocabularyFromFile(path: string): Promise<NativeVocabulary>
  vocabularyFromList(listJson: string): Promise<NativeVocabulary>
  computeMasks(matchers: NativeMatcher[]): Promise<{ writeRow(index: number, words: Uint32Array): void }>
  /** These four return JSON. */
  estimateMemory(requestJson: string): Promise<string>
  getDevices(): Promise<string>
  readFileMetadata(path: string): Promise<string>
  takeLog(keep: boolean): string
  getLlamaVersion(): string
  createSampler(optionsJson: string, vocabulary?: NativeVocabulary): NativeSampler
  /** Validates the options. The job loads the model. */
  load(optionsJson: string): NativeJob<NativeContext>
}
