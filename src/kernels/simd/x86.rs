use std::arch::asm;
use std::arch::x86_64::*;

use super::{InputSteps, Kernel, Simd, Square, intrinsics, transpose_by_zip};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Level {
    Avx512Vnni(Avx512<true>),
    AvxVnni(Avx2<true>),
    Avx512(Avx512<false>),
    Avx2(Avx2<false>),
}

impl Level {
    pub fn detect() -> impl Iterator<Item = Self> {
        use std::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512vl");
        let levels = [
            (avx512 && has!("avx512vnni")).then_some(Self::Avx512Vnni(Avx512(()))),
            has!("avxvnni").then_some(Self::AvxVnni(Avx2(()))),
            avx512.then_some(Self::Avx512(Avx512(()))),
            Some(Self::Avx2(Avx2(()))),
        ];
        levels.into_iter().flatten().filter(move |_| avx2)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Vnni(_) => "avx512-vnni",
            Self::AvxVnni(_) => "avx-vnni",
            Self::Avx512(_) => "avx512",
            Self::Avx2(_) => "avx2",
        }
    }

    pub fn select_for_batch(self, _input_count: usize) -> Self {
        self
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        fn avx512_vnni(kernel: impl Kernel, simd: Avx512<true>) {
            kernel.run::<_, 2, 4, 4>(simd);
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn avx_vnni(kernel: impl Kernel, simd: Avx2<true>) {
            kernel.run::<_, 4, 2, 2>(simd);
        }
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl")]
        fn avx512(kernel: impl Kernel, simd: Avx512<false>) {
            kernel.run::<_, 2, 4, 4>(simd);
        }
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2(kernel: impl Kernel, simd: Avx2<false>) {
            kernel.run::<_, 4, 2, 2>(simd);
        }
        // SAFETY: only `detect` makes a level, after finding the features that its function enables.
        unsafe {
            match self {
                Self::Avx512Vnni(simd) => avx512_vnni(kernel, simd),
                Self::AvxVnni(simd) => avx_vnni(kernel, simd),
                Self::Avx512(simd) => avx512(kernel, simd),
                Self::Avx2(simd) => avx2(kernel, simd),
            }
        }
    }
}

/// Defines an optimization barrier. Without it the compiler reassociates a tile's additions, and spills the products.
macro_rules! define_barrier {
    ($name:ident, $type:ty, $register_class:ident, $feature:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut value: $type) -> $type {
            // SAFETY: it emits no instruction.
            unsafe { asm!("/* {0} */", inout($register_class) value, options(nomem, nostack, preserves_flags)) };
            value
        }
    };
}

