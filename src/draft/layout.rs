//! Layout features of the output: byte classes, quotes and indentation.

use std::cmp::Ordering;

/// The number of trailing bytes examined, so that a proposal's cost is independent of the output length.
const WINDOW_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ByteClass {
    Lower,
    Upper,
    Digit,
    Space,
    Newline,
    Quote,
    Comma,
    SentenceEnd,
    OpeningBracket,
    ClosingBracket,
    Other,
}

pub const BYTE_CLASS_COUNT: usize = ByteClass::Other as usize + 1;

impl ByteClass {
    pub fn from_byte(byte: u8) -> Self {
        match byte {
            b'a'..=b'z' | 0x80.. => Self::Lower,
            b'A'..=b'Z' => Self::Upper,
            b'0'..=b'9' => Self::Digit,
            b' ' | b'\t' => Self::Space,
            b'\n' | b'\r' | 0 => Self::Newline,
            b'"' | b'\'' => Self::Quote,
            b',' | b';' => Self::Comma,
            b'.' | b'!' | b'?' => Self::SentenceEnd,
            b'{' | b'[' | b'(' => Self::OpeningBracket,
            b'}' | b']' | b')' => Self::ClosingBracket,
            _ => Self::Other,
        }
    }

    pub fn is_whitespace(self) -> bool {
        matches!(self, Self::Space | Self::Newline)
    }

    pub fn is_word(self) -> bool {
        matches!(self, Self::Lower | Self::Upper | Self::Digit)
    }

    /// The index of an ordered pair of classes.
    pub fn get_pair_index(self, next: Self) -> usize {
        self as usize * BYTE_CLASS_COUNT + next as usize
    }
}

fn get_window(text: &[u8]) -> &[u8] {
    &text[text.len().saturating_sub(WINDOW_BYTES)..]
}

/// The last quote mark, and how many bytes follow it. An apostrophe within or after a word is not one.
pub fn find_last_quote(text: &[u8]) -> Option<(u8, usize)> {
    let is_quote = |pair: &[u8]| pair[1] == b'"' || (pair[1] == b'\'' && !ByteClass::from_byte(pair[0]).is_word());
    get_window(text)
        .windows(2)
        .rev()
        .enumerate()
        .find(|(_, pair)| is_quote(pair))
        .map(|(following_count, pair)| (pair[1], following_count))
}

pub fn is_multiline(text: &[u8]) -> bool {
    get_window(text).contains(&b'\n')
}

/// Within a line's leading spaces, compares their number with what a formatter would write after the line before.
pub fn compare_indentation(text: &[u8]) -> Option<Ordering> {
    let count_indentation =
        |line: &[u8]| line.iter().take_while(|&&byte| ByteClass::from_byte(byte) == ByteClass::Space).count();
    let mut lines = get_window(text).rsplit(|&byte| byte == b'\n');
    let (current_line, previous_line) = (lines.next()?, lines.next()?);
    if count_indentation(current_line) < current_line.len() {
        return None;
    }
    let indent_width = text[..text.len().min(WINDOW_BYTES)]
        .split(|&byte| byte == b'\n')
        .rev()
        .skip(1)
        .map(count_indentation)
        .filter(|&width| width > 0)
        .last();
    let expected = match previous_line.last().map(|&byte| ByteClass::from_byte(byte)) {
        Some(ByteClass::OpeningBracket) => count_indentation(previous_line) + indent_width.unwrap_or(2),
        Some(ByteClass::Comma) => count_indentation(previous_line),
        _ => count_indentation(previous_line).saturating_sub(indent_width.unwrap_or(2)),
    };
    Some(current_line.len().cmp(&expected))
}
