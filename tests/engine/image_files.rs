//! Decoding image files as cameras, scanners and screenshot tools write them.

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage, imageops};
use tramline::error::ErrorCode;
use tramline::image::{ImageSource, decode_image};

use crate::support::images::{create_noise_image, encode_image};

/// A TIFF header and one entry. What follows it stands for a thumbnail, which has an end marker.
fn create_exif(orientation: u8) -> Vec<u8> {
    [b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0", &[orientation, 0, 0, 0, 0, 0, 0, 0][..], b"\xFF\xD8\xFF\xD9"]
        .concat()
}

fn encode_jpeg(image: &RgbImage, orientation: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new(&mut bytes);
    encoder.set_exif_metadata(create_exif(orientation)).unwrap();
    encoder.write_image(image, image.width(), image.height(), image::ExtendedColorType::Rgb8).unwrap();
    bytes
}

#[test]
fn exif_orientation_is_applied_and_a_trailer_is_ignored() {
    let image = create_noise_image(24, 16, 1);
    let upright = decode_image(&encode_jpeg(&image, 1)).unwrap();
    for (orientation, expected) in [
        (2, imageops::flip_horizontal(&upright)),
        (3, imageops::rotate180(&upright)),
        (6, imageops::rotate90(&upright)),
        (8, imageops::rotate270(&upright)),
    ] {
        assert_eq!(
            decode_image(&[encode_jpeg(&image, orientation), b"motion photo".into()].concat()).unwrap(),
            expected
        );
    }
}

#[test]
fn every_lossless_encoding_gives_the_same_pixels_and_transparency_is_white() {
    let gray = DynamicImage::from(DynamicImage::from(create_noise_image(9, 7, 1)).into_luma8());
    let files = [
        encode_image(gray.clone(), ImageFormat::Png),
        encode_image(gray.to_luma_alpha8(), ImageFormat::Png),
        encode_image(gray.to_rgb16(), ImageFormat::Png),
        encode_image(gray.to_rgba8(), ImageFormat::WebP),
    ];
    files.iter().for_each(|bytes| assert_eq!(decode_image(bytes).unwrap(), gray.to_rgb8()));

    let transparent = RgbaImage::from_fn(3, 1, |x, _| Rgba([0, 0, 0, [0, 128, 255][x as usize]]));
    let expected = RgbImage::from_fn(3, 1, |x, _| Rgb([[255, 127, 0][x as usize]; 3]));
    assert_eq!(decode_image(&encode_image(transparent, ImageFormat::Png)).unwrap(), expected);
}

#[test]
fn a_truncated_file_is_refused() {
    let image = create_noise_image(32, 32, 1);
    for bytes in
        [encode_jpeg(&image, 1), encode_image(image.clone(), ImageFormat::Png), encode_image(image, ImageFormat::WebP)]
    {
        // A PNG's last 20 bytes are checksums and its end chunk.
        for length in (0..bytes.len() - 20).step_by(7) {
            assert_eq!(
                decode_image(&bytes[..length]).map(drop).unwrap_err().code(),
                "ERR_IMAGE_INVALID",
                "{length} bytes"
            );
        }
    }
}

#[test]
fn an_image_past_a_limit_is_refused_from_its_header() {
    let bytes = encode_jpeg(&create_noise_image(8, 8, 1), 1);
    let size_offset = bytes.windows(2).position(|marker| marker == [0xFF, 0xC0]).unwrap() + 5;
    for (height, width, limit) in
        [(9000_u16, 9000_u16, "64000000 in total"), (300, 40_000, "on a side"), (1, 201, "aspect ratio")]
    {
        let mut bytes = bytes.clone();
        bytes[size_offset..][..4].copy_from_slice(&[height.to_be_bytes(), width.to_be_bytes()].concat());
        let error = decode_image(&bytes).unwrap_err();
        assert!(error.code() == "ERR_IMAGE_TOO_LARGE" && error.to_string().contains(limit), "{error}");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 36).unwrap();
    let url = format!("data:image/png;base64,{}", "A".repeat(45 << 20));
    for source in [ImageSource::File(file.path().into()), ImageSource::DataUrl(&url)] {
        assert_eq!(source.read_bytes().map(drop).unwrap_err().code(), "ERR_IMAGE_TOO_LARGE");
    }
}
