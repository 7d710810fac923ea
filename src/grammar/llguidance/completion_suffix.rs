//! A greedy search for a short suffix that completes the text: the cheapest lexeme first, each by its shortest match.

use std::collections::VecDeque;

use llguidance::derivre::StateID;
use llguidance::earley::lexerspec::LexemeIdx;
use llguidance::earley::{Parser, ParserRecognizer};
use rustc_hash::{FxHashMap, FxHashSet};
use toktrie::Recognizer;
use xxhash_rust::xxh3::xxh3_64;

use super::cursor::{ParserCursor, run_speculatively};
use super::mask_cache::{self, ScanEvent};
use crate::cancellation::is_cancelled;
use crate::grammar::ByteCursor;

/// Lexeme costs lead the search out of loops. A grammar without them gets fewer steps, since it may never finish.
const MAX_STEPS: usize = 1 << 16;
const MAX_STEPS_WITHOUT_COSTS: usize = 1 << 12;
/// The lexer states that the search for one lexeme's match may expand.
const MAX_LEXER_STATES: usize = 100_000;
/// The states to expand before assuming a long minimum length, under which each level may have many states.
const MAX_INITIAL_STATES: usize = 128;
/// A match of at least this length is reused wherever the search reaches it.
const MIN_LONG_MATCH_LENGTH: usize = 64;
/// The states to expand for a lexeme that already has a long match in this step, in search of a short one.
const MAX_ALTERNATIVE_STATES: usize = 32;
/// The candidates that the validator may reject before one lexeme is completed.
const MAX_REJECTIONS_PER_LEXEME: usize = 1024;
/// How often the validator may reject a lexeme of cost zero, such as a closing bracket.
const MAX_CLOSING_REJECTIONS: usize = 256;
/// The complete lexemes to try in a lexer state where the validator has rejected all of them before.
const MAX_RETRIED_CANDIDATES: usize = 4;

const FIRST_UNPRINTABLE_BYTE: u8 = 0x7F;

/// The cost of extending a lexeme that already matches.
const REDUNDANT_COST: usize = usize::MAX;

/// Checks beyond the grammar, which a suffix must also pass.
pub trait SuffixValidator {
    /// Appends `bytes` to the text if they pass.
    fn try_append(&mut self, bytes: &[u8], parser: &mut dyn ByteCursor) -> bool;

    fn may_end(&mut self) -> bool;
}

impl SuffixValidator for () {
    fn try_append(&mut self, _: &[u8], _: &mut dyn ByteCursor) -> bool {
        true
    }

    fn may_end(&mut self) -> bool {
        true
    }
}

/// One byte, and the shortest continuation that completes a lexeme after it.
struct Candidate {
    cost: usize,
    length: usize,
    first_byte: u8,
    /// `None` if `first_byte` is a lexeme by itself.
    continuation: Option<(LexemeIdx, StateID)>,
}

/// The shortest known path from a lexer state to an accepting one.
#[derive(Clone, Copy)]
struct ShortestMatch {
    length: usize,
    first_transition: Option<(u8, StateID)>,
}

/// For each visited state, the byte and the state before it.
type Predecessors = FxHashMap<StateID, Option<(u8, StateID)>>;

/// `costs` is indexed by lexeme, or empty.
pub fn find_suffix(parser: &mut Parser, costs: &[u8], validator: &mut dyn SuffixValidator) -> Option<Vec<u8>> {
    let mut search = Search { costs, ..Search::default() };
    let start = parser.get_bytes().len();
    let mut is_complete = false;
    for _ in 0..if costs.is_empty() { MAX_STEPS_WITHOUT_COSTS } else { MAX_STEPS } {
        is_complete = parser.is_accepting() && validator.may_end();
        if is_complete || is_cancelled() {
            break;
        }
        let Some(bytes) = search.choose_next_bytes(parser, validator) else { break };
        if parser.apply_token(&bytes, toktrie::INVALID_TOKEN).is_err() {
            break;
        }
    }
    let suffix = parser.get_bytes()[start..].to_vec();
    parser.rollback(suffix.len()).ok()?;
    is_complete.then_some(suffix)
}

