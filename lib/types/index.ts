// The options and results of a model. docs/api.md gives the defaults.
export type * from './chat'
export type * from './classification'
export type * from './completion'
export type * from './extraction'
export type * from './info'
export type * from './load'
