//! Strided views of per-token, per-head vectors.

/// Rows by position and head. The width and the strides count elements of `T`.
#[derive(Clone, Copy)]
pub struct StridedRows<'a, T> {
    pub data: &'a [T],
    pub width: usize,
    pub position_count: usize,
    pub position_stride: usize,
    pub head_count: usize,
    pub head_stride: usize,
}

impl<'a, T> StridedRows<'a, T> {
    #[inline(always)]
    pub(super) fn get_row(&self, position: usize, head: usize) -> &'a [T] {
        &self.data[position * self.position_stride + head * self.head_stride..][..self.width]
    }
}
