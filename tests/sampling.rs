//! Compares the sampler chain with llama.cpp's, on random logits.
#![cfg(feature = "llama")]
#![allow(unsafe_code)]

mod support;

use std::ffi::CString;
use std::sync::Arc;

use llama_cpp_sys_2::*;
use support::Random;
use support::models::Family;
use tramline::llama::load_vocabulary;
use tramline::sampling::{Bias, Sampler, SamplingOptions};
use tramline::vocab::{Token, TokenSet, Vocabulary};

const VOCABULARY_SIZE: usize = 313;
const SAMPLE_COUNT: usize = 4000;

/// The same vocabulary, loaded by Tramline and by llama.cpp.
struct VocabularyPair(Arc<Vocabulary>, *mut llama_model);

impl VocabularyPair {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = Family::Qwen2.write(directory.path()).unwrap();
        let (vocabulary, path) = (load_vocabulary(&path).unwrap(), CString::new(path.to_str().unwrap()).unwrap());
        assert_eq!(vocabulary.size(), VOCABULARY_SIZE);
        // SAFETY: llama.cpp is initialized, and the path outlives the call.
        Self(vocabulary, unsafe {
            llama_model_load_from_file(
                path.as_ptr(),
                llama_model_params { vocab_only: true, ..llama_model_default_params() },
            )
        })
    }

    /// Each token's probability after llama.cpp's chain.
    fn compute_expected_probabilities(
        &self,
        options: &SamplingOptions,
        logits: &[f32],
        mask: &TokenSet,
        history: &[Token],
    ) -> Vec<f32> {
        let candidate = |id: Token| llama_token_data { id: id as i32, logit: logits[id as usize], p: 0.0 };
        let mut data: Vec<_> = mask.iter().map(candidate).collect();
        let mut array =
            llama_token_data_array { data: data.as_mut_ptr(), size: data.len(), selected: -1, sorted: false };
        let biases = options.logit_bias.iter().map(|&(token, bias)| llama_logit_bias {
            token: token as i32,
            bias: if let Bias::Add(value) = bias { value } else { f32::NEG_INFINITY },
        });
        let biases: Vec<_> = biases.collect();
        let breakers =
            Vec::from_iter(options.dry_sequence_breakers.iter().map(|text| CString::new(text.as_str()).unwrap()));
        let mut breakers = Vec::from_iter(breakers.iter().map(|text| text.as_ptr()));
        let (mut probabilities, o) = (vec![0.0; VOCABULARY_SIZE], options);
        // SAFETY: the chain owns its samplers, and is freed after the array, which may point into it, has been read.
        unsafe {
            let (chain, vocab) =
                (llama_sampler_chain_init(llama_sampler_chain_default_params()), llama_model_get_vocab(self.1));
            let mut samplers = vec![
                llama_sampler_init_logit_bias(VOCABULARY_SIZE as i32, biases.len() as i32, biases.as_ptr()),
                llama_sampler_init_penalties(
                    VOCABULARY_SIZE as i32,
                    o.penalty_last_n,
                    o.penalty_repeat,
                    o.penalty_freq,
                    o.penalty_present,
                ),
                llama_sampler_init_dry(
                    vocab,
                    o.dry_multiplier,
                    o.dry_base,
                    o.dry_allowed_length as i32,
                    o.dry_penalty_last_n,
                    breakers.as_mut_ptr(),
                    breakers.len(),
                ),
            ];
            samplers.extend(match o.mirostat {
                0 => vec![
                    llama_sampler_init_top_n_sigma(o.top_n_sigma),
                    llama_sampler_init_top_k(o.top_k),
                    llama_sampler_init_typical(o.typ_p, 0),
                    llama_sampler_init_top_p(o.top_p, 0),
                    llama_sampler_init_min_p(o.min_p, 0),
                    llama_sampler_init_xtc(o.xtc_probability, o.xtc_threshold, 0, 0),
                    llama_sampler_init_temp_ext(o.temperature, o.dynatemp_range, o.dynatemp_exponent),
                    llama_sampler_init_dist(0),
                ],
                1 => vec![
                    llama_sampler_init_temp(o.temperature),
                    llama_sampler_init_mirostat(VOCABULARY_SIZE as i32, 0, o.mirostat_tau, o.mirostat_eta, 100),
                ],
                _ => vec![
                    llama_sampler_init_temp(o.temperature),
                    llama_sampler_init_mirostat_v2(0, o.mirostat_tau, o.mirostat_eta),
                ],
            });
            samplers.into_iter().for_each(|sampler| llama_sampler_chain_add(chain, sampler));
            history.iter().for_each(|&token| llama_sampler_accept(chain, token as i32));
            llama_sampler_apply(chain, &mut array);
            std::slice::from_raw_parts(array.data, array.size)
                .iter()
                .for_each(|entry| probabilities[entry.id as usize] = entry.p);
            llama_sampler_free(chain);
        }
        probabilities
    }

    fn assert_distribution(
        &self,
        options: &SamplingOptions,
        logits: &[f32],
        mask: &TokenSet,
        history: &[Token],
        expected: &[f32],
    ) {
        let mut counts = [0; VOCABULARY_SIZE];
        for seed in 0..SAMPLE_COUNT {
            let options = SamplingOptions { seed: Some(seed as i64), ..options.clone() };
            let mut sampler = Sampler::new(options, Some(self.0.clone())).unwrap();
            counts[sampler.sample(&mut logits.to_vec(), Some(mask), history).unwrap() as usize] += 1;
        }
        for (token, (count, &probability)) in counts.into_iter().zip(expected).enumerate() {
            let mean = probability * SAMPLE_COUNT as f32;
            let tolerance =
                if probability == 0.0 { 0.0 } else { 3.0 + 4.5 * (mean * (1.0 - probability)).max(0.0).sqrt() };
            assert!(
                (count as f32 - mean).abs() <= tolerance,
                "token {token}: sampled {count} times, expected {mean}, with {options:?}"
            );
        }
    }
}

