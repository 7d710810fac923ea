// Installs what the build and the tests need beyond Rust, Node and a C++ compiler.
import { existsSync, readdirSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { fail, isInstalled, npm, root, run } from './run.mjs'

/** A tool that a manager does not list has a package of its own name. */
const PACKAGE_MANAGERS = [
  {
    program: 'apt-get', refresh: ['update'], install: ['install', '-y', '--no-install-recommends'],
    names: { libclang: 'libclang-dev', 'qemu-x86_64': 'qemu-user', ninja: 'ninja-build', icu: 'libicu-dev' },
  },
  { program: 'dnf', install: ['install', '-y'], names: { libclang: 'clang-devel', 'qemu-x86_64': 'qemu-user', ninja: 'ninja-build', icu: 'libicu-devel' } },
  { program: 'zypper', install: ['--non-interactive', 'install'], names: { libclang: 'clang-devel', 'qemu-x86_64': 'qemu-linux-user', icu: 'libicu-devel' } },
  { program: 'pacman', install: ['-S', '--needed', '--noconfirm'], names: { libclang: 'clang', 'qemu-x86_64': 'qemu-user' } },
  { program: 'apk', install: ['add'], names: { libclang: 'clang-dev', icu: 'icu-dev' } },
  { program: 'brew', install: ['install'], names: { libclang: 'llvm' }, unprivileged: true },
]

/** Looks for the development link, since the bare library lacks the headers that bindgen needs. */
function hasLibclang() {
  if (process.env.LIBCLANG_PATH || process.platform === 'darwin') return true // Apple's compiler brings it.
  if (process.platform === 'win32') return isInstalled('clang')
  return ['/usr/lib', '/usr/lib64', '/usr/local/lib'].filter(existsSync).some((folder) => {
    const versioned = readdirSync(folder).filter((name) => name.startsWith('llvm'))
    return [folder, ...versioned.map((name) => join(folder, name, 'lib'))].some((lib) => existsSync(join(lib, 'libclang.so')))
  })
}

const LIBRARIES = { libclang: hasLibclang, icu: () => process.platform !== 'linux' || existsSync('/usr/include/unicode/uchar.h') }

export function installTools(...tools) {
  const missing = tools.filter((tool) => !(LIBRARIES[tool] ?? isInstalled)(tool))
  if (missing.length === 0) return

  const need = `This needs ${missing.join(', ')}.`
  const manager = PACKAGE_MANAGERS.find(({ program }) => isInstalled(program))
  if (!manager) fail(`${need} No known package manager is here, so install them (libclang is part of LLVM) and run this again.`)

  const install = [manager.program, ...manager.install, ...missing.map((tool) => manager.names[tool] ?? tool)]
  const sudo = manager.unprivileged || process.getuid?.() === 0 ? [] : ['sudo']
  if (!sudo.every(isInstalled)) fail(`${need} Run this as root, then try again:\n  ${install.join(' ')}`)

  console.error(`${need} Installing with ${manager.program}.`)
  if (manager.refresh) run([...sudo, manager.program, ...manager.refresh])
  run([...sudo, ...install])
}

export function installBuildTools() {
  if (!isInstalled('cargo')) fail('The build needs Rust 1.93 or later. Install it from https://rustup.rs and run this again.')
  installTools('cmake', 'libclang', ...(process.platform === 'win32' ? [] : ['make']))
}

/** Runs no install script: the root's own would start the build. */
export function installPackages(folder = '.') {
  const changed = (path) => statSync(join(root, folder, path), { throwIfNoEntry: false })?.mtimeMs ?? 0
  if (changed('node_modules/.package-lock.json') >= changed('package-lock.json')) return
  npm(['ci', '--include=dev', '--ignore-scripts'], { cwd: join(root, folder) })
}
