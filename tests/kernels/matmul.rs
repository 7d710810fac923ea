//! Matrix multiplication, against ggml's dequantization of the same weights.

use std::ffi::CStr;

use half::f16;
use llama_cpp_sys_2::*;
use tramline::kernels::{ContentId, Format, InstructionSet, Matmul, Matrix, Routing};

use crate::support::Random;
use crate::{dequantize_row, quantize_row, run_operation};

const CONTENT_ID: ContentId = ContentId { forward_pass: 0, address: 0 };

fn generate_normal(random: &mut Random) -> f32 {
    (0..12).map(|_| random.next_signed()).sum::<f32>() / 2.0
}

struct Weights {
    matrix: Matrix,
    stored: Vec<u8>,
    packed: Vec<u8>,
}

impl Weights {
    fn new(matrix: Matrix, stored: Vec<u8>) -> Self {
        let mut packed = stored.clone();
        packed.resize(stored.len() / (matrix.row_count * matrix.get_row_size()) * matrix.get_packed_size(), 0);
        matrix.pack_in_place(&mut packed);
        Self { matrix, stored, packed }
    }

    /// Has a random shape. Any bytes are a valid block, provided that its float scales are finite.
    fn from_bytes(random: &mut Random, format: Format, matrix_count: usize, fill_byte: Option<u8>) -> Self {
        // SAFETY: these only read ggml's type table.
        let (block_length, block_size) = unsafe { (ggml_blck_size(format as _) as usize, ggml_type_size(format as _)) };
        let column_count = block_length.max(32) * random.next_in_range(1, 768 / block_length.max(32));
        let matrix = Matrix::new(format as _, random.next_in_range(1, 100), column_count).unwrap();
        let mut stored = vec![0; matrix_count * matrix.row_count * matrix.get_row_size()];
        stored.fill_with(|| fill_byte.unwrap_or(random.next_in_range(0, 255) as u8));
        let scale_offsets: &[usize] = match format {
            Format::Q2_K => &[80, 82],
            Format::Q3_K => &[108],
            Format::Q6_K => &[208],
            Format::Q4_1 | Format::Q5_1 | Format::Q4_K | Format::Q5_K => &[0, 2],
            _ => &[0],
        };
        for block in stored.chunks_exact_mut(block_size) {
            for &offset in scale_offsets {
                let scale = 0.01 * random.next_signed();
                match format {
                    Format::MXFP4 => block[offset] = random.next_in_range(118, 122) as u8,
                    Format::BF16 => block.copy_from_slice(&half::bf16::from_f32(scale).to_le_bytes()),
                    _ => block[offset..offset + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes()),
                }
            }
        }
        Self::new(matrix, stored)
    }

    fn get_row(&self, row: usize) -> &[u8] {
        &self.stored[row * self.matrix.get_row_size()..][..self.matrix.get_row_size()]
    }

    fn dequantize_row(&self, row: usize) -> Vec<f32> {
        dequantize_row(self.matrix.format as _, self.get_row(row))
    }

    /// For each input and row, the exact dot product, and the Euclidean norm of its terms.
    fn multiply_exactly(&self, inputs: &[Vec<f32>]) -> Vec<(f64, f64)> {
        let rows = Vec::from_iter((0..self.matrix.row_count).map(|row| self.dequantize_row(row)));
        let compute_dot = |row: &[f32], input: &[f32]| {
            let terms = row.iter().zip(input).map(|(&weight, &value)| f64::from(weight) * f64::from(value));
            (terms.clone().sum(), terms.map(|term| term * term).sum::<f64>().sqrt())
        };
        inputs.iter().flat_map(|input| rows.iter().map(move |row| compute_dot(row, input))).collect()
    }

    fn multiply_with_ggml(&self, inputs: &[Vec<f32>]) -> Vec<f32> {
        // SAFETY: it only reads ggml's type table.
        let traits = unsafe { *ggml_get_type_traits_cpu(self.matrix.format as _) };
        let mut results = vec![0.0; inputs.len() * self.matrix.row_count];
        for (input, results) in inputs.iter().zip(results.chunks_mut(self.matrix.row_count)) {
            let quantized = quantize_row(traits.vec_dot_type, input);
            for (row, result) in results.iter_mut().enumerate() {
                let (weights, values) = (self.get_row(row).as_ptr().cast(), quantized.as_ptr().cast());
                // SAFETY: both rows hold `input.len()` elements.
                unsafe { traits.vec_dot.unwrap()(input.len() as i32, result, 0, weights, 0, values, 0, 1) };
            }
        }
        results
    }

