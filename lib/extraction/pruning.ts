// Removes doubtful values where the schema allows, and converts the tree to a result.
import type { ExtractedField } from '../types'
import { estimateNullConfidence } from './grounding'
import { normalizeLineBreaks } from './source'
import { type CompiledSchema, isValidMember } from './task'
import { createScalar, getPresence, iterateNodes, listScalars, MIN_PRESENCE, type Scalar, serializeNode, type ValueNode } from './tree'

/** `undefined` removes a node from its container. */
type Replacements = Map<ValueNode, ValueNode | undefined>

function replaceNodes(node: ValueNode, replacements: Replacements): ValueNode | undefined {
  if (replacements.has(node)) return replacements.get(node)
  if (node.kind === 'array') return { kind: 'array', items: node.items.flatMap((item) => replaceNodes(item, replacements) ?? []) }
  if (node.kind === 'scalar') return node
  const members = Array.from(node.members, ([key, member]) => [key, replaceNodes(member, replacements)] as const)
  return { kind: 'object', members: new Map(members.filter((entry): entry is [string, ValueNode] => entry[1] !== undefined)) }
}

function createNull(node: ValueNode): Scalar {
  // The model cannot have been overruled about a value that it thought absent.
  const isOverruled = listScalars(node).some(({ node: scalar }) => scalar.isOverruled && scalar.startLogProbability > -Math.LN2)
  // The model saw a number or a date, and may only have failed to convert it.
  const isUnconverted = isOverruled && node.kind === 'scalar' && !node.isCopied
  return createScalar('null', { confidence: estimateNullConfidence(getPresence(node)) / (isUnconverted ? 2 : 1), isOverruled })
}

/** The edits to try for the doubtful values of one field, in order. */
function listEdits(nodes: ValueNode[], isItem: boolean): Replacements[] {
  const removeAll = (removed: ValueNode[]): Replacements => new Map(removed.map((node) => [node, undefined]))
  const setNull: Replacements = new Map(nodes.map((node) => [node, createNull(node)]))
  if (!isItem) return [setNull, removeAll(nodes)]
  const best = nodes.reduce((left, right) => (getPresence(right) > getPresence(left) ? right : left))
  return [removeAll(nodes), removeAll(nodes.filter((node) => node !== best)), setNull]
}

/** A copy has one space for each run of whitespace in its source. */
function restoreWhitespace(root: ValueNode, text: string): Replacements {
  const copies = listScalars(root).flatMap(({ node }) => (node.isCopied && node.span ? [node] : []))
  const restored = copies.map((node) => [node, { ...node, literal: JSON.stringify(normalizeLineBreaks(text.slice(...node.span!))) }] as const)
  return new Map(restored.filter(([node, { literal }]) => literal !== node.literal))
}

/** Each field is edited in all items at once, so the calls of `isValid` do not grow with the text. */
function pruneValue(root: ValueNode, text: string, isValid: (candidate: ValueNode | undefined) => boolean): ValueNode | undefined {
  const replacements: Replacements = new Map()
  function tryEdit(edit: Replacements): boolean {
    const isAccepted = edit.size === 0 || isValid(replaceNodes(root, new Map([...replacements, ...edit])))
    if (isAccepted) edit.forEach((replacement, node) => replacements.set(node, replacement))
    return isAccepted
  }

  const doubtfulNodes = new Map<string, ValueNode[]>()
  for (const { node, field } of iterateNodes(root)) {
    const isNull = node.kind === 'scalar' && node.literal === 'null'
    // An array loses its items instead.
    if (isNull || node.kind === 'array' || getPresence(node) >= MIN_PRESENCE) continue
    if (!doubtfulNodes.has(field)) doubtfulNodes.set(field, [])
    doubtfulNodes.get(field)!.push(node)
  }
  tryEdit(restoreWhitespace(root, text))
  for (const [field, nodes] of doubtfulNodes) listEdits(nodes, field.endsWith('/*')).some(tryEdit)
  return replaceNodes(root, replacements)
}

export function pruneAnswer(root: ValueNode, text: string, { grammar, members }: CompiledSchema): ValueNode {
  if (!members || root.kind !== 'object') return pruneValue(root, text, (candidate) => candidate !== undefined && grammar.accepts(serializeNode(candidate)))!
  const entries = members.flatMap(({ key, isRequired }) => {
    const isValid = (candidate: ValueNode | undefined) => (candidate ? isValidMember(grammar, key, serializeNode(candidate)) : !isRequired)
    const value = root.members.has(key) ? pruneValue(root.members.get(key)!, text, isValid) : undefined
    return value ? [[key, value] as const] : []
  })
  return { kind: 'object', members: new Map(entries) }
}

export function describeFields(root: ValueNode): Record<string, ExtractedField> {
  const describeField = ({ confidence, span, isOverruled }: Scalar) => ({ confidence, ...(span && { span }), overruled: isOverruled })
  return Object.fromEntries(listScalars(root).map(({ pointer, node }) => [pointer, describeField(node)]))
}
