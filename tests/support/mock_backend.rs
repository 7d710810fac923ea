//! A backend with a fixed output, for testing the engine without llama.cpp. It asserts the `Backend` contract.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Duration;

use tramline::backend::{
    Backend, BackendCapabilities, BackendError, BatchEntry, CostTable, Mask, SequenceId, StateFingerprint, Tokenizer,
    floor_to_chunk_boundary, is_image_token,
};
use tramline::engine::{ChatFormat, RequestId, RequestQueue, SamplingContext, Settings};
use tramline::vocab::{Piece, Token, Vocabulary};
use xxhash_rust::xxh3::xxh3_64;

use super::Random;

pub const END: Token = 256;
/// The output starts after this control token, or after the prompt's first line break.
pub const TURN: Token = 257;
pub const CONTROLS: [&str; 6] = ["<end>", "<turn>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"];
/// The last ones cross from one part of a reply into the next.
const WORDS: [&str; 19] = [
    "{\"", "\":", "\",", " \"", "\"}", "name", "age", "the", " the", "er", "ing", "  ", " {\"", "\"}}\n", "}\n", ">\n",
    ">\n\n{", ".\n</", "0\n",
];
const TEMPLATE: &str = "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}<turn>";

static VOCABULARY: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| {
    let bytes = (0..=u8::MAX).map(|byte| Piece::Text(vec![byte]));
    let controls = CONTROLS.map(|name| Piece::Control(name.into()));
    Arc::new(Vocabulary::new(bytes.chain(controls).chain(WORDS.map(|word| Piece::Text(word.into()))).collect(), &[END]))
});

/// Takes the longest token each time.
pub struct GreedyTokenizer;

impl Tokenizer for GreedyTokenizer {
    fn vocabulary(&self) -> &Arc<Vocabulary> {
        &VOCABULARY
    }

    fn encode(&self, text: &str, parse_special: bool) -> Result<Vec<Token>, BackendError> {
        let found = [("<end>", END), ("<turn>", TURN)]
            .into_iter()
            .find_map(|(name, token)| Some((text.split_once(name)?, token)));
        Ok(match found.filter(|_| parse_special) {
            Some(((before, after), token)) => {
                [self.encode(before, true)?, vec![token], self.encode(after, true)?].concat()
            }
            None => VOCABULARY.trie().greedy_tokenize(text.as_bytes()),
        })
    }

    fn encode_prompt(&self, text: &str, literal_ranges: &[Range<usize>]) -> Result<Vec<Token>, BackendError> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        for range in literal_ranges {
            tokens.extend([self.encode(&text[start..range.start], true)?, self.encode(&text[range.clone()], false)?]);
            start = range.end;
        }
        tokens.push(self.encode(&text[start..], true)?);
        Ok(tokens.concat())
    }

    fn encode_embedding_input(&self, text: &str) -> Result<Vec<Token>, BackendError> {
        self.encode(text, false)
    }

    fn encode_pair(&self, query: &str, document: &str) -> Result<Vec<Token>, BackendError> {
        self.encode(&[query, document].concat(), false)
    }

    fn get_bos_token(&self) -> Option<Token> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StateKind {
    Attention,
    /// Cells are lost as soon as they are behind a window of this size.
    SlidingWindow(usize),
    /// With this `max_rollback`.
    Recurrent(usize),
}

impl StateKind {
    pub const ALL: [Self; 4] = [Self::Attention, Self::SlidingWindow(6), Self::Recurrent(7), Self::Recurrent(0)];
}

#[derive(Clone, Default)]
struct MockSequence {
    tokens: Vec<Token>,
    min_length: usize,
}

type ForwardHook = dyn Fn(usize, &RequestQueue) -> Result<(), BackendError> + Send + Sync;

