// Ties each value of one chunk's answer to its source, and estimates whether it is right.
import type { Source, Span } from './source'
import { listScalars, type NodeLocation, overlaps, type Scalar, type ValueNode } from './tree'

/** A logistic model. docs/accuracy.md says how it was fitted. */
const WEIGHTS = { bias: 0.75, start: 1.35, certainty: 1.1, sameSpan: -1.65, containedSpan: -3.05, betterOverlap: -1, coverage: -1 }
/** A logistic model of the logarithm of a value's presence. The text often has a fact that the model missed or miscopied. */
const NULL_WEIGHTS = { bias: -0.2, logPresence: -0.45 }
const PRESENCE_FLOOR = 0.0003
const CERTAINTY_FLOOR = 0.1
const RIVAL_CERTAINTY_FLOOR = 0.02
const MAX_RIVAL_LOG_ODDS = 5
/** A number or a code that the text lacks was computed or invented. */
const UNGROUNDED_FACTOR = 0.5
const NUMBER_OR_CODE = /^\S*[\d@]\S*$/
const MAX_LABEL_TOKEN_COUNT = 6

const computeSigmoid = (logit: number) => 1 / (1 + Math.exp(-logit))
const getContentLogProbability = ({ contentLogProbabilities }: Scalar) => contentLogProbabilities.reduce((sum, value) => sum + value, 0)

function findOccurrences({ literal, isCopied }: Scalar, source: Source): Span[] {
  const value: unknown = JSON.parse(literal)
  if (typeof value === 'string' && isCopied) return source.findCopies(value)
  return typeof value === 'string' || typeof value === 'number' ? source.findNormalized(value) : []
}

/** Of several occurrences, prefers one that its field has not used, then one after its key or the previous value. */
export function assignSpans(root: ValueNode, source: Source): void {
  const usedOccurrences = new Set<string>()
  let previous: NodeLocation<Scalar> | undefined
  for (const location of listScalars(root)) {
    const { node, pointer, field, key } = location
    const isSameMember = previous?.pointer.split('/')[1] === pointer.split('/')[1] || root.kind === 'array'
    const previousEnd = isSameMember ? previous?.node.span?.[1] : undefined
    const getRank = ([start]: Span) =>
      Number(usedOccurrences.has(`${start}${field}`)) * 4 + Number(start < (previousEnd ?? 0)) * 2 + Number(previousEnd === undefined && !source.hasLabel(key, start))
    node.span = findOccurrences(node, source).reduce<Span | undefined>((best, span) => (best && getRank(best) <= getRank(span) ? best : span), undefined)
    if (!node.span) continue
    usedOccurrences.add(`${node.span[0]}${field}`)
    previous = location
  }
}

/** A model that is told of a lower bound drops a minus sign by itself, so the mask never overrules it. */
export function markForbiddenSigns(root: ValueNode, source: Source, allowsNegation: (scalar: Scalar) => boolean): void {
  for (const { node } of listScalars(root)) {
    if (!node.span || !/^\d/.test(node.literal) || !source.isNegated(node.span[0]) || allowsNegation(node)) continue
    Object.assign(node, { isOverruled: true, span: undefined })
  }
}

/** The probability that `null` is right, given the `presence` of the best other value. */
export const estimateNullConfidence = (presence: number) =>
  Math.min(1 - presence, computeSigmoid(NULL_WEIGHTS.bias + NULL_WEIGHTS.logPresence * Math.log(presence + PRESENCE_FLOOR)))

function estimateUngroundedConfidence(scalar: Scalar, hasText: boolean): number {
  const { literal, startLogProbability, contentLogProbabilities } = scalar
  if (literal === '""') return 0
  if (literal === 'null') return estimateNullConfidence(1 - Math.exp(startLogProbability))
  // Prose has many right wordings, so the probability of this one says nothing.
  if (literal.includes(' ') && contentLogProbabilities.length > MAX_LABEL_TOKEN_COUNT) return Math.exp(startLogProbability)
  return Math.exp(startLogProbability + getContentLogProbability(scalar)) * (hasText && NUMBER_OR_CODE.test(literal) ? UNGROUNDED_FACTOR : 1)
}

/** Keeps apart the probabilities near 1, which `floor` bounds. */
const getCertainty = (scalar: Scalar, floor: number) => -Math.log(floor - getContentLogProbability(scalar))

/** A small model fills every field with something, so fields that claim the same words compete. */
function estimateGroundedConfidence({ node, field, key }: NodeLocation<Scalar>, span: Span, scalars: NodeLocation<Scalar>[], source: Source): number {
  let [rivalOdds, containedProbability, hasBetterOverlap] = [0, 0, false]
  for (const { node: rival, field: rivalField } of scalars) {
    if (rivalField === field || !rival.span || !overlaps(rival.span, span)) continue
    // A list may take in the line of another field, as a receipt's items take in its total.
    if (rivalField.includes('/*') && !field.includes('/*') && source.hasLabel(key, span[0])) continue
    const [start, end] = rival.span
    if (start === span[0] && end === span[1]) {
      rivalOdds += Math.exp(Math.min(MAX_RIVAL_LOG_ODDS, 2 * (getCertainty(rival, RIVAL_CERTAINTY_FLOOR) - getCertainty(node, RIVAL_CERTAINTY_FLOOR))))
      continue
    }
    const logProbability = getContentLogProbability(rival)
    hasBetterOverlap ||= logProbability > getContentLogProbability(node)
    if (start >= span[0] && end <= span[1]) containedProbability = Math.max(containedProbability, Math.exp(logProbability))
  }
  const logit = WEIGHTS.bias +
    WEIGHTS.start * node.startLogProbability +
    WEIGHTS.certainty * getCertainty(node, CERTAINTY_FLOOR) +
    WEIGHTS.sameSpan * Math.log1p(rivalOdds) +
    WEIGHTS.containedSpan * containedProbability +
    WEIGHTS.betterOverlap * Number(hasBetterOverlap) +
    (WEIGHTS.coverage * (span[1] - span[0])) / (source.span[1] - source.span[0])
  return computeSigmoid(logit)
}

export function estimateConfidences(root: ValueNode, source: Source): void {
  const scalars = listScalars(root)
  for (const location of scalars) {
    const { node, node: { literal, span } } = location
    const probability = span ? estimateGroundedConfidence(location, span, scalars, source) : estimateUngroundedConfidence(node, source.text !== '')
    node.confidence = probability / (span ? source.countReadings(span) : 1)
    // Doubt about which label or wording to use is no reason to use none.
    const isChosen = !node.isCopied && !NUMBER_OR_CODE.test(literal)
    node.presence = literal === 'null' || literal === '""' ? 0 : isChosen ? Math.exp(node.startLogProbability) : probability
  }
}
