//! Anonymous memory for large buffers. With 4 KiB pages, page faults take several times as long as filling it.

use std::io;

use memmap2::MmapMut;

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

pub fn map_huge_pages(byte_count: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(byte_count)?;
    // Huge pages only improve speed, so a failed `madvise` is ignored.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
