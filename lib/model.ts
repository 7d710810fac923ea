import { attachOptions } from './chat-parser'
import { classifyText } from './classification/classifier'
import { createEmbeddingScorer } from './classification/embedding-scorer'
import { createLikelihoodScorer } from './classification/likelihood-scorer'
import type { ClassificationTask, LabelScorer } from './classification/task'
import type { ConstraintOptions } from './constraint'
import { Engine } from './engine'
import { EngineClient } from './engine-client'
import { createArgumentError } from './errors'
import { Extractor } from './extraction/extractor'
import { Vocabulary } from './grammar'
import { assertOptions, toTokens } from './json'
import { startCompletion } from './llama-node/completion'
import { toBenchResult, toDevice, toFormattedChat, toModelInfo, toSystemInfo } from './llama-node/model-info'
import { MultimodalCalls } from './llama-node/multimodal'
import { UnsupportedSpeechMethods } from './llama-node/no-speech'
import { normalizeCompletionOptions } from './llama-node/options'
import { Parallel } from './llama-node/parallel'
import { PoolingCalls } from './llama-node/pooling'
import type { NativeContext } from './native'
import { toPath, validatePath } from './paths'
import { prepareRequest } from './request'
import { toStream } from './stream'
import { TaskCache } from './task-cache'
import type {
  BenchResult, ChatMessage, ChatOptions, Classification, ClassifyOptions, CompletionOptions, CompletionResult, CompletionStream, Device,
  EmbeddingOptions, EmbeddingResult, Extraction, ExtractOptions, FormattedChat, ImageInput, LoadOptions, LoraAdapter, ModelInfo, MultimodalOptions,
  PartialExtractionCallback, RerankOptions, RerankResult, TokenCallback, TokenizeResult,
} from './types'
import type { ChatPrompt, ModelMetadata, TemplateSupport } from './wire'

/** A value of another type is left for Rust to refuse. */
export const resolveAdapterPaths = (adapters: readonly LoraAdapter[]): LoraAdapter[] =>
  Array.isArray(adapters) ? adapters.map((adapter) => ({ ...adapter, path: toPath(adapter?.path) })) : (adapters as LoraAdapter[])

/** A loaded model with one context. Requests start in the order of their calls. */
export class Model extends UnsupportedSpeechMethods implements AsyncDisposable {
  readonly parallel: Parallel
  readonly #engine: Engine
  readonly #client: EngineClient
  readonly #pooling: PoolingCalls
  readonly #multimodal: MultimodalCalls
  readonly #labelScorers: TaskCache<ClassificationTask, LabelScorer>
  readonly #extractor: Extractor
  readonly #options: LoadOptions
  #vocabulary: Vocabulary | undefined
  /** The requested lists, oldest first. One that fails to load is removed. */
  #adapterLists: (readonly LoraAdapter[])[]

