// Builds the libraries of the React Native package. Android needs the NDK in ANDROID_NDK, and iOS needs Xcode.
//
//   node scripts/prebuild-mobile.mjs android|ios
import { rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { targetFolder } from './builds.mjs'
import { licences } from './licences.mjs'
import { buildCore, MOBILE_FEATURES } from './mobile.mjs'
import { installBuildTools } from './prerequisites.mjs'
import { fail, root, run } from './run.mjs'

const prebuilt = join(root, 'react-native/prebuilt')
/** Link-time optimisation leaves out the Rust that is never called, which is most of a static library. */
const SMALL = { CARGO_PROFILE_RELEASE_LTO: 'fat' }

function build(target, library, env) {
  buildCore({ target, library, header: join(prebuilt, 'include'), processor: 'baseline', env: { ...SMALL, ...env } })
}

const platforms = {
  android() {
    if (!process.env.ANDROID_NDK) fail('Set ANDROID_NDK to the folder of the Android NDK.')
    const tools = join(process.env.ANDROID_NDK, `toolchains/llvm/prebuilt/${process.platform}-x86_64/bin`)
    // React Native's oldest Android.
    const level = '24'
    for (const [abi, target] of [['arm64-v8a', 'aarch64-linux-android'], ['x86_64', 'x86_64-linux-android']]) {
      const clang = join(tools, `${target}${level}-clang`)
      const env = { ANDROID_API_LEVEL: level, TARGET_CC: clang, TARGET_CXX: `${clang}++`, TARGET_AR: join(tools, 'llvm-ar') }
      build(target, join(prebuilt, 'android', abi), env)
    }
    return 'aarch64-linux-android'
  },

  ios() {
    const work = join(targetFolder(), 'ios')
    const env = { IPHONEOS_DEPLOYMENT_TARGET: '15.1' }
    build('aarch64-apple-ios', join(work, 'device'), env)
    // The simulator's Metal lacks what llama.cpp needs.
    const simulators = ['aarch64-apple-ios-sim', 'x86_64-apple-ios']
    for (const target of simulators) build(target, join(work, target), { ...env, GGML_METAL: 'OFF' })
    run(['lipo', '-create', ...simulators.map((target) => join(work, target, 'libtramline.a')), '-output', join(work, 'libtramline.a')])

    const framework = join(prebuilt, 'Tramline.xcframework')
    rmSync(framework, { recursive: true, force: true })
    const libraries = ['device/libtramline.a', 'libtramline.a'].flatMap((path) => ['-library', join(work, path)])
    run(['xcodebuild', '-create-xcframework', ...libraries, '-output', framework])
    return 'aarch64-apple-ios'
  },
}

const [name] = process.argv.slice(2)
if (!Object.hasOwn(platforms, name)) fail('Name a platform: android or ios.')
installBuildTools()
const target = platforms[name]()
writeFileSync(join(prebuilt, `THIRD_PARTY_LICENSES.${name}.txt`), licences(target, MOBILE_FEATURES))
