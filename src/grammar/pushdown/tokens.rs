//! Token elements: `<name>`, `<[id]>` and their negations, which match a whole token and not its text.

use super::program::Program;
use super::rules::{Symbol, TokenName};
use super::stacks::Item;
use crate::grammar::GrammarError;
use crate::vocab::{Token, TokenSet, Utf8State, Vocabulary};

/// The ids of a program's token elements in one vocabulary.
pub struct TokenElements(Vec<Token>);

impl TokenElements {
    pub fn resolve(program: &Program, vocabulary: &Vocabulary) -> Result<Self, GrammarError> {
        let ids = program.tokens.iter().map(|element| {
            let (token, notation) = match &element.name {
                TokenName::Id(id) => (Some(*id).filter(|&id| vocabulary.contains(id)), format!("<[{id}]>")),
                TokenName::Text(text) => (vocabulary.find_token(text), text.clone()),
            };
            match token {
                None => Err(element.location.create_error(format!("{notation} is not a token of this vocabulary"))),
                Some(token) if vocabulary.is_eos(token) && !element.is_negated => Err(element.location.create_error(
                    format!("{notation} ends the text, which may happen wherever the grammar ends; remove it"),
                )),
                Some(token) => Ok(token),
            }
        });
        ids.collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The item after `token`, if the item is at a token element that matches it.
    pub fn advance(&self, program: &Program, vocabulary: &Vocabulary, item: Item, token: Token) -> Option<Item> {
        let (named, is_negated) = self.get_element(program, item)?;
        if !is_negated || token == named {
            return (!is_negated && token == named).then(|| item.next());
        }
        // A token that stops inside a character keeps the element open for the rest of that character.
        Some(match vocabulary.get_utf8_state_after(Utf8State::ALL[item.count as usize], token)? {
            Utf8State::Boundary => item.next(),
            inside => Item { count: inside as u32, ..item },
        })
    }

    /// Adds the tokens that `advance` accepts for this item.
    pub fn add_allowed_tokens(&self, program: &Program, vocabulary: &Vocabulary, item: Item, mask: &mut TokenSet) {
        match self.get_element(program, item) {
            Some((named, true)) => {
                let was_allowed = mask.is_allowed(named);
                mask.or(vocabulary.get_valid_utf8_tokens(Utf8State::ALL[item.count as usize]));
                mask.set(named as usize, was_allowed);
            }
            Some((named, false)) => mask.allow_token(named),
            None => {}
        }
    }

    fn get_element(&self, program: &Program, item: Item) -> Option<(Token, bool)> {
        let Some(Symbol::Token(index)) = program.get_slot(item.position).symbol else { return None };
        Some((self.0[index as usize], program.tokens[index as usize].is_negated))
    }
}
