//! Validates and fingerprints a file before llama.cpp opens it.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

const SAMPLE_COUNT: u64 = 256;
const SAMPLE_BYTES: u64 = 1024;

/// The path for llama.cpp, and a hash of the length and of evenly spaced samples of the file, which distinguishes
/// fine-tunes of one model. Its I/O errors are also more specific than llama.cpp's.
pub fn inspect_file(path: &Path) -> io::Result<(CString, u64)> {
    // Opening a FIFO would block indefinitely.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other(if metadata.is_dir() { "it is a directory" } else { "it is not a regular file" }));
    }
    let (mut file, mut hasher, mut sample) = (File::open(path)?, Xxh3::with_seed(metadata.len()), Vec::new());
    for index in 0..SAMPLE_COUNT {
        file.seek(SeekFrom::Start(metadata.len() / SAMPLE_COUNT * index))?;
        sample.clear();
        Read::take(&mut file, SAMPLE_BYTES).read_to_end(&mut sample)?;
        hasher.update(&sample);
    }
    Ok((CString::new(path.as_os_str().as_encoded_bytes())?, hasher.digest()))
}
