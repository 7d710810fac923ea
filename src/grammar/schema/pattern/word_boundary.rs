//! Reduces `\b` beside a word character to one lookaround. The general form has four, and costs the lexer far more.

use std::sync::LazyLock;

use fancy_regex::Expr;
use regex_syntax::hir::{Class, HirKind};

use super::dialect::{WORD, translate_pattern};

#[derive(Clone, Copy)]
enum Side {
    First,
    Last,
}

/// Returns `nodes[index]`, or an equivalent for it in this sequence.
pub fn simplify_word_boundary(nodes: &[Expr], index: usize) -> &Expr {
    static FORMS: LazyLock<[Expr; 3]> = LazyLock::new(|| {
        let sources = [translate_pattern(r"\b"), format!("(?<!{WORD})"), format!("(?!{WORD})")];
        sources.map(|source| Expr::parse_tree(&source).expect("the pattern is valid").expr)
    });
    let [boundary, word_start, word_end] = &*FORMS;
    match &nodes[index] {
        node if node != boundary => node,
        _ if nodes[..index].last().is_some_and(|previous| has_word_character(previous, Side::Last)) => word_end,
        _ if nodes.get(index + 1).is_some_and(|next| has_word_character(next, Side::First)) => word_start,
        node => node,
    }
}

/// Whether every match of `node` has a word character on that side.
fn has_word_character(node: &Expr, side: Side) -> bool {
    let is_word = |character: char| character.is_ascii_alphanumeric() || character == '_';
    match node {
        Expr::Literal { val, casei: false } => select_side(val.chars(), side).is_some_and(is_word),
        Expr::Delegate { inner, casei: false } => regex_syntax::parse(inner).is_ok_and(|hir| match hir.kind() {
            HirKind::Class(Class::Unicode(class)) => {
                class.iter().all(|range| (range.start()..=range.end()).all(is_word))
            }
            _ => false,
        }),
        Expr::Group(inner) => has_word_character(inner, side),
        Expr::Repeat { child, lo: 1.., .. } => has_word_character(child, side),
        Expr::Concat(nodes) => select_side(nodes.iter(), side).is_some_and(|node| has_word_character(node, side)),
        Expr::Alt(branches) => branches.iter().all(|branch| has_word_character(branch, side)),
        _ => false,
    }
}

fn select_side<T>(mut items: impl DoubleEndedIterator<Item = T>, side: Side) -> Option<T> {
    match side {
        Side::First => items.next(),
        Side::Last => items.next_back(),
    }
}
