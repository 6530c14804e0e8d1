//! Which picture sizes to compile.

use diffc_runtime::internal::MAX_SIDE;

use super::Choices;
use super::networks::settings::set_sample_size;
use super::parts::Parts;
use crate::{Failure, Result, Size};

/// What a network has to say about sizes.
pub(crate) trait Sizing {
    /// What a picture's sides must be multiples of.
    fn factor(&self) -> u32;
    fn stated_size(&self) -> Option<Size>;
    /// The side to assume where nothing states one.
    fn usual_side(&self) -> u32;
    /// How many pixels of a side one element stands for, in an input with this many channels.
    fn pixels_per_element(&self, channels: usize) -> Option<u32>;
    /// How many pixels of a side one unit of the config's `sample_size` stands for.
    fn pixels_per_stated_unit(&self) -> u32 {
        1
    }
}

/// The sizes for a model whose part `key` decides them. They are the ones that are `wanted`, without repeats.
/// With none, there is one size: that of a `picture` to encode, of an exported module's input, or of the
/// config, or else a guess. The part's config is made to state the first, so that a description does too.
pub(super) fn choose(
    parts: &mut Parts,
    key: &str,
    network: &dyn Sizing,
    wanted: &[Size],
    picture: Option<Size>,
    assumptions: &mut Vec<String>,
) -> Result<Vec<Size>> {
    let factor = network.factor();
    let mut sizes: Vec<Size> = Vec::new();
    for &size in wanted {
        if !sizes.contains(&size) {
            sizes.push(size);
        }
    }
    if sizes.is_empty() {
        let pictured = picture.map(|size| round(size, factor, round_down));
        match pictured.or(exported_size(parts, key, network)).or(network.stated_size()) {
            Some(size) => sizes.push(size),
            None => {
                let side = network.usual_side().next_multiple_of(factor).min(round_down(MAX_SIDE, factor));
                assumptions.push(format!(
                    "the model states no size, so it is {side}x{side}; the option `size` sets another"
                ));
                sizes.push(Size { width: side, height: side });
            }
        }
    }
    for &size in &sizes {
        check(size, factor)?;
    }
    if let Some(config) = parts.found.get_mut(key).and_then(|found| found.config.as_mut()) {
        set_sample_size(config, sizes[0], network.pixels_per_stated_unit());
    }
    Ok(sizes)
}

/// The sizes of a denoiser that can start from a picture. With none wanted, it takes the shape of the picture that is
/// about to be edited or steered by. The size of a second pass comes last.
pub(super) fn for_denoiser(
    parts: &mut Parts,
    key: &str,
    network: &dyn Sizing,
    choices: &Choices,
    assumptions: &mut Vec<String>,
) -> Result<Vec<Size>> {
    let mut sizes = choose(parts, key, network, &choices.sizes, None, assumptions)?;
    if let Some(picture) =
        choices.picture_size.filter(|_| choices.sizes.is_empty() && parts.found[key].graphs.is_empty())
    {
        sizes = vec![in_shape_of(picture, sizes[0], network.factor())];
    }
    if let Some(size) = choices.hires_size.filter(|size| !sizes.contains(size)) {
        check(size, network.factor())?;
        sizes.push(size);
    }
    Ok(sizes)
}

/// The size that has a picture's shape, and about the area of the model's `own` size.
fn in_shape_of(picture: Size, own: Size, factor: u32) -> Size {
    let area = |size: Size| f64::from(size.width) * f64::from(size.height);
    let longest = f64::from(picture.width.max(picture.height));
    let scale = (area(own) / area(picture)).sqrt().min(f64::from(MAX_SIDE) / longest);
    let side = |side: u32| (f64::from(side) * scale / f64::from(factor)).round() as u32 * factor;
    round(Size { width: side(picture.width), height: side(picture.height) }, factor, round_down)
}

/// The size that diffusers scales a reference picture to.
pub(crate) fn within_reference_area(size: Size) -> Size {
    const AREA: f64 = 1024.0 * 1024.0;
    let scale = (AREA / (f64::from(size.width) * f64::from(size.height))).sqrt().min(1.0);
    Size { width: (f64::from(size.width) * scale) as u32, height: (f64::from(size.height) * scale) as u32 }
}

/// The largest size within one whose sides are multiples of `factor`.
pub(crate) fn cropped(size: Size, factor: u32) -> Size {
    round(size, factor.clamp(1, MAX_SIDE), round_down)
}

/// Fails on a reference picture that diffusers would refuse.
pub(crate) fn check_reference(size: Size) -> Result<()> {
    const SHORTEST: u32 = 64;
    const MOST_ASPECT: u32 = 8;
    let shorter = size.width.min(size.height);
    if shorter >= SHORTEST && size.width.max(size.height) <= shorter.saturating_mul(MOST_ASPECT) {
        return Ok(());
    }
    let message = format!(
        "a reference is {size}, but its sides must be at least {SHORTEST} pixels, and at most {MOST_ASPECT} times each \
         other; give the option `reference` another picture"
    );
    Err(Failure::options(message).with_setting("reference"))
}

/// The size that a graph in the part's place takes, or else the entry function of a listing's module.
fn exported_size(parts: &Parts, key: &str, network: &dyn Sizing) -> Option<Size> {
    let found = parts.found.get(key)?;
    let of_graphs = found.graphs.iter().flat_map(|graph| graph.inputs().map(|(_, input)| graph.shape(input)));
    let listed = found.tensors.iter().flat_map(|listing| &listing.file.module.input_shapes);
    for shape in of_graphs.chain(listed.map(Vec::as_slice)) {
        if let &[_, channels, rows, columns] = shape
            && let Some(scale) = network.pixels_per_element(channels)
        {
            let side = |extent: usize| u32::try_from(extent).unwrap_or(u32::MAX).saturating_mul(scale);
            return Some(Size { width: side(columns), height: side(rows) });
        }
    }
    None
}

fn round_down(side: u32, factor: u32) -> u32 {
    side / factor * factor
}

fn round(size: Size, factor: u32, direction: fn(u32, u32) -> u32) -> Size {
    let side = |side: u32| direction(side.min(round_down(MAX_SIDE, factor)), factor).max(factor);
    Size { width: side(size.width), height: side(size.height) }
}

fn check(size: Size, factor: u32) -> Result<()> {
    let below = round(size, factor, round_down);
    if below == size {
        return Ok(());
    }
    let above = round(size, factor, u32::next_multiple_of);
    let nearest =
        if below == above { format!("size is {below}") } else { format!("sizes are {below} and {above}") };
    let failure = Failure::options(format!(
        "size {size} is impossible: this model's sides are multiples of {factor}, up to {MAX_SIDE}. The nearest \
         {nearest}; choose with the option `size`"
    ));
    let failure = failure.with_setting("size");
    Err(if size.width.max(size.height) > MAX_SIDE { failure.with_limit(MAX_SIDE.into()) } else { failure })
}
