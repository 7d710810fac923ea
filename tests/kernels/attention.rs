//! Attention, against its definition in 64-bit floats.

use std::ops::Range;

use half::f16;
use llama_cpp_sys_2::*;
use tramline::kernels::{Attention, AttentionSpan, CacheFormat, CacheRows, InstructionSet, StridedRows};

use crate::support::Random;
use crate::{dequantize_row, quantize_row, run_operation};

/// The queries are among this many positions at the end of the cache.
const QUERY_RANGE: usize = 320;
const SCALE: f32 = 0.3;

fn create_rows<T>(data: &[T], head_count: usize, width: usize) -> StridedRows<'_, T> {
    let position_stride = head_count * width;
    StridedRows {
        data,
        width,
        position_count: data.len() / position_stride,
        position_stride,
        head_count,
        head_stride: width,
    }
}

struct Cache {
    bytes: Vec<u8>,
    dequantized: Vec<f32>,
    format: CacheFormat,
    head_count: usize,
    head_size: usize,
}

impl Cache {
    fn new(random: &mut Random, format: CacheFormat, [cell_count, head_count, head_size]: [usize; 3]) -> Self {
        let ggml_type = if format == CacheFormat::F16 { GGML_TYPE_F16 } else { GGML_TYPE_Q8_0 };
        let values = Vec::from_iter((0..cell_count * head_count * head_size).map(|_| 2.0 * random.next_signed()));
        let bytes = quantize_row(ggml_type, &values);
        Self { dequantized: dequantize_row(ggml_type, &bytes), bytes, format, head_count, head_size }
    }

    fn get_rows(&self) -> CacheRows<'_> {
        let row_size = self.bytes.len() * self.head_size / self.dequantized.len();
        CacheRows { bytes: create_rows(&self.bytes, self.head_count, row_size), format: self.format }
    }

    fn iter_values(&self, cell: usize, head: usize) -> impl Iterator<Item = f64> {
        self.dequantized[(cell * self.head_count + head) * self.head_size..][..self.head_size]
            .iter()
            .map(|&value| value.into())
    }
}

struct Case {
    cell_count: usize,
    queries: Vec<f32>,
    head_count: usize,
    keys: Cache,
    values: Cache,
    mask: Vec<u16>,
    soft_cap: Option<f32>,
    sinks: Option<Vec<f32>>,
}

impl Case {
    /// `variant` selects a sliding window, a soft cap or sinks.
    fn new(
        random: &mut Random,
        cell_count: usize,
        shape: [usize; 5],
        formats: [CacheFormat; 2],
        variant: usize,
    ) -> Self {
        let [token_count, head_count, key_head_count, key_size, value_size] = shape;
        let (start, window_size) = (
            random.next_in_range(cell_count - QUERY_RANGE, cell_count - token_count),
            if variant % 2 == 1 { 70 } else { cell_count },
        );
        let get_bias = |index: usize| match (start + index / cell_count).checked_sub(index % cell_count) {
            Some(distance) if distance < window_size => 0,
            _ => f16::NEG_INFINITY.to_bits(),
        };
        Self {
            cell_count,
            queries: (0..token_count * head_count * key_size).map(|_| 2.0 * random.next_signed()).collect(),
            head_count,
            keys: Cache::new(random, formats[0], [cell_count, key_head_count, key_size]),
            values: Cache::new(random, formats[1], [cell_count, key_head_count, value_size]),
            mask: (0..token_count * cell_count).map(get_bias).collect(),
            soft_cap: (variant % 3 == 1).then_some(4.0),
            sinks: (variant % 3 == 2).then(|| (0..head_count).map(|_| 6.0 * random.next_signed()).collect()),
        }
    }