#[derive(Clone)]
pub struct MockBackend {
    /// A control token is 0xFF and its name. Once the text deviates from this, the logits are only noise.
    pub output: Vec<u8>,
    /// What the output's next token has added to the noise, which runs from -1 to 1.
    pub target_logit: f32,
    pub capabilities: BackendCapabilities,
    pub costs: CostTable,
    pub fingerprint: StateFingerprint,
    /// The tokens of every forward pass so far.
    pub passes: Arc<Mutex<Vec<Vec<Token>>>>,
    /// Runs within each forward pass, with its index.
    pub on_forward: Arc<ForwardHook>,
    image_batch_size: usize,
    state_kind: StateKind,
    queue: Arc<OnceLock<Arc<RequestQueue>>>,
    sequences: Vec<MockSequence>,
    logits: Vec<Vec<f32>>,
}

fn hash_tokens(tokens: &[Token]) -> u64 {
    xxh3_64(bytemuck::cast_slice(tokens))
}

impl MockBackend {
    pub fn with_output(output: impl Into<Vec<u8>>) -> Self {
        let capabilities = BackendCapabilities {
            context_size: 2048,
            training_context_size: 4096,
            sequence_count: 8,
            batch_size: 32,
            max_outputs: 16,
            max_rollback: usize::MAX,
            checkpoint_bytes: 0,
            is_recurrent: false,
            weight_bytes: 1000,
        };
        Self {
            output: output.into(),
            target_logit: 20.0,
            capabilities,
            costs: CostTable::from_roofline(0.05),
            fingerprint: StateFingerprint { model: 1, configuration: 1 },
            passes: Arc::default(),
            on_forward: Arc::new(|_, _| Ok(())),
            image_batch_size: 0,
            state_kind: StateKind::Attention,
            queue: Arc::default(),
            sequences: vec![MockSequence::default(); 32],
            logits: Vec::new(),
        }
    }

    pub fn with_state_kind(mut self, state_kind: StateKind) -> Self {
        self.state_kind = state_kind;
        self.capabilities.checkpoint_bytes = if state_kind == StateKind::Attention { 0 } else { size_of::<u64>() };
        if let StateKind::Recurrent(max_rollback) = state_kind {
            (self.capabilities.is_recurrent, self.capabilities.max_rollback) = (true, max_rollback);
        }
        self
    }

    /// Has the forward pass with index `pass_index` cancel the requests.
    pub fn cancel_during_pass(&mut self, pass_index: usize, ids: Vec<RequestId>) {
        self.on_forward = Arc::new(move |index, queue| {
            ids.iter().filter(|_| index == pass_index).for_each(|&id| queue.cancel(id));
            Ok(())
        });
    }

    pub fn create_context(&self) -> SamplingContext {
        self.create_context_with(Settings::default())
    }

    pub fn create_concurrent_context(&self, concurrency: usize) -> SamplingContext {
        self.create_context_with(Settings { concurrency: Some(concurrency), ..Settings::default() })
    }

    /// Unless `settings` has a `task_timeout`, every batch waits for the background tasks.
    pub fn create_context_with(&self, settings: Settings) -> SamplingContext {
        let chat = ChatFormat { template: Some(TEMPLATE.into()), ..ChatFormat::default() };
        let task_timeout = settings.task_timeout.or(Some(Duration::from_secs(3600)));
        let backend = Self { queue: Arc::default(), ..self.clone() };
        let (queue, settings) = (backend.queue.clone(), Settings { chat, task_timeout, ..settings });
        let context = SamplingContext::new(Some(Box::new(backend)), Arc::new(GreedyTokenizer), settings).unwrap();
        queue.get_or_init(|| context.queue().clone());
        context
    }

    /// Removes and returns the tokens of the forward passes so far.
    pub fn take_passes(&self) -> Vec<Vec<Token>> {
        std::mem::take(&mut self.passes.lock().unwrap())
    }

