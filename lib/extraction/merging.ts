// Merges the answers for consecutive chunks, and removes array items that repeat an earlier one.
import { getPresence, iterateNodes, listScalars, MIN_PRESENCE, overlaps, serializeNode, type ValueNode } from './tree'

/** This many repeated items in a row mean that the model has no further one. */
const MIN_LOOP_LENGTH = 3
/** Keeps the cost of merging a chunk independent of the text before it. */
const MAX_OVERLAP_ITEM_COUNT = 1024

/** Whether two items give the same words to each key that both have a trusted source for. */
function isSameItem(left: ValueNode, right: ValueNode): boolean {
  const listSources = (item: ValueNode) => listScalars(item).filter(({ node }) => node.span && node.presence >= MIN_PRESENCE)
  const leftSpans = new Map(listSources(left).map(({ pointer, node }) => [pointer, node.span!]))
  const common = listSources(right).filter(({ pointer }) => leftSpans.has(pointer))
  if (common.length === 0) return leftSpans.size === 0 && serializeNode(left) === serializeNode(right)
  return common.every(({ pointer, node }) => overlaps(node.span!, leftSpans.get(pointer)!))
}

/** For each item, whether its values and spans all equal an earlier item's. Items without a span may repeat. */
function markRepeatedItems(items: ValueNode[]): boolean[] {
  const seenItems = new Set<string>()
  return items.map((item) => {
    const spans = listScalars(item).flatMap(({ node }) => node.span ?? [])
    const seenCount = seenItems.size
    return spans.length > 0 && seenItems.add(`${spans.join()} ${serializeNode(item)}`).size === seenCount
  })
}

export function removeRepeatedItems(root: ValueNode): void {
  for (const { node } of iterateNodes(root)) {
    if (node.kind !== 'array') continue
    const isRepeated = markRepeatedItems(node.items)
    node.items = node.items.filter((_, index) => !isRepeated[index])
  }
}

/** If `items` has a run of repeated ones, removes everything from there and returns true. */
export function truncateLoop(items: ValueNode[]): boolean {
  const loopIndex = markRepeatedItems(items).map(Number).join('').indexOf('1'.repeat(MIN_LOOP_LENGTH))
  return loopIndex >= 0 && items.splice(loopIndex).length > 0
}

const getRank = (node: ValueNode) => (node.kind === 'scalar' && node.presence >= MIN_PRESENCE ? MIN_PRESENCE + node.confidence : getPresence(node))

/** `later` is from a chunk that starts at `chunkStart`. Of two scalars, the more confident one wins. Neither is changed. */
export function mergeNodes(earlier: ValueNode, later: ValueNode, chunkStart: number): ValueNode {
  if (earlier.kind === 'object' && later.kind === 'object') {
    const members = new Map(earlier.members)
    for (const [key, member] of later.members) members.set(key, members.has(key) ? mergeNodes(members.get(key)!, member, chunkStart) : member)
    return { kind: 'object', members }
  }
  if (earlier.kind !== 'array' || later.kind !== 'array') return getRank(later) > getRank(earlier) ? later : earlier

  const mayRepeat = (item: ValueNode) => {
    const ends = listScalars(item).flatMap(({ node }) => node.span?.[1] ?? [])
    return ends.length === 0 || ends.some((end) => end > chunkStart)
  }
  const items = [...earlier.items]
  const candidates = [...items.keys()].slice(-MAX_OVERLAP_ITEM_COUNT).filter((index) => mayRepeat(items[index]!))
  for (const item of later.items) {
    const index = candidates.find((candidate) => isSameItem(items[candidate]!, item))
    if (index === undefined) items.push(item)
    else items[index] = mergeNodes(items[index]!, item, chunkStart)
  }
  return { kind: 'array', items }
}
