// A JSON value as a tree whose leaves carry their evidence. Literals stay text, so no number is rounded.
import type { Span } from './source'

export interface Scalar {
  kind: 'scalar'
  literal: string
  /** Of `literal`, in the model's answer. */
  offset: number
  /** Of the value's first token, which competes with `null`. */
  startLogProbability: number
  /** Of each later token, and of the end of the value. */
  contentLogProbabilities: number[]
  isCopied: boolean
  isOverruled: boolean
  span?: Span | undefined
  /** The estimated probability that the value is right. */
  confidence: number
  /** The estimated probability that it is better than no value. */
  presence: number
}

export type ValueNode = Scalar | { kind: 'array'; items: ValueNode[] } | { kind: 'object'; members: Map<string, ValueNode> }

export interface NodeLocation<Node = ValueNode> {
  node: Node
  pointer: string
  /** The pointer with `*` for each index, which all items of an array share. */
  field: string
  /** The nearest key above the node. */
  key: string
}

/** Below this presence, a value counts as absent. F1 is highest where the threshold is about half of it. */
export const MIN_PRESENCE = 0.35

export const createScalar = (literal: string, evidence?: Partial<Scalar>): Scalar =>
  ({ kind: 'scalar', literal, offset: 0, startLogProbability: 0, contentLogProbabilities: [], isCopied: false, isOverruled: false, confidence: 0, presence: 0, ...evidence })

/** In preorder. */
export function* iterateNodes(node: ValueNode, pointer = '', field = '', key = ''): Generator<NodeLocation> {
  yield { node, pointer, field, key }
  if (node.kind === 'array') for (const [index, item] of node.items.entries()) yield* iterateNodes(item, `${pointer}/${index}`, `${field}/*`, key)
  if (node.kind !== 'object') return
  for (const [name, member] of node.members) {
    const step = `/${name.replaceAll('~', '~0').replaceAll('/', '~1')}`
    yield* iterateNodes(member, pointer + step, field + step, name)
  }
}

export const listScalars = (node: ValueNode) => [...iterateNodes(node)].filter((location): location is NodeLocation<Scalar> => location.node.kind === 'scalar')

/** The highest presence of a scalar in `node`. */
export const getPresence = (node: ValueNode): number =>
  listScalars(node).reduce((max, { node: { presence } }) => Math.max(max, presence), 0)

export const overlaps = (left: Span, right: Span) => left[0] < right[1] && right[0] < left[1]

export function serializeNode(node: ValueNode): string {
  if (node.kind === 'scalar') return node.literal
  if (node.kind === 'array') return `[${node.items.map(serializeNode).join(',')}]`
  return `{${Array.from(node.members, ([key, member]) => `${JSON.stringify(key)}:${serializeNode(member)}`).join(',')}}`
}
