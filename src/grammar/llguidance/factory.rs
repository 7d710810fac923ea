//! What llguidance needs once per vocabulary.

use std::sync::{Arc, Mutex, Weak};

use llguidance::ParserFactory;
use toktrie::{InferenceCapabilities, TokEnv, TokTrie, TokenizerEnv};

use super::lock;
use crate::vocab::{Token, TokenSet, Vocabulary};

/// The factories in use. The references are weak, so that none outlives the users of its vocabulary.
static LIVE_FACTORIES: Mutex<Vec<Weak<Factory>>> = Mutex::new(Vec::new());

pub struct Factory {
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(super) parsers: ParserFactory,
    /// The tokens that have no text.
    pub(super) control_tokens: TokenSet,
    /// The tokens that can close a JSON string.
    pub(crate) tokens_with_quote: Vec<Token>,
    /// The tokens that can contain a whole JSON string.
    pub(crate) tokens_with_two_quotes: Vec<Token>,
}

/// Builds the tables that all grammars share for `vocabulary`. They are reused while a reference to them exists.
#[must_use = "store it with the vocabulary, or the tables are rebuilt"]
pub fn prepare_vocabulary(vocabulary: &Arc<Vocabulary>) -> Arc<Factory> {
    let live =
        lock(&LIVE_FACTORIES).iter().filter_map(Weak::upgrade).find(|live| Arc::ptr_eq(&live.vocabulary, vocabulary));
    live.unwrap_or_else(|| {
        let factory = Arc::new(Factory::new(vocabulary));
        let mut live = lock(&LIVE_FACTORIES);
        live.retain(|factory| factory.strong_count() > 0);
        live.push(Arc::downgrade(&factory));
        factory
    })
}

impl Factory {
    fn new(vocabulary: &Arc<Vocabulary>) -> Self {
        let tokens: TokEnv = Arc::new(TokenizerAdapter(vocabulary.clone()));
        let parsers = ParserFactory::new(&tokens, InferenceCapabilities::default(), &get_slice_patterns())
            .expect("the slices are valid patterns");
        let mut control_tokens = vocabulary.trie().alloc_token_set();
        for token in (0..vocabulary.size() as Token).filter(|&token| vocabulary.get_text(token).is_empty()) {
            control_tokens.allow_token(token);
        }
        let find_tokens_with_quotes = |count: usize| {
            let has_quotes =
                |&token: &Token| vocabulary.get_text(token).iter().filter(|&&byte| byte == b'"').count() >= count;
            (0..vocabulary.size() as Token).filter(has_quotes).collect()
        };
        Self {
            vocabulary: vocabulary.clone(),
            parsers,
            control_tokens,
            tokens_with_quote: find_tokens_with_quotes(1),
            tokens_with_two_quotes: find_tokens_with_quotes(2),
        }
    }
}

/// Groups of tokens that a mask inside a string includes whole, without a trie walk.
/// They exclude the two line separators that JavaScript's `.` does not match, so that they apply under it too.
fn get_slice_patterns() -> [String; 3] {
    ["{1,10}", "{1,30}", "+"].map(|count| format!(r#"[^"\\\x00-\x1F\x7F\u2028\u2029]{count}"#))
}

struct TokenizerAdapter(Arc<Vocabulary>);

impl TokenizerEnv for TokenizerAdapter {
    fn tok_trie(&self) -> &TokTrie {
        self.0.trie()
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        self.0.trie().greedy_tokenize(bytes)
    }

    /// Every tokenization of allowed text is allowed.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}
