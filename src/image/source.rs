//! The location of an image file's bytes, and which locations a message may name.

use std::io;
use std::path::{Component, Path, PathBuf, absolute};

use data_url::DataUrl;

use super::ImageError;

const MAX_FILE_BYTES: u64 = 32 << 20;

pub enum ImageSource<'a> {
    DataUrl(&'a str),
    File(PathBuf),
}

impl<'a> ImageSource<'a> {
    /// `text` is a data URL or a path. The facade has converted any `file:` URL to a path.
    pub fn parse(text: &'a str) -> Result<Self, ImageError> {
        if text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
            return Ok(Self::DataUrl(text));
        }
        if text.contains("://") { Err(ImageError::RemoteUrl) } else { Ok(Self::File(text.into())) }
    }

    pub fn read_bytes(&self) -> Result<Vec<u8>, ImageError> {
        match self {
            Self::DataUrl(url) => {
                check_byte_count(url.split_once(',').map_or(0, |(_, base64)| base64.len() / 4 * 3) as u64)?;
                let url = DataUrl::process(url).map_err(|error| ImageError::Invalid(error.to_string()))?;
                Ok(url.decode_to_vec().map_err(|error| ImageError::Invalid(format!("invalid base64: {error}")))?.0)
            }
            Self::File(path) => {
                let to_error = |source| ImageError::Unreadable { path: path.clone(), source };
                let metadata = path.metadata().map_err(to_error)?;
                // A FIFO would block, and a device may never end.
                if !metadata.is_file() {
                    return Err(to_error(io::Error::other("it is not a regular file")));
                }
                check_byte_count(metadata.len())?;
                std::fs::read(path).map_err(to_error)
            }
        }
    }
}

fn check_byte_count(byte_count: u64) -> Result<(), ImageError> {
    // The margin covers the padding of base64.
    match byte_count > MAX_FILE_BYTES + 2 {
        true => Err(ImageError::TooManyBytes { byte_count, max_bytes: MAX_FILE_BYTES }),
        false => Ok(()),
    }
}

/// The directories whose files a message may name, each both as given and with its links resolved.
#[derive(Default)]
pub struct AllowedDirectories(Vec<PathBuf>);

impl AllowedDirectories {
    pub fn new(directories: &[PathBuf]) -> Self {
        Self(directories.iter().flat_map(|path| [absolute(path), path.canonicalize()]).flatten().collect())
    }

    /// Parses the URL of a message's image part. A path outside the directories is refused without file system access.
    pub fn resolve_source<'a>(&self, url: &'a str) -> Result<ImageSource<'a>, ImageError> {
        let path = match ImageSource::parse(url)? {
            ImageSource::File(path) => absolute(path).map_err(|_| ImageError::PathNotAllowed)?,
            source => return Ok(source),
        };
        if !self.contains(&path) {
            return Err(ImageError::PathNotAllowed);
        }
        let target = path.canonicalize().map_err(|source| ImageError::Unreadable { path, source })?;
        if self.contains(&target) { Ok(ImageSource::File(target)) } else { Err(ImageError::PathNotAllowed) }
    }

    fn contains(&self, path: &Path) -> bool {
        let is_below = |relative: &Path| relative.components().all(|part| part != Component::ParentDir);
        self.0.iter().any(|directory| path.strip_prefix(directory).is_ok_and(is_below))
    }
}
