// Gives ids to Standard Schemas, whose refinements and transforms are functions and cannot be serialized.

/** This many of the last registered schemas stay alive even if nothing else references them. */
const MAX_RETAINED_SCHEMAS = 256
/** Keeps the ids of another process or worker from matching ours. */
const ID_PREFIX = Math.random().toString(36).slice(2)

const idsBySchema = new WeakMap<object, string>()
const schemasById = new Map<string, WeakRef<object>>()
const retainedSchemas = new Set<object>()
let idCount = 0
let nextPruneSize = MAX_RETAINED_SCHEMAS

export function registerSchema(schema: object): string {
  retainedSchemas.delete(schema)
  retainedSchemas.add(schema)
  if (retainedSchemas.size > MAX_RETAINED_SCHEMAS) retainedSchemas.delete(retainedSchemas.values().next().value!)

  let id = idsBySchema.get(schema)
  if (id === undefined) {
    if (schemasById.size >= nextPruneSize) pruneCollectedSchemas()
    id = `${ID_PREFIX}-${idCount++}`
    idsBySchema.set(schema, id)
    schemasById.set(id, new WeakRef(schema))
  }
  return id
}

export const findSchema = (id: string): object | undefined => schemasById.get(id)?.deref()

function pruneCollectedSchemas(): void {
  for (const [id, reference] of schemasById) if (!reference.deref()) schemasById.delete(id)
  nextPruneSize = 2 * schemasById.size + MAX_RETAINED_SCHEMAS
}
