//! Pictures as files.

mod jpeg;
mod mask;
mod recorded;
mod reference;

use std::borrow::Cow;
use std::fs;
use std::io::{Cursor, ErrorKind};
use std::path::Path;

use diffc_runtime::Preview;
use image::imageops::FilterType;
use image::{
    ColorType, DynamicImage, GenericImageView, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits,
};

pub(super) use self::mask::mask_bytes;
pub(super) use self::recorded::{encode, format_of, is_picture, record};
pub(super) use self::reference::fit_reference;
use super::output;
use crate::error::IoContext;
use crate::{Failure, Result, Size};

/// Room for a photograph of 200 megapixels.
const MAX_DECODED_BYTES: u64 = 1 << 30;

const CUT: &str = "the file ends before the picture does";

/// A PNG, JPEG or WebP, told by its content, and turned upright as its EXIF says.
pub(super) fn read(path: &Path) -> Result<DynamicImage> {
    let mut reader = ImageReader::open(path).and_then(ImageReader::with_guessed_format).reading(path)?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits.clone());

    let refusal = |problem: &str, advice: &str| {
        Failure::options(format!("{path:?} cannot be read as a picture: {problem}. {advice}"))
    };
    let damaged = |problem: &str| refusal(problem, "It is cut short or damaged; copy or save it again");

    // These two decoders make up the pixels that a file lacks, and report nothing.
    let fault = match reader.format() {
        Some(ImageFormat::Jpeg) => jpeg::fault(&fs::read(path).reading(path)?),
        Some(ImageFormat::WebP) => webp_fault(&fs::read(path).reading(path)?),
        _ => None,
    };
    if let Some(fault) = fault {
        return Err(damaged(fault));
    }

    let decode = || {
        let mut decoder = reader.into_decoder()?;
        limits.reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok(image)
    };
    decode().map_err(|error: ImageError| match error {
        ImageError::Limits(_) => refusal(
            &format!("its pixels take more than the limit of {} GiB", MAX_DECODED_BYTES >> 30),
            "Scale it down",
        ),
        ImageError::IoError(cause) if cause.kind() == ErrorKind::UnexpectedEof => damaged(CUT),
        ImageError::Decoding(cause) => damaged(&cause.to_string()),
        _ => refusal(&error.to_string(), "Give a PNG, JPEG or WebP"),
    })
}

/// A WebP's header states how many bytes follow its first eight.
fn webp_fault(bytes: &[u8]) -> Option<&'static str> {
    let Some(&[a, b, c, d]) = bytes.get(4..8) else { return Some(CUT) };
    let stated_bytes = 8 + u64::from(u32::from_le_bytes([a, b, c, d]));
    if (bytes.len() as u64) < stated_bytes { Some(CUT) } else { None }
}

/// The image's bytes, with 1 to 4 in a pixel. As in diffusers, alpha is dropped unless it is a channel.
pub(super) fn bytes(image: &DynamicImage, channels: usize) -> Vec<u8> {
    match channels {
        1 => image.to_luma8().into_raw(),
        2 => image.to_luma_alpha8().into_raw(),
        3 => image.to_rgb8().into_raw(),
        _ => image.to_rgba8().into_raw(),
    }
}

pub(super) fn is_transparent(image: &DynamicImage) -> bool {
    image.color().has_alpha() && image.pixels().any(|(_, _, colour)| colour[3] < u8::MAX)
}

/// A step's preview as a PNG.
pub(super) fn encode_preview(Preview { width, height, channels, pixels, .. }: Preview) -> Result<Vec<u8>> {
    let colour = [ColorType::L8, ColorType::La8, ColorType::Rgb8, ColorType::Rgba8][channels - 1];
    let mut file = Cursor::new(Vec::new());
    image::write_buffer_with_format(&mut file, &pixels, width, height, colour, ImageFormat::Png)
        .map_err(|error| Failure::output(format!("a preview cannot be encoded: {error}")))?;
    Ok(file.into_inner())
}

/// The image at a size. `what` names it in the note, if it has another.
pub(super) fn resized<'a>(image: &'a DynamicImage, size: Size, what: &str) -> Cow<'a, DynamicImage> {
    let own = Size { width: image.width(), height: image.height() };
    if own == size {
        return Cow::Borrowed(image);
    }
    output::note(&format!("note: the {what} is resized from {own} to {size}"));
    Cow::Owned(image.resize_exact(size.width, size.height, FilterType::Lanczos3))
}
