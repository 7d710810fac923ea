declare module 'proxy-from-env' {
  /** The proxy that the environment variables select for `url`, or an empty string. */
  export function getProxyForUrl(url: string): string
}
