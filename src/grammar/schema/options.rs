//! Options that select which of a schema's valid texts may be generated.

use serde::{Deserialize, Serialize};

/// Which keys of an object must keep their declared order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum KeyOrder {
    /// Required keys keep their declared order. An optional key may come anywhere.
    #[default]
    Required,
    /// All declared keys keep their order.
    Declared,
    /// Keys may come in any order.
    Any,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct SchemaOptions {
    /// Without it, an object that declares keys and does not constrain other keys is closed.
    pub extra_keys: bool,
    pub key_order: KeyOrder,
}
