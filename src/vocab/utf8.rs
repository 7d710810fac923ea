/// The state of a UTF-8 decoder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Utf8State {
    Boundary,
    OneRemaining,
    TwoRemaining,
    ThreeRemaining,
    // These lead bytes restrict the second byte, to exclude overlong forms, surrogates and values above U+10FFFF.
    AfterE0,
    AfterEd,
    AfterF0,
    AfterF4,
}

use Utf8State::*;

impl Utf8State {
    /// In the order of their discriminants.
    pub const ALL: [Self; 8] =
        [Boundary, OneRemaining, TwoRemaining, ThreeRemaining, AfterE0, AfterEd, AfterF0, AfterF4];

    pub fn step(self, byte: u8) -> Option<Self> {
        Some(match (self, byte) {
            (Boundary, 0x00..=0x7F) | (OneRemaining, 0x80..=0xBF) => Boundary,
            (Boundary, 0xC2..=0xDF) | (TwoRemaining, 0x80..=0xBF) | (AfterE0, 0xA0..=0xBF) | (AfterEd, 0x80..=0x9F) => {
                OneRemaining
            }
            (Boundary, 0xE0) => AfterE0,
            (Boundary, 0xED) => AfterEd,
            (Boundary, 0xE1..=0xEF)
            | (ThreeRemaining, 0x80..=0xBF)
            | (AfterF0, 0x90..=0xBF)
            | (AfterF4, 0x80..=0x8F) => TwoRemaining,
            (Boundary, 0xF0) => AfterF0,
            (Boundary, 0xF1..=0xF3) => ThreeRemaining,
            (Boundary, 0xF4) => AfterF4,
            _ => return None,
        })
    }
}
