//! The quantizations that a conversion can write.

use std::ffi::CString;
use std::io;
use std::path::Path;
use std::str::FromStr;

use llama_cpp_sys_2 as sys;

use super::ConvertError;
use crate::llama::{init, log};

/// The buffer size of llama.cpp's quantizer.
const QUANTIZER_BUFFER_BYTES: usize = 256 << 20;

const QUANTS: [(&str, sys::llama_ftype); 11] = [
    ("f16", sys::LLAMA_FTYPE_MOSTLY_F16),
    ("q8_0", sys::LLAMA_FTYPE_MOSTLY_Q8_0),
    ("q6_k", sys::LLAMA_FTYPE_MOSTLY_Q6_K),
    ("q5_k_m", sys::LLAMA_FTYPE_MOSTLY_Q5_K_M),
    ("q5_k_s", sys::LLAMA_FTYPE_MOSTLY_Q5_K_S),
    ("q5_0", sys::LLAMA_FTYPE_MOSTLY_Q5_0),
    ("q4_k_m", sys::LLAMA_FTYPE_MOSTLY_Q4_K_M),
    ("q4_k_s", sys::LLAMA_FTYPE_MOSTLY_Q4_K_S),
    ("q4_0", sys::LLAMA_FTYPE_MOSTLY_Q4_0),
    ("q3_k_m", sys::LLAMA_FTYPE_MOSTLY_Q3_K_M),
    ("q2_k", sys::LLAMA_FTYPE_MOSTLY_Q2_K),
];

#[derive(Clone, Copy, PartialEq)]
pub struct Quant(sys::llama_ftype);

impl FromStr for Quant {
    type Err = ConvertError;

    fn from_str(given: &str) -> Result<Self, ConvertError> {
        let found = QUANTS.iter().find(|(name, _)| name.eq_ignore_ascii_case(given));
        found.map(|quant| Self(quant.1)).ok_or_else(|| ConvertError::UnknownQuant {
            given: given.into(),
            known: QUANTS.map(|(name, _)| name).join(", "),
        })
    }
}

impl Quant {
    pub const F16: Self = Self(sys::LLAMA_FTYPE_MOSTLY_F16);
    pub const Q8_0: Self = Self(sys::LLAMA_FTYPE_MOSTLY_Q8_0);

    pub fn get_name(self) -> &'static str {
        QUANTS.iter().find(|(_, file_type)| *file_type == self.0).map_or("", |(name, _)| name)
    }

    /// The type that is written directly from the checkpoint. Any other is then quantized from an f16 file.
    pub fn get_first_pass(self) -> Self {
        if self == Self::Q8_0 { self } else { Self::F16 }
    }

    /// The value of `general.file_type`.
    pub fn get_file_type(self) -> u32 {
        self.0 as _
    }

    /// Lets llama.cpp choose a type for each tensor.
    pub fn quantize_file(self, from: &Path, to: &Path) -> io::Result<()> {
        let [from, to] = [from, to].map(|path| CString::new(path.as_os_str().as_encoded_bytes()));
        let (from, to) = (from?, to?);
        init();
        // SAFETY: the paths end in NUL and outlive the call, which catches its own exceptions.
        let succeeded = || unsafe {
            let mut params = sys::llama_model_quantize_default_params();
            params.ftype = self.0;
            params.max_buf_size = QUANTIZER_BUFFER_BYTES;
            sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params) == 0
        };
        log::capture_error_log(|| succeeded().then_some(())).map_err(io::Error::other)
    }
}
