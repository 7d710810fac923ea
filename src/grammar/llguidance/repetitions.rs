//! Rewrites repetitions for which the lexer's states would grow with the pattern or the text.

use regex_syntax::hir::{Hir, HirKind, Repetition};

/// A rewrite copies a repetition's body, so the bound on its size prevents exponential growth under nesting.
const MAX_COPIED_NODES: usize = 64;

/// An equivalent expression without captures.
pub fn simplify_repetitions(hir: Hir) -> Hir {
    let simplify_all = |items: Vec<Hir>| items.into_iter().map(simplify_repetitions).collect();
    match hir.into_kind() {
        HirKind::Empty => Hir::empty(),
        HirKind::Literal(literal) => Hir::literal(literal.0),
        HirKind::Class(class) => Hir::class(class),
        HirKind::Look(look) => Hir::look(look),
        HirKind::Capture(capture) => simplify_repetitions(*capture.sub),
        HirKind::Alternation(branches) => Hir::alternation(simplify_all(branches)),
        HirKind::Concat(items) => Hir::concat(merge_adjacent_repetitions(simplify_all(items))),
        HirKind::Repetition(Repetition { min, max, sub, .. }) => {
            let body = simplify_repetitions(*sub);
            disambiguate_repetition(&body, min, max).unwrap_or_else(|| create_repetition(body, min, max))
        }
    }
}

pub fn create_repetition(body: Hir, min: u32, max: Option<u32>) -> Hir {
    Hir::repetition(Repetition { min, max, greedy: true, sub: Box::new(body) })
}

/// `x{a,b}x{c,d}` becomes `x{a+c,b+d}`.
fn merge_adjacent_repetitions(items: Vec<Hir>) -> Vec<Hir> {
    let merge_pair = |first: &Hir, second: &Hir| {
        let (HirKind::Repetition(first), HirKind::Repetition(second)) = (first.kind(), second.kind()) else {
            return None;
        };
        let min = first.min.checked_add(second.min).filter(|_| first.sub == second.sub)?;
        let max = match first.max.zip(second.max) {
            Some((first_max, second_max)) => Some(first_max.checked_add(second_max)?),
            None => None,
        };
        Some(create_repetition((*first.sub).clone(), min, max))
    };
    let mut merged: Vec<Hir> = Vec::with_capacity(items.len());
    for item in items {
        match merged.last_mut().and_then(|last| Some((merge_pair(last, &item)?, last))) {
            Some((both, last)) => *last = both,
            None => merged.push(item),
        }
    }
    merged
}

/// Rewrites a bound on a word count, such as `(\w+\s*){1,500}`. An iteration can end anywhere within a word, so the
/// lexer would track every possible count. Only the minimum matters, which is reached where no separator is empty:
/// with nullable `p` and `s`, `(p w+ s){1,n}` equals `p w+ (t w+){0,n-1} s`, where `t` is `s p` less the empty string.
fn disambiguate_repetition(body: &Hir, min: u32, max: Option<u32>) -> Option<Hir> {
    let extra_count = max?.checked_sub(min.max(1)).filter(|&count| count > 0)?;
    let items = match body.kind() {
        HirKind::Concat(items) => &items[..],
        _ => std::slice::from_ref(body),
    };
    let index = items.iter().position(|item| !is_nullable(item))?;
    let (prefix, word, suffix) = (&items[..index], &items[index], &items[index + 1..]);
    let is_word = matches!(word.kind(), HirKind::Repetition(Repetition { min: 1, max: None, .. }));
    if !is_word || !suffix.iter().all(is_nullable) || count_nodes(body) > MAX_COPIED_NODES {
        return None;
    }
    let separator = remove_empty_string(&Hir::concat([suffix, prefix].concat()))?;
    let next_words = create_repetition(Hir::concat(vec![separator, word.clone()]), 0, Some(extra_count));
    let rewritten = Hir::concat([prefix, &[word.clone(), next_words], suffix].concat());
    Some(match min {
        0 => create_repetition(rewritten, 0, Some(1)),
        _ => Hir::concat(vec![create_repetition(body.clone(), min - 1, Some(min - 1)), rewritten]),
    })
}

fn is_nullable(hir: &Hir) -> bool {
    hir.properties().minimum_len() == Some(0)
}

fn count_nodes(hir: &Hir) -> usize {
    1 + hir.kind().subs().iter().map(count_nodes).sum::<usize>()
}

/// Returns `None` for the forms that it does not support.
fn remove_empty_string(hir: &Hir) -> Option<Hir> {
    match hir.kind() {
        _ if !hir.properties().look_set().is_empty() => None,
        HirKind::Empty => Some(Hir::fail()),
        HirKind::Literal(_) | HirKind::Class(_) => Some(hir.clone()),
        _ if hir.properties().minimum_len()? > 0 => Some(hir.clone()),
        HirKind::Repetition(Repetition { max, sub, .. }) => Some(create_repetition(remove_empty_string(sub)?, 1, *max)),
        HirKind::Alternation(branches) => {
            branches.iter().map(remove_empty_string).collect::<Option<_>>().map(Hir::alternation)
        }
        HirKind::Concat(items) => {
            let start_at = |index: usize| {
                Some(Hir::concat([&[remove_empty_string(&items[index])?], &items[index + 1..]].concat()))
            };
            (0..items.len()).map(start_at).collect::<Option<_>>().map(Hir::alternation)
        }
        HirKind::Look(_) | HirKind::Capture(_) => None,
    }
}
