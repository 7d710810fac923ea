//! The weight formats that have kernels.
#![allow(non_camel_case_types, reason = "the names are ggml's")]

mod blocks;
mod layouts;

use std::marker::PhantomData;

use super::encoding::{Encoding, GROUP_SIZE};
use super::matmul_f16::{BF16, F16, FloatKernel};
use super::matmul_int8::IntegerKernel;
use super::panel::{Block, IntegerBlock, PanelMatmul, pack_panel, unpack_row};
use super::simd::InstructionSet;
use blocks::*;

macro_rules! register_formats {
    (floats: $($float:ident = $float_id:literal),*; integers: $($integer:ident = $integer_id:literal),*;) => {
        register_formats!($($float = $float_id FloatKernel None,)* $($integer = $integer_id IntegerKernel Some($integer::ENCODING),)*);
    };
    ($($name:ident = $id:literal $kernel:ident $encoding:expr,)*) => {
        /// The discriminant is the format's type id in GGUF files.
        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum Format {
            $($name = $id,)*
        }

        impl Format {
            pub const ALL: [Self; [$($id),*].len()] = [$(Self::$name),*];

            /// The columns and the bytes of a block.
            pub(super) fn get_block_shape(self) -> (usize, usize) {
                match self { $(Self::$name => ($name::GROUP_COUNT * GROUP_SIZE, $name::SIZE),)* }
            }

            /// `None` for a float format, whose inputs are not quantized.
            pub(super) fn get_encoding(self) -> Option<Encoding> {
                match self { $(Self::$name => $encoding,)* }
            }

            pub(super) fn pack_panel(self, rows: &[u8], panel: &mut [u8]) {
                match self { $(Self::$name => pack_panel::<$name>(rows, panel),)* }
            }

            pub(super) fn unpack_row(self, panel: &[u8], row: usize, stored: &mut [u8]) {
                match self { $(Self::$name => unpack_row::<$name>(panel, row, stored),)* }
            }

            pub(super) fn multiply_panel(self, instructions: InstructionSet, matmul: PanelMatmul) {
                let instructions = instructions.select_for_batch(matmul.input_indices.len());
                match self { $(Self::$name => instructions.run($kernel(matmul, PhantomData::<$name>)),)* }
            }
        }
    };
}

register_formats! {
    floats: F16 = 1, BF16 = 30;
    integers: Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
        IQ4_NL = 20, IQ4_XS = 23, MXFP4 = 39;
}
