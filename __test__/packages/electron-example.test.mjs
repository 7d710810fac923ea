import assert from 'node:assert/strict'
import { execFileSync, fork, spawnSync } from 'node:child_process'
import { cpSync, readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { pathToFileURL } from 'node:url'
import { chromium } from 'playwright-core'
import { copyOfApp, HERE, MODEL } from './app.mjs'

const example = copyOfApp()
cpSync(join(HERE, '../../examples/electron'), example, { recursive: true, filter: (path) => !path.endsWith('node_modules') })

/** The example's page and model process, connected as its main process would connect them. */
async function openExample(t, model) {
  const browser = await chromium.launch({ executablePath: execFileSync('which', ['chromium'], { encoding: 'utf8' }).trim() })
  t.after(() => browser.close())
  const page = await browser.newPage({ viewport: { width: 940, height: 640 } })
  page.setDefaultTimeout(120_000)
  page.on('pageerror', assert.ifError)
  await page.goto(pathToFileURL(join(example, 'index.html')).href)

  await page.exposeFunction('toModel', (message) => child.send(message))
  await page.evaluate(() => {
    const { port1, port2 } = new MessageChannel()
    port1.onmessage = ({ data }) => window.toModel(data)
    window.toPage = (message) => port1.postMessage(message)
    window.postMessage('model-port', '*', [port2])
  })
  const child = fork(join(example, 'model.js'), { execArgv: ['--require', join(HERE, 'utility-process.cjs')], env: { ...process.env, MODEL: model }, serialization: 'advanced' })
  t.after(() => child.kill())
  child.on('message', (message) => page.evaluate((received) => window.toPage(received), message).catch(() => {}))
  return page
}

const waitForStatus = (page, text) => page.getByRole('status').filter({ hasText: text }).waitFor()

test('the form fills in as values arrive, shows their sources, and can be stopped', async (t) => {
  const page = await openExample(t, MODEL)
  await waitForStatus(page, 'Ready, on the CPU')
  await page.evaluate(() => {
    window.states = new Set()
    setInterval(() => window.states.add([...document.querySelectorAll('form input')].map(({ value }) => value).join()), 1)
  })
  await page.getByRole('button', { name: 'Fill in the form' }).click()
  await waitForStatus(page, 'Done')
  assert.equal(await page.getByLabel('Number').inputValue(), '58213')
  assert.ok((await page.evaluate(() => window.states.size)) > 5)
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT })
  assert.ok((await page.locator('mark').count()) > 3 && (await page.locator('input.doubtful').count()) > 0)
  await page.getByLabel('Number').focus()
  assert.deepEqual(await page.locator('mark').allTextContents(), ['58213'])

  await page.getByLabel('Paste an order').fill('Order 7 has many bolts. '.repeat(400))
  await page.getByRole('button', { name: 'Fill in the form' }).click()
  await page.getByRole('button', { name: 'Stop' }).click()
  await waitForStatus(page, 'Stopped')
  assert.equal(await page.getByLabel('Number').inputValue(), '')
})

async function dropFile(page, bytes) {
  await page.evaluate((values) => {
    const dataTransfer = new DataTransfer()
    dataTransfer.items.add(new File([Uint8Array.from(values)], 'order.png'))
    document.dispatchEvent(new DragEvent('drop', { dataTransfer, cancelable: true }))
  }, [...bytes])
}

test('a dropped image fills in the form, and a damaged one is reported', async (t) => {
  const page = await openExample(t, MODEL)
  await waitForStatus(page, 'Ready')
  const bytes = readFileSync(join(HERE, '../fixtures/order.png'))
  await dropFile(page, bytes.subarray(0, 200))
  await waitForStatus(page, 'is not a valid PNG')
  await dropFile(page, bytes)
  await waitForStatus(page, 'Done')
  assert.equal(await page.getByLabel('Number').inputValue(), '4127')
  assert.ok(await page.getByAltText('The dropped order').evaluate((image) => !image.hidden && image.naturalWidth > 0))
})

test('a model that does not load is reported on the page', async (t) => {
  const page = await openExample(t, 'missing.gguf')
  await waitForStatus(page, 'Failed')
  assert.match(await page.getByRole('status').textContent(), /missing\.gguf cannot be read/)
})

test("the processes' code type-checks against Electron's types", () => {
  symlinkSync(join(HERE, 'node_modules/electron'), join(example, 'node_modules/electron'))
  const flags = ['--noEmit', '--allowJs', '--checkJs', '--strict', '--skipLibCheck', '--module', 'node16', '--target', 'esnext', '--types', 'electron']
  const command = [join(HERE, '../../node_modules/typescript/bin/tsc'), ...flags, 'main.js', 'preload.js', 'model.js']
  const { status, stdout } = spawnSync(process.execPath, command, { cwd: example, encoding: 'utf8' })
  assert.equal(status, 0, stdout)
})
