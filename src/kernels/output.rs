//! A buffer that several threads write at once.

use std::marker::PhantomData;

/// An operation's result, of which each task writes a disjoint range.
#[derive(Clone, Copy)]
pub struct Output<'a, T = f32> {
    start: *mut T,
    len: usize,
    lifetime: PhantomData<&'a mut [T]>,
}

impl<'a, T: Copy> Output<'a, T> {
    /// # Safety
    /// The range is writable and disjoint from the operation's inputs, and only the operation accesses it while it runs.
    pub unsafe fn new(start: *mut T, len: usize) -> Self {
        Self { start, len, lifetime: PhantomData }
    }

    pub fn slice(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len);
        Self { start: self.start.wrapping_add(start), len, lifetime: PhantomData }
    }

    /// # Safety
    /// The elements are initialized, and nothing writes them while the result is used.
    #[inline(always)]
    pub(super) unsafe fn read(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: `slice` checks the range, and the caller guarantees the rest.
        unsafe { std::slice::from_raw_parts(self.slice(start, len).start, len) }
    }

    /// # Safety
    /// No other task accesses the same elements.
    #[inline(always)]
    pub unsafe fn write(self, start: usize, values: &[T]) {
        assert!(start + values.len() <= self.len);
        // SAFETY: the range was just checked, and the caller has exclusive access to it.
        unsafe { self.start.add(start).copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }
}
