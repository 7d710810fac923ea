// The values that have been read from one chunk so far.
import { estimateConfidences } from './grounding'
import { removeRepeatedItems } from './merging'
import type { Source } from './source'
import type { Member } from './task'
import type { ValueNode } from './tree'

export class ChunkAnswer {
  readonly start: number
  readonly #source: Source
  readonly #members: Member[] | undefined
  /** Sparse, by the index of the member. Without members, the only one is the root. */
  readonly #values: ValueNode[] = []
  #root: ValueNode | undefined

  constructor(source: Source, members: Member[] | undefined) {
    this.start = source.span[0]
    this.#source = source
    this.#members = members
  }

  setValue(index: number, value: ValueNode): void {
    this.#values[index] = value
    this.#root = undefined
  }

  /** Requires at least one value. */
  getRoot(): ValueNode {
    if (this.#root) return this.#root
    const entries = this.#members && this.#values.flatMap((value, index) => [[this.#members![index]!.key, value] as const])
    const root: ValueNode = entries ? { kind: 'object', members: new Map(entries) } : this.#values[0]!
    removeRepeatedItems(root)
    estimateConfidences(root, this.#source)
    return (this.#root = root)
  }
}
