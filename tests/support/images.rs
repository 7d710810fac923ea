//! Generated image files.

use std::fmt::Write;
use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgb, RgbImage};
use serde_json::{Value, json};

use super::Random;

pub fn create_noise_image(width: u32, height: u32, seed: u64) -> RgbImage {
    let mut random = Random::new(seed);
    RgbImage::from_fn(width, height, |_, _| Rgb([(); 3].map(|()| random.next_in_range(0, 255) as u8)))
}

pub fn encode_image(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// A percent-encoded data URL of a PNG file.
pub fn create_data_url(image: RgbImage) -> String {
    let mut url = "data:image/png,".to_owned();
    encode_image(image, ImageFormat::Png).iter().for_each(|byte| write!(url, "%{byte:02X}").unwrap());
    url
}

/// A user message with an image part for each URL, and then the question.
pub fn create_image_messages(urls: &[&str], question: &str) -> Value {
    let images = urls.iter().map(|url| json!({ "type": "image_url", "image_url": { "url": url } }));
    let parts: Vec<_> = images.chain([json!({ "type": "text", "text": question })]).collect();
    json!([{ "role": "user", "content": parts }])
}
