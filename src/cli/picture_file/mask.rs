//! Which pixels a mask's file means to have repainted. `runtime/web/src/picture-input.js` follows the same rules.

use image::{DynamicImage, GrayImage, Luma};

use super::resized;
use crate::Size;
use crate::cli::output;

const HALF: u8 = 128;
/// Levels this near to either end are black or white.
const MARGIN: u8 = 16;

/// A byte for each pixel. Those of 128 or more are repainted.
///
/// An opaque mask is white where the picture is to change. One with transparent parts may be the photograph itself
/// with a hole erased, or white strokes on an empty canvas. It is the second if its opaque pixels are nearly all black
/// or white, and some are white.
pub(crate) fn mask_bytes(mask: &DynamicImage, size: Size) -> Vec<u8> {
    let pixels = mask.to_luma_alpha8();
    let (mut opaque, mut white, mut black) = (0u64, 0, 0);
    for &[level, _] in pixels.pixels().map(|pixel| &pixel.0).filter(|[_, alpha]| *alpha >= HALF) {
        opaque += 1;
        white += u64::from(level > u8::MAX - MARGIN);
        black += u64::from(level < MARGIN);
    }

    let bytes = if opaque == u64::from(mask.width()) * u64::from(mask.height()) {
        resized(mask, size, "mask").to_luma8().into_raw()
    } else {
        let is_drawn = white > 0 && 10 * (white + black) >= 9 * opaque;
        output::note(match is_drawn {
            true => "note: the mask's white parts are repainted, and its transparent parts are kept",
            false => "note: the mask's transparent parts are repainted",
        });
        let levels = GrayImage::from_fn(mask.width(), mask.height(), |x, y| {
            let [level, alpha] = pixels.get_pixel(x, y).0;
            Luma([if is_drawn { level.min(alpha) } else { u8::MAX - alpha }])
        });
        resized(&levels.into(), size, "mask").to_luma8().into_raw()
    };
    if bytes.iter().all(|&byte| (byte < HALF) == (bytes[0] < HALF)) {
        let (shade, effect) = if bytes[0] < HALF { ("black", "nothing") } else { ("white", "everything") };
        output::note(&format!("note: the mask is all {shade}, so {effect} is repainted"));
    }
    bytes
}
