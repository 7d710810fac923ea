//! Rearrangements of the bits of ggml's blocks, after which the kernels need fewer instructions to read them.

use std::array;

use crate::kernels::panel::WordLayout;

const LOW_BITS: u32 = 0x0101_0101;

/// Moves the fifth bit of column `4i + b` to bit `i` of byte `b` of the first word, where one shift finds it.
pub const FIFTH_BITS: WordLayout = WordLayout {
    pack: |words| {
        words[0] = (0..8).map(|step| (((words[0] >> (4 * step) & 15) * 0x0020_4081) & LOW_BITS) << step).sum();
    },
    unpack: |words| {
        words[0] = (0..32).map(|column| (words[0] >> (8 * (column % 4) + column / 4) & 1) << column).sum();
    },
};

pub const K_FIELDS_PER_WORD: usize = 5;

/// The first three words of Q4_K and Q5_K hold sixteen 6-bit fields: eight scales, then eight minimums. Each word
/// gets five whole fields, and in its top two bits a third of the last field.
pub const K_SCALES: WordLayout = WordLayout {
    pack: |words| {
        let fields: [u32; 16] = array::from_fn(|index| {
            let (word, shift) = (index / 8, 8 * (index % 4));
            match index % 8 {
                0..4 => words[word] >> shift & 63,
                _ => words[2] >> (shift + 4 * word) & 15 | (words[word] >> (shift + 6) & 3) << 4,
            }
        });
        for (index, whole_fields) in fields.as_chunks::<K_FIELDS_PER_WORD>().0.iter().enumerate() {
            words[index] = whole_fields.iter().rfold(fields[15] >> (2 * index) & 3, |word, field| word << 6 | field);
        }
    },
    unpack: |words| {
        let fields: [u32; 16] = array::from_fn(|index| match index {
            15 => (0..3).map(|word| words[word] >> 30 << (2 * word)).sum(),
            _ => words[index / K_FIELDS_PER_WORD] >> (6 * (index % K_FIELDS_PER_WORD)) & 63,
        });
        words[..3].fill(0);
        for (index, field) in fields.into_iter().enumerate() {
            let (word, shift) = (index / 8, 8 * (index % 4));
            if index % 8 < 4 {
                words[word] |= field << shift;
            } else {
                words[2] |= (field & 15) << (shift + 4 * word);
                words[word] |= field >> 4 << (shift + 6);
            }
        }
    },
};

pub const Q6_K_QUANT_WORD_COUNT: usize = 48;

/// Every three words hold four steps of Q6_K. Three steps are the low six bits of the bytes. The top two bits are
/// chosen so that `extract_fourth_step` gives the fourth. The scales get a zero point of 128.
pub const Q6_K_STEPS: WordLayout = WordLayout {
    pack: |words| {
        let steps: [u32; 64] = array::from_fn(|index| {
            let [(low_word, low_shift), (high_word, high_shift)] = locate_q6_step(index);
            words[low_word] >> low_shift & (15 * LOW_BITS) | (words[high_word] >> high_shift & (3 * LOW_BITS)) << 4
        });
        let (quants, scales) = words.split_at_mut(Q6_K_QUANT_WORD_COUNT);
        for (triple, &[first, second, third, fourth]) in quants.as_chunks_mut().0.iter_mut().zip(steps.as_chunks().0) {
            let difference = extract_fourth_step([first, second, third]) ^ fourth;
            let get_top_bits = |shift: u32| difference << shift & (0xC0 * LOW_BITS);
            *triple = [first | get_top_bits(6), second | get_top_bits(4), third | get_top_bits(2)];
        }
        scales.iter_mut().for_each(|scales| *scales ^= 0x80 * LOW_BITS);
    },
    unpack: |words| {
        let (quants, scales) = words.split_at_mut(Q6_K_QUANT_WORD_COUNT);
        let triples = quants.as_chunks::<3>().0;
        let steps: [u32; 64] = array::from_fn(|index| match index % 4 {
            3 => extract_fourth_step(triples[index / 4]),
            word => triples[index / 4][word] & (63 * LOW_BITS),
        });
        quants.fill(0);
        for (index, step) in steps.into_iter().enumerate() {
            let [(low_word, low_shift), (high_word, high_shift)] = locate_q6_step(index);
            quants[low_word] |= (step & (15 * LOW_BITS)) << low_shift;
            quants[high_word] |= (step >> 4 & (3 * LOW_BITS)) << high_shift;
        }
        scales.iter_mut().for_each(|scales| *scales ^= 0x80 * LOW_BITS);
    },
};

/// The word and the shift at which ggml stores the low four bits of a step, and those of its high two bits.
#[inline(always)]
fn locate_q6_step(index: usize) -> [(usize, usize); 2] {
    let (half, group, step) = (index / 32, index / 8 % 4, index % 8);
    [(16 * half + 8 * (group % 2) + step, 4 * (group / 2)), (32 + 8 * half + step, 2 * group)]
}

fn extract_fourth_step([first, second, third]: [u32; 3]) -> u32 {
    (first >> 6 ^ second >> 4 ^ third >> 2) & (63 * LOW_BITS)
}
