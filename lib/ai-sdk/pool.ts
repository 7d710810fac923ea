// The AI SDK names a model at every call and never closes one, so the provider keeps them.
import { loadModel } from '..'
import { onAbort } from '../abort'
import { createArgumentError } from '../errors'
import { Model } from '../model'
import type { LoadOptions } from '../types'

/** What `loadModel` takes as `model`, or what it gave. */
export type ModelSource = LoadOptions['model'] | Model
export type ModelSettings = Omit<LoadOptions, 'model' | 'signal'>

export interface Handle {
  readonly specificationVersion: 'v3'
  readonly provider: 'tramline'
  readonly modelId: string
  /** As the SDK expects, an abort rejects with the signal's reason. */
  use<T>(signal: AbortSignal | undefined, work: (llm: Model) => Promise<T>): Promise<T>
}

/** Stops waiting on abort. The loading goes on, since other calls may want the model. */
async function unlessAborted<T>(promise: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  let stopListening = () => {}
  const aborted = new Promise<never>((_, reject) => (stopListening = onAbort(signal, () => reject(signal?.reason))))
  return Promise.race([promise, aborted]).finally(stopListening)
}

export class Pool {
  readonly #defaults: ModelSettings
  readonly #loads = new Map<string, { model: Promise<Model>; stopper: AbortController }>()

  constructor(defaults: ModelSettings) {
    this.#defaults = defaults
  }

  /** `implied` are the settings that the kind of model needs. */
  handle(source: ModelSource, settings?: ModelSettings, implied?: ModelSettings): Handle {
    if (source instanceof Model && settings) throw createArgumentError('a loaded model takes no settings; give them to loadModel')
    const entries = [this.#defaults, implied, settings].flatMap((layer) => Object.entries(layer ?? {}))
    const options: ModelSettings = Object.fromEntries(entries.filter(([, value]) => value !== undefined))
    const obtain = () => (source instanceof Model ? Promise.resolve(source) : this.#load({ ...options, model: source }))
    return {
      specificationVersion: 'v3',
      provider: 'tramline',
      modelId: source instanceof Model ? source.getModelInfo().desc : String(source),
      async use(signal, work) {
        signal?.throwIfAborted()
        // An abort outranks both the text so far and our own error for it.
        return work(await unlessAborted(obtain(), signal)).finally(() => signal?.throwIfAborted())
      },
    }
  }

  async release(): Promise<void> {
    const loads = [...this.#loads.values()]
    this.#loads.clear()
    for (const { stopper } of loads) stopper.abort()
    await Promise.all(loads.map(({ model }) => model.then((llm) => llm.release(), () => {})))
  }

  #load(options: LoadOptions): Promise<Model> {
    const key = JSON.stringify(Object.entries(options).sort(([a], [b]) => a.localeCompare(b)))
    const known = this.#loads.get(key)
    if (known) return known.model

    const stopper = new AbortController()
    const model = loadModel({ ...options, signal: stopper.signal })
    this.#loads.set(key, { model, stopper })
    // A failure is not kept, so that the next call tries again.
    model.catch(() => this.#loads.get(key)?.model === model && this.#loads.delete(key))
    return model
  }
}