    pub fn compute_logits(&self, context: &[Token], mask: &Mask) -> Vec<f32> {
        let mut random = Random::new(hash_tokens(context));
        let mut logits: Vec<_> = (0..VOCABULARY.size()).map(|_| random.next_signed()).collect();
        let turn_index = context.iter().rposition(|&token| token == TURN);
        let prompt_end = turn_index.or_else(|| context.iter().position(|&token| token == u32::from(b'\n')));
        let output_tokens = &context[prompt_end.map_or(0, |index| index + 1)..];
        let output: Vec<_> = output_tokens.iter().flat_map(|&token| VOCABULARY.trie().token(token)).copied().collect();
        if let Some(rest) = self.output.strip_prefix(output.as_slice()) {
            let next = if rest.is_empty() { END } else { VOCABULARY.trie().prefix_token_id(rest).0 };
            logits[next as usize] += self.target_logit;
        }
        // Logits outside the mask are unspecified, so any use of them must change the result.
        mask.iter().for_each(|mask| mask.iter_unset_entries(|token| logits[token] = 1e6));
        logits
    }

    fn assert_valid_batch(&self, entries: &[BatchEntry]) {
        let BackendCapabilities { batch_size, max_outputs, max_rollback, is_recurrent, sequence_count, .. } =
            self.capabilities;
        let non_causal_image = entries[0].image.filter(|span| !span.chunk.get_shape().is_causal);
        let max_tokens = if non_causal_image.is_some() { batch_size.max(self.image_batch_size) } else { batch_size };
        assert!((1..=max_tokens).contains(&entries.iter().map(|entry| entry.tokens.len()).sum()));
        assert!(non_causal_image.is_none_or(|span| span.chunk.get_shape().token_count == entries[0].tokens.len()));
        assert!(entries.iter().map(|entry| entry.output_masks.len()).sum::<usize>() <= max_outputs);
        for entry in entries {
            let sequence = &self.sequences[entry.sequence];
            assert!(entry.sequence < sequence_count && entry.start == sequence.tokens.len());
            assert!(entry.start == 0 || entry.start >= sequence.min_length, "the state is invalid");
            assert!(entry.rollback_count < entry.tokens.len() && entry.rollback_count <= max_rollback);
            assert!(entry.tokens.iter().all(|&token| is_image_token(token) == entry.image.is_some()));
            if let Some(span) = entry.image {
                assert!(entries.len() == 1 && span.chunk.get_embeddings().is_some() && entry.output_masks.is_empty());
                assert!(span.start <= entry.start && entry.start + entry.tokens.len() <= span.get_end());
            }
            assert!(!is_recurrent || entry.tokens.len() == entries[0].tokens.len());
        }
    }

    fn set_sequence(&mut self, id: SequenceId, tokens: Vec<Token>) {
        let min_length = if self.state_kind == StateKind::Attention { 0 } else { tokens.len() };
        self.sequences[id] = MockSequence { tokens, min_length };
    }
}

impl Backend for MockBackend {
    fn get_capabilities(&self) -> BackendCapabilities {
        self.capabilities
    }

    fn get_fingerprint(&self) -> StateFingerprint {
        self.fingerprint
    }

    fn measure_costs(&mut self) -> Result<CostTable, BackendError> {
        Ok(self.costs.clone())
    }

    fn reserve_image_batch(&mut self, token_count: usize) -> Result<(), BackendError> {
        self.image_batch_size = token_count;
        Ok(())
    }

