//! Pictures with the record of their settings, where other diffusion tools keep theirs: in a PNG's text `parameters`,
//! or in the EXIF `UserComment` of a JPEG or a WebP.

use std::error::Error;
use std::fs::File;
use std::io::{BufReader, Cursor};
use std::path::Path;

use diffc_runtime::Picture;
use exif::{Field, In, Tag, Value};
use image::codecs::jpeg::JpegEncoder;
use image::codecs::webp::WebPEncoder;
use image::{ExtendedColorType, ImageEncoder, ImageFormat, ImageReader};

use crate::cli::output;
use crate::cli::record::Record;
use crate::error::IoContext;
use crate::{Failure, Result};

const PNG_KEY: &str = "parameters";
const SOFTWARE: &str = concat!("diffc ", env!("CARGO_PKG_VERSION"));
/// A comment starts with eight bytes that name its encoding. Other tools take this one for big-endian UTF-16.
const UNICODE: &[u8] = b"UNICODE\0";
const JPEG_QUALITY: u8 = 95;
/// A JPEG's EXIF lies in one segment, with a length and a name before it.
const MOST_JPEG_EXIF_BYTES: usize = (1 << 16) - 9;

/// The format to write under a name. It says so where the name suggests one that diffc does not write.
pub(crate) fn format_of(path: &Path) -> ImageFormat {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match ImageFormat::from_extension(&extension) {
        Some(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) => return format,
        None if !["heic", "heif", "jxl", "pdf", "psd", "svg"].contains(&extension.as_str()) => {}
        _ => output::note(&format!(
            "note: the picture is written as a PNG, though its name ends in .{extension}"
        )),
    }
    ImageFormat::Png
}

pub(crate) fn encode(picture: &Picture, format: ImageFormat, record: &Record) -> Result<Vec<u8>> {
    let text = record.to_string();
    let bytes = if format == ImageFormat::Png {
        encode_png(picture, text)
    } else {
        encode_with_exif(picture, format, &text)
    };
    bytes.map_err(|error| {
        Failure::output(format!("the picture cannot be written in this format: {error}; name a .png"))
    })
}

fn encode_png(picture: &Picture, text: String) -> Result<Vec<u8>, Box<dyn Error>> {
    use png::ColorType::{Grayscale, GrayscaleAlpha, Rgb, Rgba};
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, picture.width, picture.height);
    encoder.set_color([Grayscale, GrayscaleAlpha, Rgb, Rgba][picture.channels - 1]);
    encoder.add_text_chunk("Software".into(), SOFTWARE.into())?;
    encoder.add_itxt_chunk(PNG_KEY.into(), text)?;
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&picture.pixels)?;
    writer.finish()?;
    Ok(bytes)
}

/// A WebP is lossless.
fn encode_with_exif(picture: &Picture, format: ImageFormat, text: &str) -> Result<Vec<u8>, Box<dyn Error>> {
    use ExtendedColorType::{L8, La8, Rgb8, Rgba8};
    fn write(mut encoder: impl ImageEncoder, picture: &Picture, exif: Vec<u8>) -> Result<(), Box<dyn Error>> {
        encoder.set_exif_metadata(exif)?;
        let colours = [L8, La8, Rgb8, Rgba8][picture.channels - 1];
        Ok(encoder.write_image(&picture.pixels, picture.width, picture.height, colours)?)
    }

    let comment = UNICODE.iter().copied().chain(text.encode_utf16().flat_map(u16::to_be_bytes));
    let fields = [
        (Tag::Software, Value::Ascii(vec![SOFTWARE.into()])),
        (Tag::UserComment, Value::Undefined(comment.collect(), 0)),
    ];
    let fields = fields.map(|(tag, value)| Field { tag, ifd_num: In::PRIMARY, value });
    let mut writer = exif::experimental::Writer::new();
    fields.iter().for_each(|field| writer.push_field(field));
    let mut exif = Cursor::new(Vec::new());
    writer.write(&mut exif, false)?;
    let exif = exif.into_inner();

    let mut bytes = Vec::new();
    if format == ImageFormat::WebP {
        write(WebPEncoder::new_lossless(&mut bytes), picture, exif)?;
    } else if exif.len() > MOST_JPEG_EXIF_BYTES {
        return Err("its prompts are too long for a JPEG's metadata".into());
    } else {
        write(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY), picture, exif)?;
    }
    Ok(bytes)
}

fn guess_format(path: &Path) -> std::io::Result<Option<ImageFormat>> {
    Ok(ImageReader::new(BufReader::new(File::open(path)?)).with_guessed_format()?.format())
}

/// Whether a path is that of a PNG, a JPEG or a WebP, by its content.
pub(crate) fn is_picture(path: &Path) -> bool {
    path.is_file()
        && matches!(guess_format(path), Ok(Some(ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)))
}

/// The settings that are stored in a picture.
pub(crate) fn record(path: &Path) -> Result<Record> {
    let format = guess_format(path).reading(path)?;
    let mut file = BufReader::new(File::open(path).reading(path)?);
    let text = if format == Some(ImageFormat::Png) { png_text(file) } else { comment(&mut file) };
    text.as_deref().and_then(Record::parse).ok_or_else(|| {
        Failure::options(format!(
            "{path:?} has no settings stored in it. Editors and web sites remove them, so give the picture as \
             `diffc generate` wrote it"
        ))
    })
}

fn png_text(file: BufReader<File>) -> Option<String> {
    let mut reader = png::Decoder::new(file).read_info().ok()?;
    // Text may also follow the pixels. What comes before them serves even if the file is cut.
    let _ = reader.finish();
    let info = reader.info();
    let plain = info.uncompressed_latin1_text.iter().find(|chunk| chunk.keyword == PNG_KEY);
    let unicode = info.utf8_text.iter().find(|chunk| chunk.keyword == PNG_KEY).cloned();
    let unicode = unicode.and_then(|mut chunk| chunk.decompress_text().and_then(|()| chunk.get_text()).ok());
    unicode.or(plain.map(|chunk| chunk.text.clone()))
}

fn comment(file: &mut BufReader<File>) -> Option<String> {
    let exif = exif::Reader::new().read_from_container(file).ok()?;
    let Value::Undefined(bytes, _) = &exif.get_field(Tag::UserComment, In::PRIMARY)?.value else {
        return None;
    };
    let (name, text) = bytes.split_at_checked(UNICODE.len())?;
    let encoding = if name == UNICODE { encoding_rs::UTF_16BE } else { encoding_rs::UTF_8 };
    Some(encoding.decode(text).0.into())
}
