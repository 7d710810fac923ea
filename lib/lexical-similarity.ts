// The TF-IDF cosine similarity of texts, over character n-grams, which also match inflected words and unspaced scripts.

const NGRAM_LENGTH = 4

function collectNgrams(text: string): Set<string> {
  const ngrams = new Set<string>()
  for (const word of text.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? []) {
    const padded = ` ${word} `
    for (let start = 0; start < Math.max(1, padded.length - NGRAM_LENGTH + 1); start++) ngrams.add(padded.slice(start, start + NGRAM_LENGTH))
  }
  return ngrams
}

/** Returns a function that gives a text's similarity to each of `documents`, from 0 to 1. */
export function indexDocuments(documents: readonly string[]): (text: string) => number[] {
  const documentNgrams = documents.map(collectNgrams)
  const postings = new Map<string, number[]>()
  for (const [index, ngrams] of documentNgrams.entries()) {
    for (const ngram of ngrams) (postings.get(ngram) ?? postings.set(ngram, []).get(ngram)!).push(index)
  }
  const getSquaredWeight = (ngram: string) => Math.log((documents.length + 1) / (postings.get(ngram)?.length ?? 1)) ** 2
  const computeNorm = (ngrams: Set<string>) => Math.sqrt([...ngrams].reduce((sum, ngram) => sum + getSquaredWeight(ngram), 0)) || 1
  const norms = documentNgrams.map(computeNorm)

  return (text) => {
    const [ngrams, products] = [collectNgrams(text), documents.map(() => 0)]
    for (const ngram of ngrams) for (const index of postings.get(ngram) ?? []) products[index]! += getSquaredWeight(ngram)
    const norm = computeNorm(ngrams)
    return products.map((product, index) => product / norm / norms[index]!)
  }
}