#[derive(Default)]
struct Search<'a> {
    costs: &'a [u8],
    /// A lexeme's cost rises with each use, which leads out of loops.
    use_counts: FxHashMap<LexemeIdx, usize>,
    shortest_matches: FxHashMap<StateID, ShortestMatch>,
    /// The states from which this step has searched for a match.
    searched_states: FxHashSet<StateID>,
    /// The lexemes for which this step has a long match, or has found none.
    costly_lexemes: FxHashSet<LexemeIdx>,
    /// The lexer states in which the validator has rejected every complete lexeme.
    exhausted_states: FxHashSet<StateID>,
    /// Since the last complete lexeme.
    rejection_count: usize,
    closing_rejection_count: usize,
}

impl Search<'_> {
    fn choose_next_bytes(&mut self, parser: &mut Parser, validator: &mut dyn SuffixValidator) -> Option<Vec<u8>> {
        self.searched_states.clear();
        self.costly_lexemes.clear();
        let mut candidates: Vec<_> = run_speculatively(parser, |recognizer| {
            iter_bytes_by_preference().filter_map(|byte| self.create_candidate(recognizer, byte)).collect()
        });
        candidates.sort_by_key(|candidate| (candidate.cost, candidate.length));
        if self.costs.is_empty() {
            let mut item_counts = FxHashMap::default();
            candidates.sort_by_cached_key(|candidate| {
                let entry = item_counts.entry(candidate.continuation.map(|(lexeme, _)| lexeme));
                (candidate.cost, *entry.or_insert_with(|| count_items_after(parser, &self.get_bytes(candidate))))
            });
        }
        let seed = xxh3_64(&parser.get_bytes().len().to_le_bytes()) as usize;
        run_speculatively(parser, |recognizer| {
            let state = recognizer.lexer_state();
            let mut cursor = ParserCursor { recognizer, is_after_eos: false };
            self.select_candidate(&mut candidates, state, seed, |bytes| validator.try_append(bytes, &mut cursor))
        })
    }

    /// Where no complete lexeme is valid, a single byte may lead to another match.
    fn select_candidate(
        &mut self,
        candidates: &mut [Candidate],
        state: StateID,
        seed: usize,
        mut try_append: impl FnMut(&[u8]) -> bool,
    ) -> Option<Vec<u8>> {
        let mut complete_count = candidates.partition_point(|candidate| candidate.cost != REDUNDANT_COST);
        let shuffle_ties = |candidates: &mut [Candidate]| {
            let get_rank = |it: &Candidate| (it.cost, it.length, it.first_byte >= FIRST_UNPRINTABLE_BYTE);
            for ties in candidates.chunk_by_mut(|left, right| get_rank(left) == get_rank(right)) {
                ties.rotate_left(seed % ties.len());
            }
        };
        // In a fixed order, each of `n` unique items would first try all the earlier ones.
        if self.exhausted_states.contains(&state) {
            shuffle_ties(candidates);
            complete_count = complete_count.min(MAX_RETRIED_CANDIDATES);
        }
        for (index, candidate) in candidates[..complete_count].iter().enumerate() {
            // A longer ASCII match takes fewer tokens, and every vocabulary has them.
            if index > 0 && candidate.first_byte >= FIRST_UNPRINTABLE_BYTE {
                continue;
            }
            let bytes = self.get_bytes(candidate);
            if try_append(&bytes) {
                candidate.continuation.inspect(|&(lexeme, _)| *self.use_counts.entry(lexeme).or_default() += 1);
                self.rejection_count = 0;
                return Some(bytes);
            }
            self.record_rejection(candidate.cost == 0)?;
        }
        if self.exhausted_states.insert(state) {
            shuffle_ties(candidates);
        }
        for candidate in candidates {
            if try_append(&[candidate.first_byte]) {
                return Some(vec![candidate.first_byte]);
            }
            self.record_rejection(false)?;
        }
        None
    }

    /// Returns `None` if the search should stop.
    fn record_rejection(&mut self, is_closing: bool) -> Option<()> {
        self.rejection_count += 1;
        self.closing_rejection_count += usize::from(is_closing);
        let is_within_limits =
            self.rejection_count <= MAX_REJECTIONS_PER_LEXEME && self.closing_rejection_count <= MAX_CLOSING_REJECTIONS;
        (is_within_limits && !is_cancelled()).then_some(())
    }

    fn get_cost(&self, lexeme: LexemeIdx) -> usize {
        let base_cost = self.costs.get(lexeme.as_usize()).map_or(0, |&cost| usize::from(cost));
        base_cost * (8 + self.use_counts.get(&lexeme).unwrap_or(&0))
    }

    fn get_bytes(&self, candidate: &Candidate) -> Vec<u8> {
        let get_transition = |state: StateID| self.shortest_matches[&state].first_transition;
        let first_transition = candidate.continuation.and_then(|(_, state)| get_transition(state));
        let transitions = std::iter::successors(first_transition, |&(_, state)| get_transition(state));
        [candidate.first_byte].into_iter().chain(transitions.map(|(byte, _)| byte)).collect()
    }

    fn create_candidate(&mut self, recognizer: &mut ParserRecognizer, first_byte: u8) -> Option<Candidate> {
        let previous_state = recognizer.lexer_state();
        let mut is_whole_lexeme = false;
        if !mask_cache::push_byte(recognizer, first_byte, |event| is_whole_lexeme = matches!(event, ScanEvent::Byte(_)))
        {
            return None;
        }
        let next_state = recognizer.lexer_state();
        recognizer.pop_bytes(1);
        if is_whole_lexeme {
            return Some(Candidate { cost: 0, length: 1, first_byte, continuation: None });
        }
        let extended_state = get_next_state(recognizer, previous_state, first_byte);
        let state = if extended_state.is_dead() { next_state } else { extended_state };
        let lexeme = recognizer.lexer().possible_lexemes(state).iter().min_by_key(|&lexeme| self.get_cost(lexeme))?;
        let mut lexemes = recognizer.lexer().lexer_spec().alloc_lexeme_set();
        lexemes.add(lexeme);
        let state = recognizer.lexer_mut().limit_state_to(state, &lexemes);
        if !self.shortest_matches.contains_key(&state) && self.searched_states.insert(state) {
            if self.costly_lexemes.contains(&lexeme) {
                self.find_shortest_match(recognizer, state, MAX_ALTERNATIVE_STATES);
            } else if self.find_shortest_match(recognizer, state, MAX_INITIAL_STATES).is_none() {
                self.find_long_match(recognizer, state);
            }
        }
        let length = self.shortest_matches.get(&state).map(|shortest| 1 + shortest.length);
        if length.is_none_or(|length| length > MIN_LONG_MATCH_LENGTH) {
            self.costly_lexemes.insert(lexeme);
        }
        let length = length?;
        let is_redundant = !extended_state.is_dead() && is_accepting(recognizer, previous_state);
        let cost = if is_redundant { REDUNDANT_COST } else { self.get_cost(lexeme) };
        Some(Candidate { cost, length, first_byte, continuation: Some((lexeme, state)) })
    }

    /// A breadth-first search, which records the match that it finds.
    fn find_shortest_match(
        &mut self,
        recognizer: &mut ParserRecognizer,
        start: StateID,
        max_state_count: usize,
    ) -> Option<ShortestMatch> {
        let mut predecessors = Predecessors::from_iter([(start, None)]);
        if let Some(known) = self.get_known_match(recognizer, start) {
            return Some(self.record_path(&predecessors, start, known));
        }
        let mut queue = VecDeque::from([start]);
        for _ in 0..max_state_count {
            let state = queue.pop_front().filter(|_| !is_cancelled())?;
            let (queue_length, mut last_state) = (queue.len(), state);
            for byte in iter_bytes_by_preference() {
                // Escapes and non-ASCII characters multiply the states, so they are only a fallback.
                if byte == b'\\' && queue.len() > queue_length {
                    break;
                }
                let next = get_next_state(recognizer, state, byte);
                if !next.is_dead() && next != last_state && !predecessors.contains_key(&next) {
                    predecessors.insert(next, Some((byte, state)));
                    if let Some(known) = self.get_known_match(recognizer, next) {
                        return Some(self.record_path(&predecessors, next, known));
                    }
                    queue.push_back(next);
                }
                last_state = next;
            }
        }
        None
    }

    /// Follows the preferred byte until the lexeme can end or a state repeats, and searches breadth-first from there.
    fn find_long_match(&mut self, recognizer: &mut ParserRecognizer, mut state: StateID) -> Option<ShortestMatch> {
        let mut predecessors = Predecessors::from_iter([(state, None)]);
        while predecessors.len() < MAX_LEXER_STATES && self.get_known_match(recognizer, state).is_none() {
            let after_quote = get_next_state(recognizer, state, b'"');
            let mut transitions =
                iter_bytes_by_preference().map(|byte| (byte, get_next_state(recognizer, state, byte)));
            let (byte, next) = transitions.find(|(_, next)| !next.is_dead()).filter(|_| !is_cancelled())?;
            if is_accepting(recognizer, after_quote) || predecessors.contains_key(&next) {
                break;
            }
            predecessors.insert(next, Some((byte, state)));
            state = next;
        }
        let rest = self.find_shortest_match(recognizer, state, MAX_LEXER_STATES)?;
        Some(self.record_path(&predecessors, state, rest))
    }

    /// Records the matches from `state` back to the start of its path, and returns the one for the start.
    fn record_path(&mut self, predecessors: &Predecessors, mut state: StateID, rest: ShortestMatch) -> ShortestMatch {
        // Earlier paths may lead through these states, so a recorded transition must not change.
        let mut shortest = *self.shortest_matches.entry(state).or_insert(rest);
        while let Some((byte, previous)) = predecessors[&state] {
            let extended = ShortestMatch { length: shortest.length + 1, first_transition: Some((byte, state)) };
            (shortest, state) = (*self.shortest_matches.entry(previous).or_insert(extended), previous);
        }
        shortest
    }

    fn get_known_match(&self, recognizer: &mut ParserRecognizer, state: StateID) -> Option<ShortestMatch> {
        if is_accepting(recognizer, state) {
            return Some(ShortestMatch { length: 0, first_transition: None });
        }
        self.shortest_matches.get(&state).copied().filter(|known| known.length >= MIN_LONG_MATCH_LENGTH)
    }
}

