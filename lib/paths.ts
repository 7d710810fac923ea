import { getErrorMessage, TramlineError } from './errors'
import { host } from './host'

/** Converts a `file:` URL to a path, and returns any other value unchanged. */
export function toPath<T>(source: T | URL): T | string {
  if (!(source instanceof URL || (typeof source === 'string' && source.startsWith('file:')))) return source
  try {
    return host.fileUrlToPath(String(source))
  } catch (error) {
    throw new TramlineError('ERR_INVALID_OPTION', `${String(source)} is not a valid file URL: ${getErrorMessage(error)}`)
  }
}

/** For an argument that must be a path. */
export function validatePath(source: string | URL, functionName: string): string {
  const path = toPath(source)
  if (typeof path === 'string' && path !== '' && path.isWellFormed()) return path
  throw new TramlineError('ERR_INVALID_ARGUMENT', `${functionName} expects a path or a file: URL`)
}
