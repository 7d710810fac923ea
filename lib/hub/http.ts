// HTTP with the proxy variables, and retries.
import { setTimeout } from 'node:timers/promises'
import { getProxyForUrl } from 'proxy-from-env'
import { getErrorMessage } from '../errors'

const MAX_RETRY_COUNT = 5
const FIRST_RETRY_DELAY_MS = 500
/** The hub's rate limits have windows of five minutes. */
const MAX_RETRY_DELAY_MS = 300_000
const TRANSIENT_STATUSES = [408, 429, 500, 502, 503, 504]

/** A failure that another attempt may not have. */
export class TransientError extends Error {
  constructor(message: string, readonly retryAfterMs?: number) {
    super(message)
  }
}

/** `fetch` reports the reason for a failure as its cause. */
export const describeNetworkError = (error: unknown): string =>
  [error, (error as Error | undefined)?.cause].filter(Boolean).map(getErrorMessage).join(': ')

/** The header is a number of seconds or a date. */
function parseRetryAfter(header: string | null): number | undefined {
  const delayMs = /^\d+$/.test(header ?? '') ? 1000 * Number(header) : Date.parse(header ?? '') - Date.now()
  return Number.isNaN(delayMs) ? undefined : Math.max(0, delayMs)
}

/** Node's own `fetch` ignores the proxy variables, and takes only the dispatchers of its own version of undici. */
async function fetchThroughProxy(url: string, init: RequestInit): Promise<Response> {
  const proxyUrl = getProxyForUrl(url)
  if (!proxyUrl) return fetch(url, init)
  const undici = await import('undici')
  return undici.fetch(url, { ...(init as object), dispatcher: new undici.ProxyAgent(proxyUrl) }) as Promise<unknown> as Promise<Response>
}

/** Throws a `TransientError` for a failure that is worth a retry. An endpoint that was never reached is not, so that offline use starts at once. */
export function createFetch(signal: AbortSignal): typeof fetch {
  let hasConnected = false
  return async (url, init) => {
    const response = await fetchThroughProxy(String(url), { ...init, signal }).catch((error: Error & { cause?: { code?: string } }) => {
      throw hasConnected || ['ECONNRESET', 'UND_ERR_SOCKET'].includes(error.cause?.code ?? '') ? new TransientError(describeNetworkError(error)) : error
    })
    hasConnected = true
    if (!TRANSIENT_STATUSES.includes(response.status)) return response
    await response.body?.cancel()
    throw new TransientError(`HTTP status ${response.status}`, parseRetryAfter(response.headers.get('retry-after')))
  }
}

/** Repeats `attempt` after a `TransientError`, with exponential backoff. The count restarts whenever `getProgress` has risen. */
export async function retryTransient<T>(attempt: () => Promise<T>, signal: AbortSignal, getProgress = () => 0): Promise<T> {
  for (let retryCount = 0, maxProgress = 0; ; retryCount++) {
    try {
      return await attempt()
    } catch (error) {
      if (!(error instanceof TransientError)) throw error
      if (getProgress() > maxProgress) [retryCount, maxProgress] = [0, getProgress()]
      const delayMs = error.retryAfterMs ?? FIRST_RETRY_DELAY_MS * 2 ** retryCount
      if (retryCount === MAX_RETRY_COUNT || delayMs > MAX_RETRY_DELAY_MS) throw error
      await setTimeout(delayMs, undefined, { signal })
    }
  }
}
