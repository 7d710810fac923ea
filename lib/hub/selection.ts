// Selects one model, and its vision projector, among a repository's GGUF files.
import { posix } from 'node:path'
import { TramlineError } from '../errors'
import type { RepoFile } from './cache'
import type { Reference } from './reference'

const SPLIT_SUFFIX = /-\d{5}-of-(\d{5})\.gguf$/
const DRAFT_WORD = '(mtp|eagle\\d?|dflash|dspark|draft)'
/** A draft head runs only beside its model. Its file's name starts with its kind, or its directory is named so. */
const DRAFT_HEAD = new RegExp(`(^|/)${DRAFT_WORD}([-_.][^/]*$|/)`, 'i')
/** Elsewhere in a name, the word marks either a head or a whole model that includes one. */
const POSSIBLE_DRAFT_HEAD = new RegExp(`(^|[-_./])${DRAFT_WORD}[-_./]`, 'i')

/** Quantization degrades small models most. */
const MAX_DEFAULT_Q8_BYTES = 4 * 2 ** 30
const DEFAULT_QUANTS = ['q4_k_m', 'q4_k_s', 'q4_0', 'q5_k_m', 'q6_k', 'q8_0', 'f16', 'bf16']
/** In descending order of speed. */
const PROJECTOR_QUANTS = ['q8_0', 'f16', 'bf16', 'f32']

export interface GgufFile {
  /** In lower case, without directory, part number or extension. */
  name: string
  /** More than one if it is split. */
  paths: [string, ...string[]]
  size: number
}

export const mayBeDraftHead = (path: string): boolean => POSSIBLE_DRAFT_HEAD.test(path)

/** The GGUF files that have all their parts. */
export function listGgufFiles(files: RepoFile[]): GgufFile[] {
  const groups = new Map<string, RepoFile[]>()
  for (const file of files.filter(({ path }) => path.endsWith('.gguf')).sort((left, right) => (left.path < right.path ? -1 : 1))) {
    const key = file.path.replace(SPLIT_SUFFIX, '/$1')
    groups.set(key, [...(groups.get(key) ?? []), file])
  }
  return [...groups.values()].flatMap((parts) => {
    const paths = parts.map(({ path }) => path) as GgufFile['paths']
    const name = posix.basename(paths[0].replace(SPLIT_SUFFIX, ''), '.gguf').toLowerCase()
    return parts.length === Number(SPLIT_SUFFIX.exec(paths[0])?.[1] ?? 1) ? [{ name, paths, size: parts.reduce((sum, { size }) => sum + size, 0) }] : []
  })
}

/** Some repositories have the same model both split and in one file. */
const removeDuplicates = (files: GgufFile[]) => [...new Map(files.map((file) => [posix.join(posix.dirname(file.paths[0]), file.name), file])).values()]

/** Without projectors, importance matrices and draft heads. */
export function listModels(files: GgufFile[]): GgufFile[] {
  const models = removeDuplicates(files).filter(({ name, paths }) => !/mmproj|imatrix[^-]*$/.test(name) && !DRAFT_HEAD.test(paths[0]))
  const unmarked = models.filter(({ paths }) => !mayBeDraftHead(paths[0]))
  return unmarked.length > 0 ? unmarked : models
}

export const formatNames = (files: GgufFile[]): string => files.map(({ name }) => name).join(', ')

/** `q4_k` is not `q4_k_m`, nor `f16` `bf16`. */
function filterByQuant(files: GgufFile[], quant: string): GgufFile[] {
  const delimitWords = (text: string) => `-${text.replaceAll('.', '-')}-`
  return files.filter(({ name }) => delimitWords(name).includes(delimitWords(quant)) || name.endsWith(`_${quant}`))
}

function filterByDefault(models: GgufFile[]): GgufFile[] {
  const smallModels = filterByQuant(models, 'q8_0').filter(({ size }) => size <= MAX_DEFAULT_Q8_BYTES)
  return [smallModels, ...DEFAULT_QUANTS.map((quant) => filterByQuant(models, quant))].find((matches) => matches.length > 0) ?? models
}

/** A path or a whole name selects any GGUF file. A quant, or none, selects among the models. */
export function selectModel(files: GgufFile[], { repo, quant, path }: Reference): GgufFile | undefined {
  if (path) return files.find(({ paths }) => paths.includes(path))
  const named = removeDuplicates(files).filter(({ name }) => quant === name || quant === `${name}.gguf`)
  const matches = named.length > 0 ? named : quant ? filterByQuant(listModels(files), quant) : filterByDefault(listModels(files))
  if (matches.length <= 1) return matches[0]
  throw new TramlineError('ERR_MODEL_AMBIGUOUS', `${repo} has several such models; put one after the colon: ${formatNames(matches)}`)
}

/** Where the projectors are for several models, it is the one whose name has most of the model's. */
export function selectProjector(files: GgufFile[], model: GgufFile): GgufFile | undefined {
  const splitWords = ({ paths }: GgufFile) => paths[0].toLowerCase().split(/[-./]/).filter((word) => !PROJECTOR_QUANTS.includes(word))
  const modelWords = splitWords(model)
  const getMismatch = (file: GgufFile) => splitWords(file).reduce((sum, word) => sum + (modelWords.includes(word) ? -1 : 1), 0)
  const getQuantRank = (file: GgufFile) => (PROJECTOR_QUANTS.findIndex((quant) => filterByQuant([file], quant).length > 0) + 1 || Infinity)
  const projectors = files.filter(({ name }) => name.includes('mmproj'))
  return projectors.sort((left, right) => getMismatch(left) - getMismatch(right) || getQuantRank(left) - getQuantRank(right) || 0)[0]
}