  /** @internal */
  constructor(context: NativeContext, options: LoadOptions) {
    super()
    this.#client = new EngineClient(context)
    this.#engine = new Engine(this.#client)
    this.#pooling = new PoolingCalls(this.#engine, options.embd_normalize)
    this.#multimodal = new MultimodalCalls(this.#engine)
    this.#extractor = new Extractor(this.#engine, () => this.#getMetadata().context_size)
    this.#labelScorers = new TaskCache((task, signal) => {
      const contextSize = this.#getMetadata().context_size
      return options.embedding || contextSize === 0
        ? createEmbeddingScorer(this.#engine, task, signal)
        : createLikelihoodScorer(this.#engine, task, contextSize, signal)
    })
    this.#options = options
    this.#adapterLists = [options.lora_list ?? []]
    this.parallel = new Parallel(this.#engine, this.#pooling, options.n_parallel ?? 1)
  }

  /** @internal For the adapters that consume the delta stream. */
  static getEngine(model: Model): Engine {
    return model.#engine
  }

  /** For `grammar.matcher` and `createSampler`. */
  get vocabulary(): Vocabulary {
    return this.#client.callSync((context) => (this.#vocabulary ??= new Vocabulary(context.getVocabulary())))
  }

  /** Where the model runs, and why. */
  get device(): Device {
    return toDevice(this.#getMetadata(), this.#options)
  }

  completion<Output = unknown>(options: CompletionOptions<Output>, onToken?: TokenCallback<Output>): Promise<CompletionResult<Output>> {
    return startCompletion(this.#engine, options, { onToken }).result
  }

  /** Starts a completion and yields its chunks. Leaving the loop stops it. */
  stream<Output = unknown>(options: CompletionOptions<Output>): CompletionStream<Output> {
    return toStream((onToken, signal) => startCompletion(this.#engine, options, { onToken, signal }), (id) => this.#engine.recordDelivery(id))
  }

  /** Reads an object from a text of any length or from images, and gives each value's source and confidence. */
  extractObject<Output = unknown>(options: ExtractOptions<Output>, onPartial?: PartialExtractionCallback): Promise<Extraction<Output>> {
    return this.#extractor.extractObject(options, onPartial)
  }

  /** Chooses one label for a text, and gives the probability of each. */
  classifyText<const Choice extends string>(options: ClassifyOptions<Choice>): Promise<Classification<Choice>> {
    return classifyText(this.#labelScorers, options) as Promise<Classification<Choice>>
  }

  /** Stops the running completions, which resolve with their text so far. Waiting ones continue. */
  stopCompletion(): void {
    this.#engine.stopRunningCompletions()
  }

  /** The prompt that `completion` would render from the messages. */
  getFormattedChat(messages: readonly ChatMessage[], template?: string, options: ChatOptions & ConstraintOptions = {}): FormattedChat {
    assertOptions(options, 'getFormattedChat')
    const request = prepareRequest(normalizeCompletionOptions({ ...options, messages, chat_template: template ?? options.chat_template }))
    if (request.grammar) throw createArgumentError('give a compiled grammar to completion, not to getFormattedChat')
    const chatPrompt = this.#client.readJson<ChatPrompt>((context) => context.formatChat(JSON.stringify(request.fields)))
    return attachOptions(toFormattedChat(chatPrompt, options.jinja !== false), request, options.tools)
  }

  /** Adds no BOS. The names of control tokens count as those tokens. */
  tokenize(text: string, options?: { media_paths?: readonly ImageInput[] }): Promise<TokenizeResult> {
    return this.#multimodal.tokenize(text, options?.media_paths)
  }

  async detokenize(tokens: readonly number[] | Int32Array | Uint32Array): Promise<string> {
    return this.#client.callAsync((context) => context.detokenize(toTokens(tokens, 'detokenize')))
  }

  embedding(text: string, options?: EmbeddingOptions): Promise<EmbeddingResult>
  /** One result for each text, in order. The texts share forward passes. */
  embedding(texts: readonly string[], options?: EmbeddingOptions): Promise<EmbeddingResult[]>
  async embedding(input: string | readonly string[], options?: EmbeddingOptions): Promise<EmbeddingResult | EmbeddingResult[]> {
    const vectors = await this.#pooling.startEmbedding(Array.isArray(input) ? input : [input as string], options).result
    const results = vectors.map((vector) => ({ embedding: Float32Array.from(vector) }))
    return Array.isArray(input) ? results : results[0]!
  }

  /** The documents, by descending score. */
  rerank(query: string, documents: readonly string[], options?: RerankOptions): Promise<RerankResult[]> {
    return this.#pooling.startReranking(query, documents, options).result
  }

  /** Clears the prefix cache, the encoded images, the compiled grammars, the n-gram cache and what `classifyText` and `extractObject` have cached. */
  clearCache(_clearData?: boolean): Promise<void> {
    this.#labelScorers.clear()
    this.#extractor.tasks.clear()
    return this.#engine.runCommand('clear_cache')
  }

  /** Saves the tokens and state of the last completion. It rejects if completions overlap: use `save_state_path` then. */
  async saveSession(path: string | URL): Promise<void> {
    return this.#engine.saveSession(validatePath(path, 'saveSession'))
  }

  async loadSession(path: string | URL): Promise<void> {
    return this.#engine.runCommand({ load_session: validatePath(path, 'loadSession') })
  }

  async saveNgramCache(path: string | URL): Promise<void> {
    return this.#engine.runCommand({ save_ngram_cache: validatePath(path, 'saveNgramCache') })
  }

  async loadNgramCache(path: string | URL): Promise<void> {
    return this.#engine.runCommand({ load_ngram_cache: validatePath(path, 'loadNgramCache') })
  }

  /** Replaces the adapters for every request that is made after this call. */
  async applyLoraAdapters(adapters: readonly LoraAdapter[]): Promise<void> {
    if (!Array.isArray(adapters)) throw createArgumentError('applyLoraAdapters expects an array of { path, scaled }')
    const list = resolveAdapterPaths(adapters)
    this.#adapterLists.push(list)
    this.#labelScorers.clear()
    try {
      await this.#engine.runCommand({ set_adapters: list })
      this.#adapterLists = this.#adapterLists.slice(this.#adapterLists.indexOf(list))
    } catch (error) {
      this.#adapterLists = this.#adapterLists.filter((other) => other !== list)
      throw error
    }
  }

  removeLoraAdapters(): Promise<void> {
    return this.applyLoraAdapters([])
  }

  getLoadedLoraAdapters(): Required<LoraAdapter>[] {
    return this.#adapterLists.at(-1)!.map(({ path, scaled = 1 }) => ({ path, scaled }))
  }

  /** Loads a vision projector, for every request that is made after this call. */
  async initMultimodal(options: MultimodalOptions): Promise<boolean> {
    await this.#multimodal.loadProjector(options)
    return true
  }

  releaseMultimodal(): Promise<void> {
    return this.#multimodal.releaseProjector()
  }

  isMultimodalEnabled(): boolean {
    return this.#multimodal.isEnabled
  }

  getMultimodalSupport(): { vision: boolean; audio: boolean } {
    return { vision: this.#multimodal.isEnabled, audio: false }
  }

  getModelInfo(): ModelInfo {
    return toModelInfo(this.#getMetadata(), this.#client.readJson<TemplateSupport>((context) => context.getTemplateSupport()))
  }

  getSystemInfo(): string {
    return toSystemInfo(this.#getMetadata())
  }

  /** The GPUs that hold the model. */
  getUsedDevices(): string[] {
    return this.#getMetadata().model.devices
  }

  isJinjaSupported(): boolean {
    const { jinja } = this.getModelInfo().chatTemplates
    return jinja.default || jinja.toolUse
  }

  isLlamaChatSupported(): boolean {
    return this.getModelInfo().chatTemplates.llamaChat
  }

  /** Times `pl` sequences that each prefill `pp` tokens and decode `tg`, in `nr` repetitions. It clears the prefix cache. */
  async bench(pp: number, tg: number, pl: number, nr: number): Promise<BenchResult> {
    const metadata = this.#getMetadata()
    const seconds = await this.#engine.startCommand(() => ({ command: { bench: { pp, tg, pl, nr } } })).result
    return toBenchResult(metadata, this.#options, { pp, tg, pl }, seconds)
  }

  /** Stops every completion and frees the model's memory. */
  release(): Promise<void> {
    return this.#engine.release()
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release()
  }

  #getMetadata(): ModelMetadata {
    return this.#client.readJson((context) => context.getMetadata())
  }
}
