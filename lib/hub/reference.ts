import { TramlineError } from '../errors'

export interface Reference {
  /** `owner/name`. */
  repo: string
  /** A quantization such as `q4_k_m`, or the name of a GGUF file. In lower case. */
  quant: string | undefined
  /** The path of a GGUF file in the repository. */
  path: string | undefined
}

/** Parses what follows `hf:`. */
export function parseReference(text: string): Reference {
  const [, repo, quant, path] = /^(\w[\w.-]*\/\w[\w.-]*)(?::(\w[\w.+-]*)|\/([^:\\]+\.gguf))?$/.exec(text) ?? []
  if (!repo) throw new TramlineError('ERR_INVALID_OPTION', `hf:${text} is not of the form hf:owner/repo, hf:owner/repo:quant or hf:owner/repo/file.gguf`)
  return { repo, quant: quant?.toLowerCase(), path }
}
