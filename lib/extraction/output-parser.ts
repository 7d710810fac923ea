// Parses a model's JSON, and attributes its tokens' scores to the values.
import type { TokenScore } from '../wire'
import { createScalar, type Scalar, type ValueNode } from './tree'

/** A string may lack its closing quote, at the end of an incomplete text. */
const LEXEME = /"[^"\\]*(?:\\.?[^"\\]*)*(")?|[^\s"{}[\],:]+|\S/g

/**
 * `json` is a prefix of valid JSON, and `scores` cover it from `scoredOffset`. An unfinished scalar or array item is
 * left out, so the result is undefined for an unfinished scalar at the root.
 */
export function parseOutput(json: string, scores: readonly TokenScore[], scoredOffset: number, isComplete: boolean): ValueNode | undefined {
  let [tokenIndex, tokenStart] = [0, scoredOffset]
  /** The tokens that overlap a range. `start` must not decrease between calls. */
  function getTokens(start: number, end: number): TokenScore[] {
    while (tokenIndex < scores.length && tokenStart + scores[tokenIndex]!.length <= start) tokenStart += scores[tokenIndex++]!.length
    let endIndex = tokenIndex
    for (let offset = tokenStart; endIndex < scores.length && offset < end; ) offset += scores[endIndex++]!.length
    return scores.slice(tokenIndex, endIndex)
  }

  function readScalar(literal: string, start: number, end: number): Scalar {
    // Only the token after a number says that it ends there.
    const tokens = getTokens(json[start - 1] === ' ' ? start - 1 : start, /\d$/.test(literal) ? end + 1 : end)
    const [startLogProbability = 0, ...contentLogProbabilities] = tokens.map((token) => token.log_probability)
    const isCopied = tokens.some((token) => token.is_copied)
    const isOverruled = tokens.some((token) => token.forbidden_log_probability > token.log_probability)
    return createScalar(literal, { offset: start, startLogProbability, contentLogProbabilities, isCopied, isOverruled })
  }

  const root: ValueNode = { kind: 'array', items: [] }
  const openContainers: Exclude<ValueNode, Scalar>[] = [root]
  let key: string | undefined
  for (const { 0: lexeme, 1: closingQuote, index } of json.matchAll(LEXEME)) {
    const [parent, end] = [openContainers.at(-1)!, index + lexeme.length]
    if (',:'.includes(lexeme)) continue
    if (lexeme === ']' || lexeme === '}') openContainers.pop()
    else if (end === json.length && !isComplete && !closingQuote) break
    else if (parent.kind === 'object' && key === undefined) key = JSON.parse(lexeme) as string
    else {
      const node: ValueNode = lexeme === '[' ? { kind: 'array', items: [] } : lexeme === '{' ? { kind: 'object', members: new Map() } : readScalar(lexeme, index, end)
      // An item's first token chooses among the ways to open or continue the list, and says little about the item.
      if (node.kind === 'scalar' && parent.kind === 'array' && parent !== root && node.contentLogProbabilities.length > 0) node.startLogProbability = 0
      if (parent.kind === 'array') parent.items.push(node)
      else parent.members.set(key!, node)
      if (node.kind !== 'scalar') openContainers.push(node)
      key = undefined
    }
  }
  const outermostArray = openContainers.slice(1, -1).find((container) => container.kind === 'array')
  outermostArray?.items.pop()
  return root.items[0]
}
