//! Fits a reference picture to a size that an artifact takes.

use diffc_runtime::internal::spell_size;
use image::imageops::{self, FilterType};
use image::{DynamicImage, RgbImage};

use crate::cli::output;
use crate::models::sizes::{check_reference, cropped, within_reference_area};
use crate::{Result, Size};

/// As in diffusers, a large picture is scaled down, and a picture is then cropped to whole tokens. If that is not one of
/// the `sizes`, it is scaled and cropped to the one that is nearest to its shape.
pub(crate) fn fit_reference(image: &DynamicImage, multiple: u32, sizes: &[(u32, u32)]) -> Result<RgbImage> {
    let image = image.to_rgb8();
    let own = Size { width: image.width(), height: image.height() };
    let reduced = within_reference_area(own);
    let Size { width, height } = cropped(reduced, multiple);
    if sizes.contains(&(width, height)) && width <= reduced.width && height <= reduced.height {
        if reduced == own {
            return Ok(image);
        }
        return Ok(imageops::resize(&image, reduced.width, reduced.height, FilterType::Lanczos3));
    }

    check_reference(own)?;
    let aspect = |(width, height): (u32, u32)| (f64::from(width) / f64::from(height)).ln();
    let distance = |size: (u32, u32)| (aspect(size) - aspect(image.dimensions())).abs();
    let nearest = sizes.iter().min_by(|&&a, &&b| distance(a).total_cmp(&distance(b)).then(b.cmp(&a)));
    let Some(&(width, height)) = nearest else { return Ok(image) };
    output::note(&format!(
        "note: a reference of {own} is scaled and cropped to {}",
        spell_size((width, height))
    ));
    Ok(DynamicImage::from(image).resize_to_fill(width, height, FilterType::Lanczos3).into_rgb8())
}