    fn forward(&mut self, entries: &[BatchEntry], interrupt: &AtomicBool) -> Result<(), BackendError> {
        self.assert_valid_batch(entries);
        let tokens: Vec<_> = entries.iter().flat_map(|entry| entry.tokens).copied().collect();
        let cell_count: usize = self.sequences.iter().map(|sequence| sequence.tokens.len()).sum();
        if cell_count + tokens.len() > self.capabilities.context_size {
            return Err(BackendError::KvCacheFull { token_count: tokens.len() });
        }
        for sequence in &mut self.sequences {
            match self.state_kind {
                StateKind::SlidingWindow(size) if sequence.tokens.len() <= size => {}
                StateKind::Attention => {}
                _ => sequence.min_length = sequence.min_length.max(sequence.tokens.len()),
            }
        }
        for entry in entries {
            let sequence = &mut self.sequences[entry.sequence];
            sequence.tokens.extend(entry.tokens);
            if self.capabilities.is_recurrent {
                sequence.min_length = sequence.tokens.len() - entry.rollback_count;
            }
        }
        let pass_index = self.passes.lock().unwrap().len();
        self.passes.lock().unwrap().push(tokens);
        let result = self.queue.get().map_or(Ok(()), |queue| (self.on_forward)(pass_index, queue));
        if let Err(error) = result.and(if interrupt.load(Relaxed) { Err(BackendError::Interrupted) } else { Ok(()) }) {
            for (id, sequence) in self.sequences.iter_mut().enumerate() {
                if self.capabilities.is_recurrent && (entries.len() > 1 || id == entries[0].sequence) {
                    sequence.min_length = usize::MAX;
                }
            }
            return Err(error);
        }
        self.logits.clear();
        for entry in entries {
            let tokens = &self.sequences[entry.sequence].tokens;
            for (length, mask) in (tokens.len() + 1 - entry.output_masks.len()..).zip(entry.output_masks) {
                self.logits.push(self.compute_logits(&tokens[..length], mask));
            }
        }
        Ok(())
    }

    fn get_logits(&mut self) -> Vec<&mut [f32]> {
        self.logits.iter_mut().map(Vec::as_mut_slice).collect()
    }

    fn get_min_length(&self, sequence: SequenceId) -> usize {
        self.sequences[sequence].min_length
    }

    fn truncate(&mut self, sequence: SequenceId, length: usize) {
        if length == 0 {
            return self.set_sequence(sequence, Vec::new());
        }
        assert!(length >= self.get_min_length(sequence));
        assert_eq!(floor_to_chunk_boundary(&self.sequences[sequence].tokens, length), length);
        self.sequences[sequence].tokens.truncate(length);
    }

    fn copy_prefix(
        &mut self,
        source: SequenceId,
        target: SequenceId,
        length: usize,
        checkpoint: Option<&[u8]>,
    ) -> bool {
        let tokens = self.sequences[source].tokens[..length].to_vec();
        assert_eq!(floor_to_chunk_boundary(&tokens, length), length);
        match checkpoint {
            Some(bytes) => assert_eq!(bytes, hash_tokens(&tokens).to_le_bytes(), "the checkpoint is of other tokens"),
            None => assert!(length >= self.get_min_length(source)),
        }
        self.set_sequence(target, tokens);
        true
    }

    fn export_checkpoint(&mut self, sequence: SequenceId, length: usize, bytes: &mut Vec<u8>) -> bool {
        assert!(length >= self.get_min_length(sequence));
        *bytes = hash_tokens(&self.sequences[sequence].tokens[..length]).to_le_bytes().to_vec();
        if self.capabilities.is_recurrent {
            self.sequences[sequence].min_length = length;
        }
        true
    }

    fn export_state(&mut self, sequence: SequenceId, writer: &mut dyn Write) -> io::Result<()> {
        let MockSequence { tokens, min_length } = &self.sequences[sequence];
        assert!(tokens.len() >= *min_length, "the state is invalid");
        tokens.iter().try_for_each(|token| writer.write_all(&token.to_le_bytes()))
    }

    fn import_state(&mut self, sequence: SequenceId, _: &[Token], state: &[u8]) -> bool {
        assert!(self.sequences[sequence].tokens.is_empty());
        self.set_sequence(sequence, state.as_chunks().0.iter().copied().map(Token::from_le_bytes).collect());
        true
    }

    fn clear(&mut self) {
        self.sequences.fill_with(MockSequence::default);
    }
}
