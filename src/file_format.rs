//! The container of every file that users save: 16 magic bytes, the version (32 bits), the body's XXH3 hash
//! (64 bits), then the body. Numbers are little-endian.

use std::fs::File;
use std::io::{self, BufWriter, IntoInnerError, Read, Seek, SeekFrom, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use memmap2::MmapMut;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3Default;

use crate::error::ErrorCode;
use crate::huge_pages::{HUGE_PAGE_BYTES, map_huge_pages};

/// Small enough to stay in the L2 cache between a copy and its hash.
const CHUNK_BYTES: usize = 256 << 10;
const SYNC_INTERVAL_BYTES: usize = 2 << 20;

/// Anonymous memory. A mapping of the file could change after its hash was checked.
pub struct FileBody {
    memory: MmapMut,
    length: usize,
}

impl Deref for FileBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.length]
    }
}

#[derive(Debug)]
pub struct FileFormat {
    /// For error messages.
    pub name: &'static str,
    pub magic: &'static [u8; 16],
    /// The version that is written. Every version from 1 to this one is read.
    pub version: u32,
    pub io_code: &'static str,
    pub invalid_code: &'static str,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("the {} {} could not be {action}: {source}", format.name, path.display())]
    Io { format: &'static FileFormat, path: PathBuf, action: &'static str, source: io::Error },
    #[error("{} is not a usable {}: {problem}", path.display(), format.name)]
    Invalid { format: &'static FileFormat, path: PathBuf, problem: String },
}

impl ErrorCode for FileError {
    fn code(&self) -> &'static str {
        match self {
            Self::Io { format, .. } => format.io_code,
            Self::Invalid { format, .. } => format.invalid_code,
        }
    }
}

/// Opening a FIFO would block, and a rename would replace a device.
fn reject_special_file(path: &Path) -> io::Result<()> {
    if path.exists() && !path.is_file() { Err(io::Error::other("it is not a regular file")) } else { Ok(()) }
}

/// Hashes the body on its way to the file, and requests a sync after each `SYNC_INTERVAL_BYTES`.
struct BodyWriter<'a> {
    file: &'a File,
    hasher: Xxh3Default,
    unsynced_bytes: usize,
    sync_requests: SyncSender<()>,
}

impl Write for BodyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written_count = self.file.write(&bytes[..bytes.len().min(CHUNK_BYTES)])?;
        self.hasher.update(&bytes[..written_count]);
        self.unsynced_bytes += written_count;
        if self.unsynced_bytes >= SYNC_INTERVAL_BYTES {
            self.unsynced_bytes = 0;
            // This fails if a request is already queued, or if a sync has failed, which `write_synced` reports.
            _ = self.sync_requests.try_send(());
        }
        Ok(written_count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Appends the body's hash and the body, and returns once the file is on disk. A second thread syncs what has been
/// written so far, so that the disk works while the rest is copied.
fn write_synced(mut file: &File, write_body: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let hash_offset = file.stream_position()?;
    file.write_all(&0_u64.to_le_bytes())?;
    thread::scope(|scope| {
        let (sync_requests, receiver) = sync_channel(1);
        let sync_thread =
            thread::Builder::new().spawn_scoped(scope, move || receiver.iter().try_for_each(|()| file.sync_data()))?;
        let body_writer = BodyWriter { file, hasher: Xxh3Default::new(), unsynced_bytes: 0, sync_requests };
        let mut writer = BufWriter::with_capacity(CHUNK_BYTES, body_writer);
        write_body(&mut writer)?;
        let hash = writer.into_inner().map_err(IntoInnerError::into_error)?.hasher.digest();
        file.seek(SeekFrom::Start(hash_offset))?;
        file.write_all(&hash.to_le_bytes())?;
        file.sync_all()?;
        // The kernel reports a write error to only one of the syncs.
        sync_thread.join().expect("syncing does not panic")
    })
}

/// Reads the rest of the file, and hashes each chunk while it is in the CPU cache.
fn read_hashed(mut file: &File) -> io::Result<(FileBody, u64)> {
    let byte_count = file.metadata()?.len().saturating_sub(file.stream_position()?);
    let capacity = byte_count.next_multiple_of(HUGE_PAGE_BYTES as u64).try_into().map_err(io::Error::other)?;
    let (mut memory, length) = (map_huge_pages(capacity)?, byte_count as usize);
    let mut hasher = Xxh3Default::new();
    for chunk in memory[..length].chunks_mut(CHUNK_BYTES) {
        file.read_exact(chunk)?;
        hasher.update(chunk);
    }
    Ok((FileBody { memory, length }, hasher.digest()))
}

impl FileFormat {
    /// Replaces the file atomically, once the new one is on disk. Only its owner can read it.
    pub fn save(
        &'static self,
        path: &Path,
        write_body: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), FileError> {
        let write_file = || {
            // A rename would replace a symbolic link instead of its target.
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            reject_special_file(&path)?;
            let mut file = NamedTempFile::new_in(path.with_file_name(""))?;
            file.write_all(&[self.magic, &self.version.to_le_bytes()[..]].concat())?;
            write_synced(file.as_file(), write_body)?;
            // Freeing a large file's blocks is slow. An open handle defers that from the rename to its close.
            // On Windows, it could make the rename fail.
            let replaced_file = cfg!(unix).then(|| File::open(&path).ok()).flatten();
            file.persist(path)?;
            if let Some(replaced_file) = replaced_file {
                _ = thread::Builder::new().spawn(move || drop(replaced_file));
            }
            Ok(())
        };
        write_file().map_err(|source| FileError::Io { format: self, path: path.into(), action: "saved", source })
    }

    /// Returns the version and the body.
    pub fn load(&'static self, path: &Path) -> Result<(u32, FileBody), FileError> {
        let to_read_error = |source| FileError::Io { format: self, path: path.into(), action: "read", source };
        let mut file = reject_special_file(path).and_then(|()| File::open(path)).map_err(to_read_error)?;
        let mut read_bytes = |max_count: u64| {
            let mut bytes = Vec::new();
            Read::take(&mut file, max_count).read_to_end(&mut bytes).map(|_| bytes).map_err(to_read_error)
        };
        if read_bytes(self.magic.len() as u64)? != self.magic {
            return Err(self.create_invalid_error(path, "it lacks the magic bytes, so Tramline did not save it as one"));
        }
        let version = read_bytes(4)?.try_into().map_or(0, u32::from_le_bytes);
        if !(1..=self.version).contains(&version) {
            let problem = format!("its version is {version}, so it is damaged or a newer release wrote it");
            return Err(self.create_invalid_error(path, problem));
        }
        let expected_hash = read_bytes(8)?;
        let (body, hash) = read_hashed(&file).map_err(to_read_error)?;
        if expected_hash != hash.to_le_bytes() {
            return Err(self.create_invalid_error(path, "checksum mismatch, so it is damaged; save a new one"));
        }
        Ok((version, body))
    }

    pub fn create_invalid_error(&'static self, path: &Path, problem: impl Into<String>) -> FileError {
        FileError::Invalid { format: self, path: path.into(), problem: problem.into() }
    }
}
