// Checks that a package's binaries ask no more of a system than docs/platforms.md says.
//
//   node scripts/audit.mjs linux-x64
import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { fail, output, readJson, root } from './run.mjs'

const [name] = process.argv.slice(2)
const { os: [os], prebuild: { gpu } } = readJson('npm', name, 'package.json')

const GPU_LIBRARIES = { cuda: /^(lib|nv)?cu(da|dart|blas|blasLt)(64_12\.dll|\.dll|\.so\.12?)$/, vulkan: /^(libvulkan\.so\.1|vulkan-1\.dll)$/ }

const found = (text, pattern) => [...text.matchAll(pattern)].map(([, match]) => match)
const isNewer = (version, limit) => version.localeCompare(limit, 'en', { numeric: true }) > 0

/** Each gives the libraries that are no part of the system, and any other faults. */
const inspectors = {
  linux(path) {
    const text = output(['readelf', '--wide', '--dynamic', '--version-info', path])
    return {
      libraries: found(text, /\(NEEDED\).*\[(.+)\]/g).filter((library) => !/^(lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux)/.test(library)),
      faults: [
        ...found(text, /Name: GLIBC_(\S+)/g).filter((version) => isNewer(version, '2.28')).map((version) => `needs glibc ${version}`),
        // RHEL 8 has GCC 8.
        ...found(text, /Name: GCC_(\S+)/g).filter((version) => isNewer(version, '8')).map((version) => `needs libgcc ${version}`),
        ...found(text, /\((?:RPATH|RUNPATH)\).*\[(.*)\]/g).map((folder) => `searches ${folder} for libraries`),
      ],
    }
  },
  darwin(path) {
    const text = output(['otool', '-l', path])
    return {
      libraries: found(text, /cmd LC_LOAD_DYLIB\n.*\n +name (\S+)/g).filter((library) => !/^\/(usr\/lib|System)\//.test(library)),
      faults: found(text, /minos (\S+)/g).filter((version) => isNewer(version, '13.0')).map((version) => `needs macOS ${version}`),
    }
  },
  win32(path) {
    const imports = found(output(['llvm-readobj', '--coff-imports', path]), /Name: (\S+\.dll)/gi)
    return { libraries: imports.filter((library) => /^(vcruntime|msvcp|vcomp|libomp|cu|nv|vulkan)/i.test(library)), faults: [] }
  },
}

const binaries = readdirSync(join(root, 'npm', name)).filter((file) => file.endsWith('.node'))
if (binaries.length === 0) fail(`${name} has no binaries. Run scripts/prebuild.mjs first.`)
const problems = binaries.flatMap((file) => {
  const { libraries, faults } = inspectors[os](join(root, 'npm', name, file))
  const foreign = libraries.filter((library) => !GPU_LIBRARIES[gpu]?.test(library))
  const unlinked = gpu && foreign.length === libraries.length ? [`is not linked to ${gpu}`] : []
  return [...foreign.map((library) => `needs ${library}`), ...unlinked, ...faults].map((fault) => `${file} ${fault}`)
})
if (problems.length > 0) fail(problems.join('\n'))
console.log(`${name}: ${binaries.join(', ')} passed.`)
