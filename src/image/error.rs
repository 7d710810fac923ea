use std::path::PathBuf;

use crate::error::ErrorCode;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("is not a valid PNG, JPEG or WebP image: {0}")]
    Invalid(String),
    #[error("has {byte_count} bytes, and the limit is {max_bytes}; resize or compress it")]
    TooManyBytes { byte_count: u64, max_bytes: u64 },
    #[error("has {width}x{height} pixels, and the limit is {limit}; resize or crop it")]
    TooManyPixels { width: u32, height: u32, limit: String },
    #[error("cannot be read from {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: std::io::Error },
    #[error("is a URL, which is never fetched; pass its bytes or a data URL")]
    RemoteUrl,
    #[error(
        "is a path outside the load option image_directories; add its directory there, or pass bytes, a data URL or media_paths"
    )]
    PathNotAllowed,
}

impl ErrorCode for ImageError {
    fn code(&self) -> &'static str {
        match self {
            Self::Invalid(_) => "ERR_IMAGE_INVALID",
            Self::TooManyBytes { .. } | Self::TooManyPixels { .. } => "ERR_IMAGE_TOO_LARGE",
            Self::Unreadable { .. } => "ERR_IMAGE_UNREADABLE",
            Self::RemoteUrl | Self::PathNotAllowed => "ERR_IMAGE_NOT_ALLOWED",
        }
    }
}
