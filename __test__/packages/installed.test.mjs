import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { cpSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { APP, copyOfApp, HERE, IS_LINUX_X64, MODEL, ORDER, PLATFORM, runIn, runJob } from './app.mjs'

const onLinuxX64 = { skip: !IS_LINUX_X64 && 'it needs Linux x64' }
const readJson = (...path) => JSON.parse(readFileSync(join(...path), 'utf8'))

test("the install runs no script, and brings few packages and only this platform's binaries", () => {
  const { packages } = readJson(APP, 'node_modules/.package-lock.json')
  const names = Object.keys(packages).map((path) => path.split('node_modules/').at(-1))
  assert.deepEqual(names.filter((name) => name.startsWith('tramline')), ['tramline', PLATFORM])
  const ownPackages = ['tramline', PLATFORM, '@standard-schema/spec', 'proxy-from-env', 'undici']
  const hubClientPackages = names.filter((name) => !ownPackages.includes(name))
  assert.ok(hubClientPackages.length <= 11, hubClientPackages.join())
  assert.deepEqual(Object.entries(packages).filter(([, { hasInstallScript }]) => hasInstallScript), [])
  assert.match(readFileSync(join(APP, 'node_modules', PLATFORM, 'THIRD_PARTY_LICENSES.txt'), 'utf8'), /Copyright \(c\) [\d-]+ The ggml authors/)
})

test('package-require-and-import', async () => {
  for (const file of ['main.cjs', 'main.mjs']) assert.deepEqual((await runJob(APP, ['node', file])).object, ORDER)
  for (const entry of ['tramline', 'tramline/ai-sdk']) {
    const compare = `import('${entry}').then((imported) => console.log(Object.entries(require('${entry}')).every(([name, value]) => imported[name] === value)))`
    assert.equal(await runIn(APP, ['node', '-e', compare]), 'true\n')
  }
})

test('a process may exit while a model is loaded', async () => {
  const script = `require('tramline').loadModel({ model: process.argv[1], n_ctx: 64 }).then(async (llm) => {
    console.log((await llm.completion({ prompt: 'a', n_predict: 1, ignore_eos: true })).tokens_predicted)
    process.exit(0)
  })`
  assert.equal(await runIn(APP, ['node', '-e', script, MODEL]), '1\n')
})

test('the fastest build is taken, and TRAMLINE_BUILD takes a slower one', onLinuxX64, async () => {
  const flags = readFileSync('/proc/cpuinfo', 'utf8')
  const builds = [...(/\bavx512_vnni\b/.test(flags) ? ['avx512'] : []), 'avx2', 'baseline']
  const { device } = await runJob(APP)
  assert.deepEqual([device.type, device.build], ['cpu', builds[0]])
  assert.equal(device.reason, 'no GPU package is installed (tramline-linux-x64-cuda or tramline-linux-x64-vulkan)')

  const report = `require('tramline').loadModel({ model: process.argv[1], vocab_only: true }).then((llm) => console.log(llm.getSystemInfo()))`
  for (const build of builds) {
    const info = await runIn(APP, ['node', '-e', report, MODEL], { TRAMLINE_BUILD: build })
    assert.deepEqual([info.includes('AVX2 = 1'), info.includes('AVX512 = 1')], [build !== 'baseline', build === 'avx512'], info)
  }
  assert.match((await runJob(APP, undefined, { TRAMLINE_BUILD: 'quick' })).message, /TRAMLINE_BUILD is quick; expected one of cuda, vulkan, .*baseline/)
})

for (const [processor, build] of [['qemu64', 'baseline'], ['Haswell', 'avx2']]) {
  test(`package-cpu-without-avx2: an emulated ${processor} gets the ${build} build`, onLinuxX64, async () => {
    const script = `require('tramline').loadModel({ model: process.argv[1], n_ctx: 64 }).then(async (llm) => {
      const { text } = await llm.completion({ prompt: 'One, two, three,', n_predict: 4, temperature: 0 })
      console.log(JSON.stringify([llm.device.build, text]))
    })`
    const qemu = execFileSync('which', ['qemu-x86_64'], { encoding: 'utf8' }).trim()
    assert.deepEqual(await runJob(APP, [qemu, '-cpu', processor, process.execPath, '-e', script, MODEL]), [build, ' four, five,'])
  })
}

test('a GPU package that cannot be used gives way to the CPU, with the reason', onLinuxX64, async () => {
  const app = copyOfApp()
  const [cuda, vulkan] = ['cuda', 'vulkan'].map((gpu) => join(app, 'node_modules', `${PLATFORM}-${gpu}`))
  for (const folder of [cuda, vulkan]) cpSync(join(app, 'node_modules', PLATFORM), folder, { recursive: true })
  writeFileSync(join(cuda, 'tramline.node'), 'no library')
  const { object, device } = await runJob(app)
  assert.deepEqual([object, device.type], [ORDER, 'cpu'])
  assert.match(device.reason, /-cuda\/tramline\.node did not load: .+; tramline-linux-x64-vulkan: this build has no GPU backend$/)

  writeFileSync(join(cuda, 'package.json'), '{"version":"0.0.1"}')
  assert.match((await runJob(app)).device.reason, /^tramline-linux-x64-cuda is version 0\.0\.1; install tramline-linux-x64-cuda@/)
})

test('a failed load names what was tried', async () => {
  const app = copyOfApp()
  const binary = join(app, 'node_modules', PLATFORM, 'tramline.node')
  writeFileSync(binary, 'no library')
  const { code, message } = await runJob(app)
  assert.equal(code, 'ERR_ADDON_LOAD')
  assert.ok(message.includes(`\n- ${binary} did not load: `), message)

  rmSync(join(app, 'node_modules', PLATFORM), { recursive: true })
  assert.match((await runJob(app)).message, new RegExp(`optional dependencies[^]*\n- ${PLATFORM} is not installed`))
  await assert.rejects(runIn(app, ['node', 'node_modules/tramline/dist/cli/main.js', 'doctor']), { code: 4, stdout: /^Runtime/m })

  const disguised = async (disguise) => (await runJob(app, ['node', '-e', `${disguise}; require('./main.cjs')`])).message
  const platform = (name) => `require('tramline/package.json'); Object.defineProperty(process, 'platform', { value: '${name}' })`
  assert.match(await disguised(`${platform('linux')}; process.report.getReport = () => ({ header: {} })`), /This system uses musl/)
  assert.match(await disguised(platform('freebsd')), /no prebuilt addon for freebsd/)
})

const RUNTIMES = { Bun: ['@oven/bun-linux-x64-baseline/bin/bun', 'run'], Deno: ['@deno/linux-x64-glibc/deno', 'run', '--allow-all'] }
for (const [name, [program, ...flags]] of Object.entries(RUNTIMES)) {
  test(`${name} runs the main job`, onLinuxX64, async () => {
    const env = { DENO_NO_UPDATE_CHECK: '1', DO_NOT_TRACK: '1' }
    assert.deepEqual((await runJob(APP, [join(HERE, 'node_modules', program), ...flags, 'main.mjs'], env)).object, ORDER)
  })
}
