#!/usr/bin/env node
// Draws the ratios of compare.mjs runs as an SVG bar chart.
//
//   node bench/chart.mjs 'A model=a.json' 'Another=b.json=ours-avx2' > docs/speed.svg
//
// An argument is a label, a run and optionally an engine, which defaults to `ours`.
import { readFileSync } from 'node:fs'

const COLORS = ['#1f6fb2', '#e08a1e', '#3a9a5b', '#8a5fb0', '#b8483e']
const [WIDTH, LEFT, TOP, BAR_HEIGHT, ROW_GAP] = [760, 90, 56, 11, 9]
const LEGEND_SPACING = 130

const series = process.argv.slice(2).map((argument) => {
  const [name, path, engine = 'ours'] = argument.split('=')
  const { headline, ratios } = JSON.parse(readFileSync(path, 'utf8'))[engine]
  return { name, ratios: { headline, ...ratios } }
})
const kinds = Object.keys(series[0].ratios)
const maxRatio = Math.ceil(Math.max(...series.flatMap(({ ratios }) => Object.values(ratios))))
const getX = (ratio) => (LEFT + ((WIDTH - LEFT - 40) * ratio) / maxRatio).toFixed(1)
const getY = (row) => TOP + row * (series.length * BAR_HEIGHT + ROW_GAP)
const bottom = getY(kinds.length)
const createLabel = (left, top, text, attributes = '') => `<text x="${left}" y="${top}" ${attributes}>${text}</text>`

const grid = Array.from({ length: maxRatio }, (_, index) => index + 1).flatMap((ratio) => [
  `<path d="M${getX(ratio)} ${TOP - 4}V${bottom}" stroke="${ratio === 1 ? '#333' : '#ddd'}"/>`,
  createLabel(getX(ratio), bottom + 14, `${ratio}x`, 'text-anchor="middle"'),
])
const bars = series.flatMap(({ name, ratios }, index) => [
  `<rect x="${LEFT + LEGEND_SPACING * index}" y="30" width="11" height="11" fill="${COLORS[index]}"/>`,
  createLabel(LEFT + LEGEND_SPACING * index + 16, 40, name),
  ...kinds.flatMap((kind, row) => [
    `<path d="M${LEFT} ${getY(row) + (index + 0.5) * BAR_HEIGHT}H${getX(ratios[kind])}" stroke="${COLORS[index]}" stroke-width="${BAR_HEIGHT - 1}"/>`,
    createLabel(Number(getX(ratios[kind])) + 4, getY(row) + (index + 1) * BAR_HEIGHT - 3, ratios[kind].toFixed(1), 'font-size="10"'),
  ]),
])
const kindLabels = kinds.map((kind, row) => createLabel(LEFT - 8, getY(row) + BAR_HEIGHT + 4, kind, `text-anchor="end"${row ? '' : ' font-weight="bold"'}`))

console.log([
  `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${bottom + 24}" font-family="sans-serif" font-size="12" fill="#222">`,
  '<rect width="100%" height="100%" fill="#fff"/>',
  createLabel(LEFT, 18, 'Times as fast as the fastest peer, by kind of request', 'font-weight="bold" font-size="14"'),
  ...grid, ...bars, ...kindLabels, '</svg>',
].join('\n'))
