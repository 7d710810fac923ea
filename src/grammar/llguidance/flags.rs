//! Rules that carry a set of flags from parent to child, as the parameter of llguidance's parametric grammars.

use llguidance::earley::{ParamCond, ParamExpr, ParamRef, ParamValue};

pub const MAX_FLAG_COUNT: usize = ParamValue::NUM_BITS;

/// The condition of a rule, and the flags that it passes to its parametric symbols.
#[derive(Clone, Copy)]
pub enum FlagAction {
    /// Always applies, and passes the flags unchanged.
    Keep,
    /// Applies if the flag with this index is clear, and sets it.
    TestAndSet(u8),
    /// Applies if this many flags, from index 0, are all set.
    RequireFirst(u8),
}

impl FlagAction {
    pub(super) fn to_condition(self) -> ParamCond {
        match self {
            // Not `True`: llguidance inlines a symbol whose only rule has it, and then panics on a parameter update.
            Self::Keep | Self::RequireFirst(0) => ParamCond::GE(ParamRef::full(), ParamValue(0)),
            Self::TestAndSet(index) => ParamCond::EQ(ParamRef::single_bit(index), ParamValue(0)),
            Self::RequireFirst(count) => {
                let bits = ParamRef::new(0, count);
                ParamCond::EQ(bits, ParamValue(bits.mask()))
            }
        }
    }

    pub(super) fn to_argument(self) -> ParamExpr {
        match self {
            Self::TestAndSet(index) => ParamExpr::BitOr(ParamValue(1 << index)),
            Self::Keep | Self::RequireFirst(_) => ParamExpr::SelfRef,
        }
    }
}
