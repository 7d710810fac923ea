export type { ConstraintOptions, GrammarTrigger, ResponseFormat, Schema } from './constraint'
export { TramlineError } from './errors'
export { compileGrammar, computeMasks, Grammar, loadVocabulary, Matcher, Vocabulary } from './grammar'
export type { Expected, TokenListOptions } from './grammar'
