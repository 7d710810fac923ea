//! The tokens that the threads of a VM allow, including those that span two parts of the reply.

use std::sync::Arc;

use toktrie::{TokTrie, TrieNode};

use super::mask_cache::StateMasks;
use super::nfa::{GrammarNode, Node, ReplyNfa, Symbol};
use super::pike_vm::{GrammarPosition, PikeVm, Thread};
use super::transcoding_matcher::visit_subtree;
use super::value_matcher::ValueMatcher;
use crate::grammar::GrammarError;
use crate::vocab::{Token, TokenSet};

impl PikeVm {
    pub fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        let nfa = self.nfa.clone();
        let (in_values, others): (Vec<Thread>, Vec<Thread>) =
            self.get_frame().threads.iter().partition(|thread| thread.position.is_some());
        let may_end = self.allows_end();
        let state_masks = self.get_state_masks(&nfa, others, may_end)?;
        let (mut mask, mut exit_tokens) = (state_masks.allowed.clone(), Vec::new());
        for thread in in_values {
            let (Node::Grammar(grammar), Some(position)) = (&nfa.nodes[thread.node], thread.position) else { continue };
            let mask = Arc::make_mut(&mut mask);
            self.add_value_tokens(&nfa, grammar, position, mask, &mut exit_tokens)?;
            mask.sub(&state_masks.banned);
            nfa.vocabulary.get_eos_tokens().iter().for_each(|&eos| mask.set(eos as usize, may_end));
        }
        let frame_count = self.get_frame_count();
        for token in exit_tokens {
            if !mask.is_allowed(token) && self.push_token(token)? {
                Arc::make_mut(&mut mask).allow_token(token);
                self.truncate_frames(frame_count);
            }
        }
        Ok(mask)
    }

    /// Adds the tokens within the value to `mask`, and the tokens that may end it and continue to `exit_tokens`.
    fn add_value_tokens(
        &mut self,
        nfa: &ReplyNfa,
        grammar: &GrammarNode,
        position: GrammarPosition,
        mask: &mut TokenSet,
        exit_tokens: &mut Vec<Token>,
    ) -> Result<(), GrammarError> {
        let (vocabulary, follow_bytes) = (&nfa.vocabulary, nfa.get_first_bytes(grammar.next));
        match self.get_matcher(position)? {
            ValueMatcher::Direct { matcher, .. } => {
                let allowed = matcher.compute_mask()?;
                mask.or(&allowed);
                if !follow_bytes.is_empty() && grammar.grammar.is_json() {
                    let starts_in_value = |token: &&Token| {
                        let first = vocabulary.trie().token_id_at_bytes(&vocabulary.get_text(**token)[..1]);
                        first.is_some_and(|first| allowed.is_allowed(first))
                    };
                    let candidates = nfa.mask_cache.get_exit_tokens(vocabulary, position.nesting, follow_bytes);
                    exit_tokens.extend(candidates.iter().filter(starts_in_value));
                }
            }
            ValueMatcher::Transcoding(matcher) => {
                let special = nfa.mask_cache.get_special_tokens(vocabulary, matcher.get_transcoder(), &follow_bytes);
                let (mut allowed, exits) = matcher.compute_mask(&special, &follow_bytes)?;
                // A token with a marker inside ends a raw string there, so only the VM can decide on it.
                for &token in exits.iter().filter(|&&token| !nfa.mask_cache.text.is_allowed(token)) {
                    allowed.disallow_token(token);
                }
                mask.or(&allowed);
                exit_tokens.extend(exits);
            }
        }
        Ok(())
    }

    fn get_state_masks(
        &mut self,
        nfa: &ReplyNfa,
        threads: Vec<Thread>,
        may_end: bool,
    ) -> Result<Arc<StateMasks>, GrammarError> {
        // A token can reach the next tag, which depends on the arguments so far.
        let (mut state, mut last_argument) = (vec![usize::from(may_end)], 0);
        for thread in &threads {
            if std::mem::replace(&mut last_argument, thread.captures.last_argument) != last_argument {
                state.push(usize::MAX);
                state.extend(self.iter_arguments(last_argument));
            }
            state.push(thread.node);
        }
        if let Some(masks) = nfa.mask_cache.get_state_masks(&state) {
            return Ok(masks);
        }
        let (vocabulary, trie) = (&nfa.vocabulary, nfa.vocabulary.trie());
        let (mut allowed, mut banned) = (trie.alloc_token_set(), trie.alloc_token_set());
        for thread in &threads {
            match nfa.nodes[thread.node] {
                Node::Text(..) => allowed.or(&nfa.mask_cache.text),
                Node::Symbol(Symbol::Control(token), _) => allowed.allow_token(token),
                _ => {}
            }
        }
        let thinking_node = nfa.limit.as_ref().map(|limit| limit.node);
        let allows_eos = may_end || threads.iter().any(|thread| Some(thread.node) == thinking_node);

        let frame_count = self.get_frame_count();
        self.push_threads(
            threads.into_iter().filter(|thread| !matches!(nfa.nodes[thread.node], Node::Text(..))).collect(),
        );
        let result = self.walk_trie(trie, trie.root(), false, &mut allowed, &mut banned);
        self.truncate_frames(frame_count);
        result?;
        allowed.sub(&banned);
        vocabulary.get_eos_tokens().iter().for_each(|&eos| allowed.set(eos as usize, allows_eos));
        Ok(nfa.mask_cache.insert_state_masks(state, StateMasks { allowed: Arc::new(allowed), banned }))
    }

    fn walk_trie(
        &mut self,
        trie: &TokTrie,
        node: &TrieNode,
        was_committed: bool,
        allowed: &mut TokenSet,
        banned: &mut TokenSet,
    ) -> Result<(), GrammarError> {
        let frame_count = self.get_frame_count();
        for child in trie.node_children(node).filter(|child| child.byte() != TokTrie::SPECIAL_TOKEN_MARKER) {
            let frame = self.compute_next_frame(Symbol::Byte(child.byte()), usize::MAX)?;
            let is_committed = was_committed || frame.is_committed;
            if self.try_push_frame(frame) {
                child.token_id().into_iter().for_each(|token| allowed.allow_token(token));
                self.walk_trie(trie, child, is_committed, allowed, banned)?;
                self.truncate_frames(frame_count);
            } else if is_committed {
                visit_subtree(trie, child, &mut |token| banned.allow_token(token));
            }
        }
        Ok(())
    }
}
