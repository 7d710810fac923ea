type DeepReadonly<T> = T extends object ? { readonly [Key in keyof T]: DeepReadonly<T[Key]> } : T

/** The public form of a wire type, without the `Replaced` fields: Rust has a default for each, and changes no input. */
export type OptionsOf<Wire, Replaced extends keyof Wire = never> = {
  [Key in keyof Wire as Exclude<Key, Replaced>]?: DeepReadonly<NonNullable<Wire[Key]>>
}
