// The Rust core as a static library, for React Native.
import { cpSync } from 'node:fs'
import { join } from 'node:path'
import { buildLibrary } from './builds.mjs'

export const MOBILE_FEATURES = ['--no-default-features', '--features=mobile']

/** Puts `libtramline.a` and its header into the folders given. */
export function buildCore({ library, header, ...options }) {
  const built = buildLibrary({ command: ['rustc', '--crate-type=staticlib', ...MOBILE_FEATURES], ...options })
  cpSync(built.library, join(library, 'libtramline.a'))
  cpSync(join(built.generated, 'cxxbridge/include/tramline/src/mobile.rs.h'), join(header, 'TramlineCore.h'))
}