define_barrier!(pin_ymm, __m256i, ymm_reg, "avx2");
define_barrier!(pin_zmm, __m512i, zmm_reg, "avx512f");

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Int = __m512i;
    type Float = __m512;
    const LANES: usize = 16;
    const IS_NARROW: bool = !VNNI;

    intrinsics! {
        fn load_int(source: &[u8]) -> __m512i = _mm512_loadu_si512(source[..64].as_ptr().cast());
        fn load_u8(source: &[u8]) -> __m512i = _mm512_cvtepu8_epi32(_mm_loadu_si128(source[..16].as_ptr().cast()));
        fn load_u16(source: &[u8]) -> __m512i = _mm512_cvtepu16_epi32(_mm256_loadu_si256(source[..32].as_ptr().cast()));
        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shift_left(a: __m512i, count: usize) -> __m512i = _mm512_sllv_epi32(a, _mm512_set1_epi32(count as i32));
        fn shift_right(a: __m512i, count: usize) -> __m512i = _mm512_srlv_epi32(a, _mm512_set1_epi32(count as i32));
        fn look_up(table: &[u8; 16], indices: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices);
        fn dot(sum: __m512i, weights: __m512i, inputs: &InputSteps, step: usize) -> __m512i = {
            let inputs = _mm512_set1_epi32(bytemuck::cast(inputs[step]));
            if VNNI {
                _mm512_dpbusd_epi32(sum, weights, inputs)
            } else {
                pin_zmm(_mm512_add_epi16(sum, _mm512_maddubs_epi16(weights, inputs)))
            }
        };
        fn add_widened(sum: __m512i, products: __m512i, multipliers: __m512i) -> __m512i =
            if VNNI { products } else { _mm512_add_epi32(sum, _mm512_madd_epi16(products, multipliers)) };

        fn load(source: &[f32]) -> __m512 = _mm512_loadu_ps(source[..16].as_ptr());
        fn load_f16(source: &[u8]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(source[..32].as_ptr().cast()));
        fn store(destination: &mut [f32], a: __m512) = _mm512_storeu_ps(destination[..16].as_mut_ptr(), a);
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn convert_to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn convert_to_int(a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
        fn cast_to_int(a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn cast_to_float(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn reduce_max(a: __m512) -> f32 = _mm512_reduce_max_ps(a);
        fn transpose(square: Square<Self>) -> Square<Self> = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            transpose_by_zip!(square, 16, |a, b| (_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)))
        };
        fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Int = __m256i;
    type Float = __m256;
    const LANES: usize = 8;
    const IS_NARROW: bool = !VNNI;

    intrinsics! {
        fn load_int(source: &[u8]) -> __m256i = _mm256_loadu_si256(source[..32].as_ptr().cast());
        fn load_u8(source: &[u8]) -> __m256i = _mm256_cvtepu8_epi32(_mm_loadl_epi64(source[..8].as_ptr().cast()));
        fn load_u16(source: &[u8]) -> __m256i = _mm256_cvtepu16_epi32(_mm_loadu_si128(source[..16].as_ptr().cast()));
        fn splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn shift_left(a: __m256i, count: usize) -> __m256i = _mm256_sllv_epi32(a, _mm256_set1_epi32(count as i32));
        fn shift_right(a: __m256i, count: usize) -> __m256i = _mm256_srlv_epi32(a, _mm256_set1_epi32(count as i32));
        fn look_up(table: &[u8; 16], indices: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices);
        fn dot(sum: __m256i, weights: __m256i, inputs: &InputSteps, step: usize) -> __m256i = {
            let inputs = _mm256_set1_epi32(bytemuck::cast(inputs[step]));
            if VNNI {
                _mm256_dpbusd_avx_epi32(sum, weights, inputs)
            } else {
                pin_ymm(_mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, inputs)))
            }
        };
        fn add_widened(sum: __m256i, products: __m256i, multipliers: __m256i) -> __m256i =
            if VNNI { products } else { _mm256_add_epi32(sum, _mm256_madd_epi16(products, multipliers)) };

        fn load(source: &[f32]) -> __m256 = _mm256_loadu_ps(source[..8].as_ptr());
        fn load_f16(source: &[u8]) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(source[..16].as_ptr().cast()));
        fn store(destination: &mut [f32], a: __m256) = _mm256_storeu_ps(destination[..8].as_mut_ptr(), a);
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn convert_to_float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn convert_to_int(a: __m256) -> __m256i = _mm256_cvtps_epi32(a);
        fn cast_to_int(a: __m256) -> __m256i = _mm256_castps_si256(a);
        fn cast_to_float(a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn reduce_max(a: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
        // Shuffles within 128-bit halves are faster, so only the last of the three rounds crosses them.
        fn transpose(square: Square<Self>) -> Square<Self> = {
            let mut result = square;
            let mut halves = [[square[0], square[1], square[2], square[3]], [square[4], square[5], square[6], square[7]]];
            for half in &mut halves {
                let rows = *half;
                *half = transpose_by_zip!(rows, 4, |a, b| (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)));
            }
            for index in 0..4 {
                result[index] = _mm256_permute2f128_ps::<0x20>(halves[0][index], halves[1][index]);
                result[index + 4] = _mm256_permute2f128_ps::<0x31>(halves[0][index], halves[1][index]);
            }
            result
        };
        fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}