    fn run_kernel(&self, set: InstructionSet, thread_count: usize, tokens: Range<usize>) -> Vec<f32> {
        let cells = Vec::from_iter((0..self.cell_count as u32).map(Some));
        let mask = create_rows(&self.mask[tokens.start * self.cell_count..], 1, self.cell_count);
        let spans = [AttentionSpan::gather(mask, 0..tokens.len(), &cells)];
        let token_stride = self.head_count * self.keys.head_size;
        let queries = &self.queries[tokens.start * token_stride..tokens.end * token_stride];
        run_operation(set, thread_count, tokens.len() * self.head_count * self.values.head_size, |worker, output| {
            let attention = Attention {
                queries: create_rows(queries, self.head_count, self.keys.head_size),
                keys: self.keys.get_rows(),
                values: self.values.get_rows(),
                spans: &spans,
                scale: SCALE,
                soft_cap: self.soft_cap,
                sinks: self.sinks.as_deref(),
                output,
            };
            assert!(attention.is_supported());
            attention.run(worker);
        })
    }

    fn compute_reference(&self, token: usize, head: usize) -> Vec<f64> {
        let key_head = head / (self.head_count / self.keys.head_count);
        let query = &self.queries[(token * self.head_count + head) * self.keys.head_size..];
        let mut total = self.sinks.as_ref().map_or(0.0, |sinks| f64::from(sinks[head]).exp());
        let mut sums = vec![0.0; self.values.head_size];
        for cell in (0..self.cell_count).filter(|cell| self.mask[token * self.cell_count + cell] == 0) {
            let score: f64 = self
                .keys
                .iter_values(cell, key_head)
                .zip(query)
                .map(|(key, &value)| key * f64::from(value * SCALE))
                .sum();
            let weight = self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp();
            total += weight;
            sums.iter_mut()
                .zip(self.values.iter_values(cell, key_head))
                .for_each(|(sum, value)| *sum += weight * value);
        }
        sums.into_iter().map(|sum| sum / total).collect()
    }
}

fn check_attention(
    random: &mut Random,
    cell_count: usize,
    shape: [usize; 5],
    formats: [CacheFormat; 2],
    variant: usize,
) {
    let ([token_count, head_count, .., value_size], case) =
        (shape, Case::new(random, cell_count, shape, formats, variant));
    let expected: Vec<_> = (0..token_count * head_count)
        .flat_map(|query| case.compute_reference(query / head_count, query % head_count))
        .collect();
    for set in InstructionSet::available() {
        let batched = case.run_kernel(set, random.next_in_range(1, 3), 0..token_count);
        for (&actual, expected) in batched.iter().zip(&expected) {
            assert!(
                (f64::from(actual) - expected).abs() < 5e-5,
                "{} {shape:?}: {actual}, expected {expected}",
                set.name()
            );
        }
        for (token, batched) in batched.chunks(head_count * value_size).enumerate() {
            assert_eq!(batched, case.run_kernel(set, 1, token..token + 1));
        }
    }
}

#[test]
fn attention_matches_its_definition_in_any_batch() {
    use CacheFormat::*;
    let mut random = Random::new(6);
    // Tokens, query heads, key heads, key size and value size.
    let cases = [
        ([1, 4, 4, 64, 64], [F16, F16]),
        ([2, 15, 5, 64, 64], [F16, F16]),
        ([7, 4, 1, 256, 256], [F16, F16]),
        ([70, 6, 2, 80, 80], [F16, F16]),
        ([5, 2, 1, 192, 128], [F16, F16]),
        ([3, 1, 1, 16, 32], [F16, F16]),
        ([9, 8, 2, 128, 128], [Q8_0, Q8_0]),
        ([4, 2, 2, 256, 96], [Q8_0, F16]),
        ([13, 3, 1, 64, 160], [F16, Q8_0]),
    ];
    for (variant, (shape, formats)) in cases.into_iter().enumerate() {
        check_attention(&mut random, QUERY_RANGE, shape, formats, variant);
    }
}

#[test]
fn attention_is_as_accurate_over_16000_keys() {
    for format in [CacheFormat::F16, CacheFormat::Q8_0] {
        check_attention(&mut Random::new(7), 16_384, [3, 4, 1, 128, 128], [format; 2], 0);
    }
}
