// Just enough of the GGUF format to look into a file, to split one and to write a small one.
const SCALARS = { 2: ['UInt16', 2], 4: ['UInt32', 4], 5: ['Int32', 4], 6: ['Float', 4], 7: ['UInt', 1] }
const [UINT16, UINT32, INT32, FLOAT, BOOL, STRING, ARRAY] = [2, 4, 5, 6, 7, 8, 9]
const [F32, Q8_0] = [0, 8]
const HEADER_BYTES = 24

const padding = (length) => Buffer.alloc(-length & 31)
const times = (count, make) => Array.from({ length: count }, make)

export function readGguf(bytes) {
  let at = 8
  const take = (size) => bytes.subarray(at, (at += size))
  const count = () => Number(take(8).readBigUInt64LE())
  const word = () => take(4).readUInt32LE()
  function value(type) {
    if (type === STRING) return take(count()).toString()
    if (type !== ARRAY) return take(SCALARS[type][1])[`read${SCALARS[type][0]}LE`](0, 1)
    const itemType = word()
    return times(count(), () => value(itemType))
  }

  const [tensorCount, keyCount] = [count(), count()]
  const metadata = Object.fromEntries(times(keyCount, () => [value(STRING), value(word())]))
  const metadataEnd = at
  const infos = times(tensorCount, () => ({ name: value(STRING), shape: times(word(), count), type: word(), offset: count() }))
  const data = bytes.subarray(at + padding(at).length)
  const tensors = Object.fromEntries(infos.map((info) => [info.name, { ...info, data: data.subarray(info.offset) }]))
  return { metadata, tensors, parts: { metadata: bytes.subarray(HEADER_BYTES, metadataEnd), infos: bytes.subarray(metadataEnd, at), data } }
}

function littleEndian(size, number) {
  const bytes = Buffer.alloc(8)
  bytes.writeBigUInt64LE(BigInt(number))
  return bytes.subarray(0, size)
}

/** Two files as llama.cpp splits them: the metadata in the first, the tensors in the second. */
export function splitGguf(bytes) {
  const { metadata, tensors, parts } = readGguf(bytes)
  const [keyCount, tensorCount] = [metadata, tensors].map((object) => Object.keys(object).length)
  const entry = (key, type, number) => [littleEndian(8, key.length), Buffer.from(key), littleEndian(4, type), littleEndian(SCALARS[type][1], number)]
  function head(number, tensorsHere, keysHere, body) {
    const splitKeys = [entry('split.no', UINT16, number), entry('split.count', UINT16, 2), entry('split.tensors.count', INT32, tensorCount)]
    const start = Buffer.concat([bytes.subarray(0, 8), littleEndian(8, tensorsHere), littleEndian(8, keysHere + 3), ...splitKeys.flat(), body])
    return Buffer.concat([start, padding(start.length)])
  }
  return [head(0, 0, keyCount, parts.metadata), Buffer.concat([head(1, tensorCount, 0, parts.infos), parts.data])]
}

const text = (string) => [littleEndian(8, Buffer.byteLength(string)), Buffer.from(string)]

function typed(value) {
  if (typeof value === 'string') return [STRING, text(value)]
  if (typeof value === 'boolean') return [BOOL, [littleEndian(1, value)]]
  if (typeof value === 'number') return Number.isInteger(value) ? [UINT32, [littleEndian(4, value)]] : [FLOAT, [Buffer.from(Float32Array.of(value).buffer)]]
  const itemType = typeof value[0] === 'string' ? STRING : INT32
  return [ARRAY, [littleEndian(4, itemType), littleEndian(8, value.length), ...value.flatMap((item) => typed(item)[1])]]
}

/** Q8_0 blocks with a scale of 2^-8, so values must lie within ±0.49. */
function quantize(values) {
  const createBlock = (_, index) => [0x00, 0x1c, ...values.subarray(32 * index, 32 * (index + 1)).map((value) => Math.round(value * 256))]
  return Buffer.from(times(values.length / 32, createBlock).flat())
}

/**
 * `shapes` gives each tensor's columns and rows, and `weight` each value by the tensor's name.
 * Tensors are F32, except that `isQuantized` makes the matrices Q8_0.
 */
export function writeGguf(metadata, shapes, weight, isQuantized = false) {
  const entries = Object.entries(metadata).flatMap(([key, value]) => [...text(key), littleEndian(4, typed(value)[0]), ...typed(value)[1]])
  let offset = 0
  const tensors = Object.entries(shapes).map(([name, shape]) => {
    const values = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, () => weight(name))
    const [type, bytes] = isQuantized && shape.length > 1 && shape[0] % 32 === 0 ? [Q8_0, quantize(values)] : [F32, Buffer.from(values.buffer)]
    const info = [...text(name), littleEndian(4, shape.length), ...shape.map((size) => littleEndian(8, size)), littleEndian(4, type), littleEndian(8, offset)]
    offset += bytes.length + padding(bytes.length).length
    return { info, data: [bytes, padding(bytes.length)] }
  })
  const counts = [littleEndian(4, 3), littleEndian(8, tensors.length), littleEndian(8, Object.keys(metadata).length)]
  const head = Buffer.concat([Buffer.from('GGUF'), ...counts, ...entries, ...tensors.flatMap(({ info }) => info)])
  return Buffer.concat([head, padding(head.length), ...tensors.flatMap(({ data }) => data)])
}
