//! Pictures as files.

use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits};

use crate::error::IoContext;
use crate::{Error, Result, Size};

/// A PNG, JPEG or WebP, told by its content, and turned upright as its EXIF says.
pub(super) fn read(path: &Path) -> Result<DynamicImage> {
    let reader = ImageReader::open(path).and_then(ImageReader::with_guessed_format).reading(path)?;
    let decode = || {
        let mut decoder = reader.into_decoder()?;
        Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok(image)
    };
    decode().map_err(|error: ImageError| {
        Error::Options(format!("{path:?} cannot be read as a picture: {error}. Give --image a PNG, JPEG or WebP of up to 512 MiB of pixels"))
    })
}

/// A PNG that records its settings under `parameters`, where other diffusion tools keep theirs.
pub(super) fn encode(size: Size, pixels: &[u8], parameters: String) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, size.width, size.height);
    encoder.set_color(match pixels.len() / (size.width as usize * size.height as usize) {
        1 => png::ColorType::Grayscale,
        2 => png::ColorType::GrayscaleAlpha,
        3 => png::ColorType::Rgb,
        _ => png::ColorType::Rgba,
    });
    let write = || {
        encoder.add_text_chunk("Software".into(), concat!("diffc ", env!("CARGO_PKG_VERSION")).into())?;
        encoder.add_itxt_chunk("parameters".into(), parameters)?;
        let mut writer = encoder.write_header()?;
        writer.write_image_data(pixels)?;
        writer.finish()
    };
    write().map_err(|error| Error::Internal(format!("a picture could not be encoded: {error}")))?;
    Ok(bytes)
}
