//! Which picture sizes to compile, and the size that a graph has.

use diffc_ir::Graph;
use diffc_runtime::internal::MAX_SIDE;
use diffc_runtime::internal::legacy::SAMPLE;

use crate::error::{Error, Result};
use crate::{Options, Size};

/// What a network has to say about sizes.
pub(super) trait Sizing {
    /// What a picture's sides must be multiples of.
    fn factor(&self) -> u32;
    fn stated_size(&self) -> Option<Size>;
    /// The side to assume where nothing states one.
    fn usual_side(&self) -> u32;
    /// How many pixels of a side one element stands for, in an input with this many channels.
    fn pixels_per_element(&self, channels: usize) -> Option<u32>;
}

/// The sizes asked for without repeats; else that of a picture to encode, of an exported module's
/// input, or of the config; else a guess.
pub(super) fn choose(
    model: &dyn Sizing,
    options: &Options,
    picture: Option<Size>,
    input_shapes: &[Vec<usize>],
    assumptions: &mut Vec<String>,
) -> Result<Vec<Size>> {
    let factor = model.factor();
    let mut sizes: Vec<Size> = Vec::new();
    for &size in &options.sizes {
        if !sizes.contains(&size) {
            sizes.push(size);
        }
    }
    if sizes.is_empty() {
        let exported = input_shapes.iter().find_map(|shape| {
            let &[_, channels, height, width] = &shape[..] else { return None };
            let scale = model.pixels_per_element(channels)?;
            let side = |extent: usize| u32::try_from(extent).unwrap_or(u32::MAX).saturating_mul(scale);
            Some(Size { width: side(width), height: side(height) })
        });
        let pictured = picture.map(|size| round(size, factor, round_down));
        sizes.push(pictured.or(exported).or(model.stated_size()).unwrap_or_else(|| {
            let side = model.usual_side().next_multiple_of(factor).min(round_down(MAX_SIDE, factor));
            assumptions
                .push(format!("the model states no size, so it is {side}x{side}; --size sets another"));
            Size { width: side, height: side }
        }));
    }
    sizes.iter().try_for_each(|&size| check(size, factor))?;
    Ok(sizes)
}

fn round_down(side: u32, factor: u32) -> u32 {
    side / factor * factor
}

fn round(size: Size, factor: u32, direction: fn(u32, u32) -> u32) -> Size {
    let side = |side: u32| direction(side.min(round_down(MAX_SIDE, factor)), factor).max(factor);
    Size { width: side(size.width), height: side(size.height) }
}

fn check(size: Size, factor: u32) -> Result<()> {
    let (below, above) = (round(size, factor, round_down), round(size, factor, u32::next_multiple_of));
    if below == size {
        return Ok(());
    }
    let nearest =
        if below == above { format!("size is {below}") } else { format!("sizes are {below} and {above}") };
    Err(Error::Options(format!(
        "size {size} is impossible: this model's sides are multiples of {factor}, up to {MAX_SIDE}. The nearest {nearest}; choose with --size"
    )))
}

pub(super) fn check_fixed(graphs: &[Graph], sizes: &[Size]) -> Result<()> {
    match sizes.iter().find(|&&size| graphs.iter().all(|graph| picture_size(graph) != Some(size))) {
        Some(size) => Err(Error::Options(format!(
            "a graph's shapes are fixed in its text, and they are not {size}; leave out --size"
        ))),
        None => Ok(()),
    }
}

/// The size of the `sample` that a graph takes or gives.
pub(super) fn picture_size(graph: &Graph) -> Option<Size> {
    match graph.shape(graph.inputs().chain(graph.outputs()).find(|&(name, _)| name == SAMPLE)?.1) {
        &[_, _, height, width] => Some(Size { width: width as u32, height: height as u32 }),
        _ => None,
    }
}
