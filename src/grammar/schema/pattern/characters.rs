//! The encoding of characters in a JSON string. Each has only the encoding of `JSON.stringify`, so that no escape
//! bypasses a rule.

use llguidance::derivre::RegexAst;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir};

use crate::grammar::schema::quote::quote;

pub fn build_closing_quote() -> RegexAst {
    RegexAst::Byte(b'"')
}

pub fn build_any_character() -> RegexAst {
    encode_class(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]))
}

pub fn build_byte_set(bytes: impl IntoIterator<Item = u8>) -> RegexAst {
    let mut words = vec![0u32; 8];
    bytes.into_iter().for_each(|byte| words[usize::from(byte / 32)] |= 1 << (byte % 32));
    if words.iter().all(|&word| word == 0) { RegexAst::NoMatch } else { RegexAst::ByteSet(words) }
}

pub fn encode_literal(text: &str) -> RegexAst {
    let quoted = quote(text);
    RegexAst::Literal(quoted[1..quoted.len() - 1].into())
}

pub fn encode_class(mut class: ClassUnicode) -> RegexAst {
    let range = |(low, high)| ClassUnicodeRange::new(low, high);
    let mut escaped = ClassUnicode::new([('\0', '\x1F'), ('"', '"'), ('\\', '\\')].map(range));
    escaped.intersect(&class);
    class.difference(&escaped);
    let unescaped = if class.is_ascii() {
        build_byte_set(iter_ascii_bytes(&class))
    } else {
        RegexAst::Regex(Hir::class(Class::Unicode(class)).to_string())
    };
    if escaped.ranges().is_empty() {
        return unescaped;
    }
    let get_escape_letter =
        |byte| b"\"\\\x08\x0C\n\r\t".iter().position(|&short| short == byte).map(|index| b"\"\\bfnrt"[index]);
    let encode_unicode_escapes = |high_nibble: u8| {
        let bytes =
            iter_ascii_bytes(&escaped).filter(|&byte| byte / 16 == high_nibble && get_escape_letter(byte).is_none());
        let last_digits = build_byte_set(bytes.map(|byte| b"0123456789abcdef"[usize::from(byte % 16)]));
        RegexAst::Concat(vec![RegexAst::Literal(format!("u00{high_nibble}")), last_digits])
    };
    let escapes = RegexAst::Or(vec![
        build_byte_set(iter_ascii_bytes(&escaped).filter_map(get_escape_letter)),
        encode_unicode_escapes(0),
        encode_unicode_escapes(1),
    ]);
    RegexAst::Or(vec![unescaped, RegexAst::Concat(vec![RegexAst::Byte(b'\\'), escapes])])
}

fn iter_ascii_bytes(class: &ClassUnicode) -> impl Iterator<Item = u8> {
    class.iter().flat_map(|range| range.start() as u8..=range.end() as u8)
}