    fn multiply(&self, set: InstructionSet, thread_count: usize, inputs: &[Vec<f32>], routing: Routing) -> Vec<f32> {
        let result_count = match routing {
            Routing::Experts { expert_ids, .. } => expert_ids.concat().len(),
            _ => inputs.len(),
        };
        let (matrix, inputs) = (self.matrix, Vec::from_iter(inputs.iter().map(Vec::as_slice)));
        run_operation(set, thread_count, result_count * matrix.row_count, |worker, output| {
            Matmul { matrix, packed: &self.packed, inputs: &inputs, input_id: CONTENT_ID, routing, output }.run(worker);
        })
    }

    fn generate_inputs(&self, count: usize, mut get_value: impl FnMut(usize) -> f32) -> Vec<Vec<f32>> {
        (0..count).map(|_| (0..self.matrix.column_count).map(&mut get_value).collect()).collect()
    }

    /// `tolerance` is relative to the norm of each result's terms.
    fn assert_exact(&self, random: &mut Random, inputs: &[Vec<f32>], tolerance: f64) {
        let expected = self.multiply_exactly(inputs);
        for set in InstructionSet::available() {
            let results = self.multiply(set, random.next_in_range(1, 3), inputs, Routing::All);
            for (index, (&actual, &(expected, norm))) in results.iter().zip(&expected).enumerate() {
                let (error, matrix) = ((f64::from(actual) - expected).abs(), self.matrix);
                assert!(
                    error <= tolerance * norm,
                    "{} {matrix:?} [{index}]: {actual}, expected {expected}",
                    set.name()
                );
            }
        }
    }
}

#[test]
fn format_ids_are_ggmls() {
    for format in Format::ALL {
        // SAFETY: ggml returns a static string.
        let name = unsafe { CStr::from_ptr(ggml_type_name(format as _)) };
        assert_eq!(name.to_str().unwrap().to_uppercase(), format!("{format:?}"));
    }
}

/// One value per group always quantizes without error. With weights of at most six bits, so do 8-bit integers, provided
/// that the columns of each scale include a magnitude of 127.
#[test]
fn results_are_exact_for_representable_inputs() {
    let mut random = Random::new(1);
    for format in Format::ALL {
        for input_count in [1, 2, 3, 4, 5, 7, 13, 101] {
            let weights = Weights::from_bytes(&mut random, format, 1, None);
            let is_dense = input_count % 4 == 3 && !matches!(format, Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS);
            let mut selected_column = 0;
            let inputs = weights.generate_inputs(input_count, |column| {
                if column % 32 == 0 {
                    selected_column = column + random.next_in_range(0, 31);
                }
                let integer = if is_dense && !matches!(column % 16, 0 | 3) {
                    (127.0 * random.next_signed()).round()
                } else if is_dense || column == selected_column {
                    127.0_f32.copysign(random.next_signed())
                } else {
                    0.0
                };
                integer * (1 << (column / 32 % 4)) as f32
            });
            weights.assert_exact(&mut random, &inputs, 5e-5);
        }
    }
}

/// Only one group of the inputs is nonzero, so an overflow would change a result by at least a third.
#[test]
fn extreme_weights_and_inputs_do_not_overflow() {
    let mut random = Random::new(2);
    for format in Format::ALL {
        for fill_byte in [0x00, 0x77, 0x7F, 0x80, 0xFF] {
            let weights = Weights::from_bytes(&mut random, format, 1, Some(fill_byte));
            let mut inputs = weights.generate_inputs(1, |_| 0.0);
            for sign in [1.0, -1.0] {
                inputs.extend(weights.generate_inputs(1, |_| sign));
                // Magnitudes in many proportions reach each limit with the worst rounding.
                inputs.extend(weights.generate_inputs(10, |_| sign * random.next_signed().abs()));
                inputs.extend(weights.generate_inputs(10, |_| sign * random.next_signed().powi(6)));
            }
            inputs.iter_mut().for_each(|input| input[32..].fill(0.0));
            weights.assert_exact(&mut random, &inputs, 0.15);
        }
    }
}