fn generate_logits(random: &mut Random) -> Vec<f32> {
    (0..VOCABULARY_SIZE).map(|_| 8.0 * random.next_signed().powi(5)).collect()
}

#[test]
fn token_distribution_matches_llama_cpp() {
    let (vocabularies, mut random) = (VocabularyPair::new(), Random::new(11));
    for case in 0..160 {
        let logits = generate_logits(&mut random);
        let mask = TokenSet::from_slice(
            &(0..VOCABULARY_SIZE).map(|_| case % 2 == 0 || random.next_signed() > 0.0).collect::<Vec<_>>(),
        );
        let mut ranked: Vec<_> = mask.iter().collect();
        ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        // A small pool produces repeated sequences, and the colon is a DRY sequence breaker.
        let pool = [&ranked[..if case % 8 == 1 { 4 } else { 20 }], &[3 + Token::from(b':')]].concat();
        let history: Vec<_> = (0..60).map(|_| pool[random.next_in_range(0, pool.len() - 1)]).collect();
        let mut choose = |values: &[f32]| values[random.next_in_range(0, values.len() - 1)];
        let mut options = SamplingOptions {
            temperature: choose(&[0.0, 0.5, 0.8, 1.0, 2.5]),
            top_k: choose(&[0.0, 0.0, 1.0, 5.0, 40.0, 1000.0]) as i32,
            top_p: choose(&[0.3, 0.95, 1.0]),
            min_p: choose(&[0.0, 0.05, 0.4]),
            penalty_last_n: choose(&[0.0, 8.0, 64.0]) as i32,
            penalty_repeat: choose(&[1.0, 1.3]),
            penalty_freq: choose(&[0.0, 0.4]),
            penalty_present: choose(&[0.0, -0.7]),
            ..SamplingOptions::default()
        };
        match case % 8 {
            0 => {
                options.logit_bias = vec![(ranked[0], Bias::Allow(false)), (ranked[30], Bias::Add(choose(&[0.0, 4.0])))]
            }
            1 => {
                (options.dry_multiplier, options.dry_allowed_length, options.penalty_last_n) =
                    (0.8, choose(&[0.0, 1.0, 2.0]) as usize, 0)
            }
            2 => options.top_n_sigma = choose(&[0.2, 1.0]),
            3 => options.typ_p = choose(&[0.2, 0.9]),
            4 => (options.xtc_probability, options.xtc_threshold) = (1.0, choose(&[0.02, 0.1, 0.6])),
            5 => (options.dynatemp_range, options.dynatemp_exponent) = (choose(&[0.4, 1.5]), choose(&[1.0, 3.0])),
            _ => {
                (options.mirostat, options.mirostat_tau, options.temperature) =
                    (case % 8 - 5, choose(&[1.5, 2.5, 5.0]), choose(&[0.7, 1.2]))
            }
        }
        let expected = vocabularies.compute_expected_probabilities(&options, &logits, &mask, &history);
        vocabularies.assert_distribution(&options, &logits, &mask, &history, &expected);
    }
}

