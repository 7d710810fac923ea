// llama.node's calls for the vision projector.
import type { Engine } from '../engine'
import { toImageUrls } from '../images'
import { assertOptions, toJson, validateText } from '../json'
import { validatePath } from '../paths'
import type { ImageInput, MultimodalOptions, TokenizeResult } from '../types'
import type { ProjectorOptions, TokenizedText } from '../wire'

export class MultimodalCalls {
  readonly #engine: Engine
  /** The requested states, oldest first. One that fails to load is removed. */
  #states = [{ isEnabled: false }]
  #lastChange: Promise<unknown> = Promise.resolve()

  constructor(engine: Engine) {
    this.#engine = engine
  }

  /** For the requests that are made from now on. */
  get isEnabled(): boolean {
    return this.#states.at(-1)!.isEnabled
  }

  async loadProjector(options: MultimodalOptions): Promise<void> {
    assertOptions(options, 'initMultimodal')
    await this.#setProjector({ ...options, path: validatePath(options.path, 'initMultimodal') } as ProjectorOptions)
  }

  /** It cannot fail, except on a released model, which has no projector either. */
  async releaseProjector(): Promise<void> {
    if (this.isEnabled) await this.#setProjector(null).catch(() => {})
  }

  async tokenize(text: string, images: ImageInput | readonly ImageInput[] | undefined): Promise<TokenizeResult> {
    const [{ client }, request] = [this.#engine, { text: validateText(text, 'tokenize'), media_paths: toImageUrls(images) }]
    if (request.media_paths.length === 0) {
      const tokens = Int32Array.from(await client.callAsync((context) => context.tokenize(text)))
      return { tokens, has_media: false, bitmap_hashes: [], chunk_pos: [], chunk_pos_media: [] }
    }
    // Tokenization is not queued behind the projector's loading, as a request is.
    await Promise.allSettled([this.#lastChange])
    const result = JSON.parse(await client.callAsync((context) => context.tokenizeWithImages(toJson(request)))) as TokenizedText
    return { ...result, tokens: Int32Array.from(result.tokens) }
  }

  async #setProjector(options: ProjectorOptions | null): Promise<void> {
    const state = { isEnabled: options !== null }
    this.#states.push(state)
    try {
      await (this.#lastChange = this.#engine.runCommand({ set_projector: options }))
      this.#states = this.#states.slice(this.#states.indexOf(state))
    } catch (error) {
      this.#states = this.#states.filter((other) => other !== state)
      throw error
    }
  }
}