#[test]
fn the_rounding_error_is_no_larger_than_ggmls() {
    let mut random = Random::new(3);
    for format in Format::ALL {
        let matrix = Matrix::new(format as _, 64, 1024).unwrap();
        let values = Vec::from_iter((0..matrix.row_count * matrix.column_count).map(|_| generate_normal(&mut random)));
        let weights = Weights::new(matrix, quantize_row(format as _, &values));
        // Normal inputs, heavy tails as after a gated activation, and one massive channel.
        for (exponent, outlier) in [(1, 1.0), (3, 1.0), (1, 1e4)] {
            let inputs = weights.generate_inputs(40, |column| {
                generate_normal(&mut random).powi(exponent) * if column == 77 { outlier } else { 1.0 }
            });
            let expected = weights.multiply_exactly(&inputs);
            let get_error = |results: Vec<f32>| -> f64 {
                results.iter().zip(&expected).map(|(&actual, exact)| (f64::from(actual) - exact.0).powi(2)).sum()
            };
            let ggml_error = get_error(weights.multiply_with_ggml(&inputs));
            for set in InstructionSet::available() {
                let ratio = get_error(weights.multiply(set, 2, &inputs, Routing::All)) / ggml_error;
                assert!(
                    ratio <= 1.2,
                    "{} {format:?} {:?}: {ratio} times ggml's squared error",
                    set.name(),
                    (exponent, outlier)
                );
            }
        }
    }
}

#[test]
fn results_are_independent_of_batch_threads_and_routing() {
    let mut random = Random::new(4);
    for (format, set) in
        Format::ALL.into_iter().flat_map(|format| InstructionSet::available().into_iter().map(move |set| (format, set)))
    {
        let weights = Weights::from_bytes(&mut random, format, 3, None);
        let (inputs, row_count) = (weights.generate_inputs(18, |_| random.next_signed()), weights.matrix.row_count);
        let multiply_alone = |expert: i32, input: usize| {
            let stored = weights.stored.chunks(weights.stored.len() / 3).nth(expert as usize).unwrap();
            Weights::new(weights.matrix, stored.to_vec()).multiply(set, 1, &inputs[input..=input], Routing::All)
        };

        let experts = Vec::from_iter((0..18).map(|_| random.next_in_range(0, 2) as i32));
        let routing = Routing::Experts { expert_ids: &Vec::from_iter(experts.chunks(2)), id: CONTENT_ID };
        for results_per_input in [1, 2] {
            let results = weights.multiply(set, 3, &inputs[..18 / results_per_input], routing);
            for (index, actual) in results.chunks(row_count).enumerate() {
                assert_eq!(actual, multiply_alone(experts[index], index / results_per_input));
            }
        }

        let masks: Vec<Vec<_>> =
            (0..18).map(|_| (0..row_count.div_ceil(32)).map(|_| random.next_in_range(0, 1) as u32).collect()).collect();
        let mask_slices = Vec::from_iter(masks.iter().map(|mask| Some(mask.as_slice())));
        for (input, results) in
            weights.multiply(set, 2, &inputs, Routing::Masked(&mask_slices)).chunks(row_count).enumerate()
        {
            for (row, (&actual, expected)) in results.iter().zip(multiply_alone(0, input)).enumerate() {
                assert!(if masks[input][row / 32] == 0 { actual.is_nan() } else { actual == expected });
            }
        }
    }
}

#[test]
fn packing_preserves_every_byte() {
    let mut random = Random::new(5);
    for format in Format::ALL {
        let weights = Weights::from_bytes(&mut random, format, 1, None);
        for row in 0..weights.matrix.row_count {
            let mut stored = vec![0; weights.matrix.get_row_size()];
            weights.matrix.unpack_row(&weights.packed, row, &mut stored);
            assert_eq!(stored, weights.get_row(row));
        }
    }
}