#[test]
fn xtc_is_applied_with_xtc_probability() {
    let (vocabularies, logits, mask) =
        (VocabularyPair::new(), generate_logits(&mut Random::new(2)), TokenSet::alloc_ones(VOCABULARY_SIZE));
    let options =
        |xtc_probability| SamplingOptions { xtc_probability, xtc_threshold: 0.05, ..SamplingOptions::default() };
    let [never, always] = [0.0, 1.0]
        .map(|probability| vocabularies.compute_expected_probabilities(&options(probability), &logits, &mask, &[]));
    assert_ne!(never, always);
    let mixed: Vec<_> = never.iter().zip(always).map(|(never, always)| 0.7 * never + 0.3 * always).collect();
    vocabularies.assert_distribution(&options(0.3), &logits, &mask, &[], &mixed);
}

#[test]
fn mirostat_entropy_converges_to_tau() {
    let logits: Vec<_> = (1..=VOCABULARY_SIZE).map(|rank| -1.1 * (rank as f32).ln()).collect();
    for mirostat in [1, 2] {
        let entropy_errors = [1.0, 3.0, 5.0].map(|mirostat_tau| {
            let options = SamplingOptions {
                mirostat,
                mirostat_tau,
                temperature: 1.0,
                seed: Some(1),
                ..SamplingOptions::default()
            };
            let (mut sampler, mut counts) = (Sampler::new(options, None).unwrap(), [0.0_f32; VOCABULARY_SIZE]);
            (0..SAMPLE_COUNT).for_each(|len| {
                counts[sampler.sample(&mut logits.clone(), None, &vec![0; len]).unwrap() as usize] += 1.0
            });
            let frequencies = counts.iter().filter(|&&count| count > 0.0).map(|count| count / SAMPLE_COUNT as f32);
            frequencies.map(|frequency| -frequency * frequency.log2()).sum::<f32>() - mirostat_tau
        });
        assert!(entropy_errors.iter().all(|error| error.abs() < 0.25), "{entropy_errors:?}");
    }
}

#[test]
fn samples_vary_by_position_and_repeat_only_with_a_seed() {
    let sample_tokens = |seed| {
        let mut sampler = Sampler::new(SamplingOptions { seed, ..SamplingOptions::default() }, None).unwrap();
        (0..30).map(|len| sampler.sample(&mut [0.0; VOCABULARY_SIZE], None, &vec![0; len]).unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(sample_tokens(Some(5)), sample_tokens(Some(5)));
    assert!(sample_tokens(Some(5)).windows(2).filter(|pair| pair[0] != pair[1]).count() > 20);
    assert_ne!(sample_tokens(None), sample_tokens(None));
    assert_ne!(sample_tokens(Some(-1)), sample_tokens(Some(-1)));
}