/// Replaces costs in a grammar that has none: a lexeme that closes a construct leaves fewer Earley items.
fn count_items_after(parser: &mut Parser, bytes: &[u8]) -> usize {
    let (length, previous_count) = (parser.get_bytes().len(), parser.stats().all_items);
    let is_complete = parser.apply_token(bytes, toktrie::INVALID_TOKEN).is_ok() && parser.is_accepting();
    let item_count = if is_complete { 0 } else { parser.stats().all_items - previous_count };
    parser.rollback(parser.get_bytes().len() - length).map_or(usize::MAX, |()| item_count)
}

fn get_next_state(recognizer: &mut ParserRecognizer, state: StateID, byte: u8) -> StateID {
    recognizer.lexer_mut().transition_start_state(state, Some(byte), &None)
}

fn is_accepting(recognizer: &mut ParserRecognizer, state: StateID) -> bool {
    !recognizer.lexer_mut().try_lexeme_end(state).is_error()
}

fn iter_bytes_by_preference() -> impl Iterator<Item = u8> {
    let punctuation = (b' '..=b'~').filter(|&byte| !byte.is_ascii_alphanumeric() && byte != b'\\');
    let alphanumeric = (b'0'..=b'9').chain(b'a'..=b'z').chain(b'A'..=b'Z');
    alphanumeric.chain(punctuation).chain([b'\\']).chain(0..b' ').chain(FIRST_UNPRINTABLE_BYTE..0xFF)
}
