//! Batch-invariant CPU kernels, with which a forward pass over a few tokens costs about as much as one over one token.
//!
//! Every kernel sums each output in a fixed order, so a token's result does not depend on its batch.
#![allow(unsafe_code)]

mod activations;
mod attention;
mod cache_block;
mod convolution;
mod delta_net;
mod encoding;
mod formats;
mod gelu;
mod matmul;
mod matmul_f16;
mod matmul_int8;
mod matrix;
mod output;
mod panel;
mod routing;
mod simd;
mod softmax;
mod span;
mod strided_rows;
mod worker;

pub use attention::Attention;
pub use cache_block::{CacheFormat, CacheRows};
pub use convolution::{ConvolutionLog, ConvolutionShape};
pub use delta_net::{DeltaNetInputs, DeltaNetState, run_delta_net};
pub use formats::Format;
pub use gelu::Gelu;
pub use matmul::Matmul;
pub use matrix::Matrix;
pub use output::Output;
pub use routing::{ContentId, Routing};
pub use simd::InstructionSet;
pub use span::AttentionSpan;
pub use strided_rows::StridedRows;
pub use worker::{Worker, WorkerGroup};

/// What one task logged of a sequence's last tokens, so that they can be rolled back.
pub type UpdateLog = parking_lot::Mutex<Vec<f32>>;
