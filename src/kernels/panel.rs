//! The packed layout of weights. A panel is 32 rows, interleaved so that one vector load reads the same field of
//! several rows. Packing changes no value and, except for padding the last panel, no size.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::activations::InputGroup;
use super::encoding::{Encoding, STEP_COUNT};
use super::simd::Simd;

/// It equals the bits in a word of a token mask.
pub const PANEL_ROWS: usize = 32;
const MAX_BLOCK_WORDS: usize = 64;

/// A ggml block is some scalar fields and some 32-bit words. A panel stores each of them for all its rows in turn.
pub trait Block {
    const SIZE: usize;
    const GROUP_COUNT: usize;
    /// The bytes of the scalar fields, at the start or the end of the block.
    const SCALARS: Range<usize>;
    const SCALAR_SIZE: usize = 2;
    const WORDS: Range<usize> =
        if Self::SCALARS.start == 0 { Self::SCALARS.end..Self::SIZE } else { 0..Self::SCALARS.start };
    const LAYOUT: WordLayout = WordLayout { pack: |_| (), unpack: |_| () };
}

/// Converts the words of one block from ggml's layout to a panel's, and back.
pub struct WordLayout {
    pub pack: fn(&mut [u32]),
    pub unpack: fn(&mut [u32]),
}

/// A block of scaled integers.
pub trait IntegerBlock: Block {
    const ENCODING: Encoding;
    const HAS_BIAS: bool = false;

    fn unpack_group<S: Simd>(reader: BlockReader<S>, group: usize) -> WeightGroup<S>;
}

/// One group of columns for one vector of rows. A weight is `scale * (quant - zero_point) + bias`.
#[derive(Clone, Copy)]
pub struct WeightGroup<S: Simd> {
    /// Lane `r` of `quants[i]` holds columns `4i..4i + 4` of row `r`.
    pub quants: [S::Int; STEP_COUNT],
    pub scales: [S::Float; 2],
    pub biases: [S::Float; 2],
}

/// Reads one vector of rows from a packed block.
#[derive(Clone, Copy)]
pub struct BlockReader<'a, S> {
    pub simd: S,
    words: &'a [u8],
    scalars: &'a [u8],
}

impl<'a, S: Simd> BlockReader<'a, S> {
    #[inline(always)]
    pub fn new<B: Block>(simd: S, block: &'a [u8], first_row: usize) -> Self {
        let (words, scalars) = block.split_at(B::WORDS.len() * PANEL_ROWS);
        Self { simd, words: &words[4 * first_row..], scalars: &scalars[B::SCALAR_SIZE * first_row..] }
    }

    #[inline(always)]
    pub fn read_f16(self, index: usize) -> S::Float {
        self.simd.load_f16(&self.scalars[2 * PANEL_ROWS * index..])
    }

    #[inline(always)]
    pub fn read_u16(self, index: usize) -> S::Int {
        self.simd.load_u16(&self.scalars[2 * PANEL_ROWS * index..])
    }

    #[inline(always)]
    pub fn read_u8(self) -> S::Int {
        self.simd.load_u8(self.scalars)
    }

    /// `word >> shift & mask`.
    #[inline(always)]
    pub fn read_bits(self, word: usize, shift: usize, mask: i32) -> S::Int {
        let simd = self.simd;
        simd.and(simd.shift_right(simd.load_int(&self.words[4 * PANEL_ROWS * word..]), shift), simd.splat_int(mask))
    }
}

/// One input row's results for the rows of a panel.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Sums(pub [f32; PANEL_ROWS]);

/// One panel of weights times some input rows.
pub struct PanelMatmul<'a> {
    pub panel: &'a [u8],
    pub inputs: &'a [&'a [f32]],
    /// The quantized inputs, indexed by group and then row. Only integer formats have them.
    pub groups: &'a [InputGroup],
    pub row_scales: &'a [f32],
    /// The input rows to multiply, each into the matching element of `sums`, which is initially zero.
    pub input_indices: &'a [u32],
    pub sums: &'a mut [Sums],
}

/// `rows` holds `PANEL_ROWS` rows in ggml's layout.
pub fn pack_panel<B: Block>(rows: &[u8], panel: &mut [u8]) {
    let row_size = panel.len() / PANEL_ROWS;
    let block_words = &mut [0; MAX_BLOCK_WORDS][..B::WORDS.len() / 4];
    for (block_index, packed) in panel.chunks_exact_mut(PANEL_ROWS * B::SIZE).enumerate() {
        let (words, scalars) = packed.split_at_mut(PANEL_ROWS * B::WORDS.len());
        let words = words.as_chunks_mut::<4>().0;
        for (row, stored) in rows.chunks_exact(row_size).take(PANEL_ROWS).enumerate() {
            let stored = &stored[block_index * B::SIZE..][..B::SIZE];
            cast_slice_mut(block_words).copy_from_slice(&stored[B::WORDS]);
            (B::LAYOUT.pack)(block_words);
            for (index, word) in block_words.iter().enumerate() {
                words[index * PANEL_ROWS + row] = word.to_le_bytes();
            }
            for (index, scalar) in stored[B::SCALARS].chunks_exact(B::SCALAR_SIZE).enumerate() {
                scalars[(index * PANEL_ROWS + row) * B::SCALAR_SIZE..][..B::SCALAR_SIZE].copy_from_slice(scalar);
            }
        }
    }
}

/// Writes one row of a panel in ggml's layout.
pub fn unpack_row<B: Block>(panel: &[u8], row: usize, stored: &mut [u8]) {
    let block_words = &mut [0; MAX_BLOCK_WORDS][..B::WORDS.len() / 4];
    for (packed, stored) in panel.chunks_exact(PANEL_ROWS * B::SIZE).zip(stored.chunks_exact_mut(B::SIZE)) {
        let (words, scalars) = packed.split_at(PANEL_ROWS * B::WORDS.len());
        for (index, word) in block_words.iter_mut().enumerate() {
            *word = u32::from_le_bytes(words.as_chunks().0[index * PANEL_ROWS + row]);
        }
        (B::LAYOUT.unpack)(block_words);
        stored[B::WORDS].copy_from_slice(cast_slice(block_words));
        for (index, scalar) in stored[B::SCALARS].chunks_exact_mut(B::SCALAR_SIZE).enumerate() {
            scalar.copy_from_slice(&scalars[(index * PANEL_ROWS + row) * B::SCALAR_SIZE..][..B::SCALAR_SIZE]);
        }
    }
}
