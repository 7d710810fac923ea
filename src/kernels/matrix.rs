//! A weight matrix, and its conversion between ggml's rows and panels.

use rayon::prelude::*;

use super::formats::Format;
use super::panel::PANEL_ROWS;

#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub format: Format,
    pub row_count: usize,
    pub column_count: usize,
}

impl Matrix {
    /// `None` if the kernels lack the type, or a row is not a whole number of blocks.
    pub fn new(ggml_type: u32, row_count: usize, column_count: usize) -> Option<Self> {
        let format = Format::ALL.into_iter().find(|&format| format as u32 == ggml_type)?;
        column_count.is_multiple_of(format.get_block_shape().0).then_some(Self { format, row_count, column_count })
    }

    /// In bytes, as ggml stores a row.
    pub fn get_row_size(self) -> usize {
        let (column_count, size) = self.format.get_block_shape();
        self.column_count / column_count * size
    }

    pub fn get_packed_size(self) -> usize {
        self.count_panels() * self.get_panel_size()
    }

    pub(super) fn count_panels(self) -> usize {
        self.row_count.div_ceil(PANEL_ROWS)
    }

    pub(super) fn get_panel_size(self) -> usize {
        PANEL_ROWS * self.get_row_size()
    }

    /// `buffer` has the packed size of a stack of these matrices, and starts with their rows in ggml's layout.
    pub fn pack_in_place(self, buffer: &mut [u8]) {
        let (stored_size, packed_size) = (self.row_count * self.get_row_size(), self.get_packed_size());
        for index in (0..buffer.len() / packed_size).rev().filter(|_| stored_size < packed_size) {
            buffer.copy_within(index * stored_size..(index + 1) * stored_size, index * packed_size);
            buffer[index * packed_size..][stored_size..packed_size].fill(0);
        }
        buffer.par_chunks_mut(self.get_panel_size()).for_each_init(Vec::new, |rows, panel| {
            panel[..].clone_into(rows);
            self.format.pack_panel(rows, panel);
        });
    }

    /// Writes one row as ggml stores it.
    pub fn unpack_row(self, packed: &[u8], row: usize, stored: &mut [u8]) {
        let panel = &packed[row / PANEL_ROWS * self.get_panel_size()..][..self.get_panel_size()];
        self.format.unpack_row(panel, row % PANEL_ROWS, stored);
    }
}
