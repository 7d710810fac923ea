/** A seeded pseudorandom number generator. */
export function createRandom(seed) {
  let state = seed
  const nextFloat = () => (state = (Math.imul(state, 1_664_525) + 1_013_904_223) >>> 0) / 2 ** 32
  const nextInt = (bound) => Math.floor(nextFloat() * bound)
  return { nextInt, nextSigned: () => 2 * nextFloat() - 1, choose: (items) => items[nextInt(items.length)] }
}
