// Finds the dates, web addresses and numbers with commas in a text, since a small model cannot convert them to their standard forms.

const MONTHS = ['jan', 'feb', 'mar', 'apr', 'may', 'jun', 'jul', 'aug', 'sep', 'oct', 'nov', 'dec']
const MONTH = `((?:${MONTHS.join('|')})[a-z]*)\\.?`
const DAY = String.raw`(\d{1,2})(?:st|nd|rd|th|\.)?`
/** Each alternative has three groups. */
const DATE = new RegExp(
  String.raw`\b(?:(\d{4})[-/.年](\d{1,2})[-/.月](\d{1,2})日?|(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d\d)` +
    String.raw`|${DAY}(?: of)?[\s-]${MONTH},?[\s-](\d{4})|${MONTH}\s${DAY},?\s(\d{4}))(?!\d|[-/.]\d)`,
  'gi',
)
/** The groups are what precedes it, and the number with a decimal comma or with commas between thousands. */
const NUMBER_WITH_COMMA = /(^|[^\w.,])(?:((?:\d{1,3}(?:\.\d{3})+|\d+),\d\d?)|(\d{1,3}(?:,\d{3})+(?:\.\d+)?))(?![.,]?\d)/g
const ADDRESS_WITHOUT_SCHEME = /(?:^|[\s(<"'])(www\.[^\s<>"]*[\w/])/gi
/** A two-digit year from here on is in the 20th century, as in POSIX. */
const CENTURY_PIVOT = 69

export interface Mention {
  start: number
  end: number
  /** The standard forms. A date has two if nothing in the text says whether the day or the month comes first. */
  readings: string[]
}

/** An empty list for a day that does not exist. */
function formatDate(year: string, month: string, day: string): string[] {
  const fullYear = Number(year) + (year.length > 2 ? 0 : Number(year) < CENTURY_PIVOT ? 2000 : 1900)
  const monthIndex = /\d/.test(month) ? Number(month) - 1 : MONTHS.indexOf(month.slice(0, 3).toLowerCase())
  const date = new Date(Date.UTC(fullYear, monthIndex, Number(day)))
  return date.getUTCMonth() === monthIndex && date.getUTCFullYear() === fullYear ? [date.toISOString().slice(0, 10)] : []
}

/** The dates that a match means if the day comes first, and if the month does. */
function readMatch(match: RegExpMatchArray): [dayFirst: string[], monthFirst: string[]] {
  const [first, second, third] = match.slice(1).filter(Boolean) as [string, string, string]
  const [dayFirst, monthFirst] = [formatDate(third, second, first), formatDate(third, first, second)]
  const date = match[1] ? formatDate(first, second, third) : match[7] ? dayFirst : match[10] ? monthFirst : undefined
  return date ? [date, date] : [dayFirst, monthFirst]
}

function findDates(text: string): Mention[] {
  const mentions = Array.from(text.matchAll(DATE), (match) => ({ start: match.index, end: match.index + match[0].length, byOrder: readMatch(match) }))
    .filter(({ byOrder }) => byOrder.flat().length > 0)
  const consistentOrders = [0, 1].filter((order) => mentions.every(({ byOrder }) => byOrder[order]!.length > 0))
  const orders = consistentOrders.length > 0 ? consistentOrders : [0, 1]
  return mentions.map(({ start, end, byOrder }) => ({ start, end, readings: [...new Set(orders.flatMap((order) => byOrder[order]!))] }))
}

function findAddresses(text: string): Mention[] {
  return Array.from(text.matchAll(ADDRESS_WITHOUT_SCHEME), ({ 0: match, 1: address, index }) =>
    ({ start: index + match.length - address!.length, end: index + match.length, readings: [`https://${address}`] }))
}

function findNumbers(text: string): Mention[] {
  return Array.from(text.matchAll(NUMBER_WITH_COMMA), ({ 0: match, 1: before, 2: withDecimalComma, 3: withThousands, index }) => {
    const reading = withDecimalComma?.replaceAll('.', '').replace(',', '.') ?? withThousands!.replaceAll(',', '')
    return { start: index + before!.length, end: index + match.length, readings: [reading] }
  })
}

/** Each with what a schema's JSON contains if it has such a value. */
const FINDERS = [[/"format":"date/, findDates], [/"format":"ur[il]"/, findAddresses], [/"(number|integer)"[,\]}]/, findNumbers]] as const

/** Those that the schema calls for, in the order of the text. They do not overlap. */
export function findMentions(text: string, schemaJson: string): Mention[] {
  const mentions = FINDERS.flatMap(([pattern, find]) => (pattern.test(schemaJson) ? find(text) : [])).sort((left, right) => left.start - right.start)
  let previousEnd = 0
  return mentions.filter(({ start, end }) => start >= previousEnd && (previousEnd = end))
}
