//! Graphs in the IR's text form, which is the way in for an architecture that diffc lacks.
//!
//! The text says nothing but its stages' names about how they are used. So, as `docs/ir.md` promises, a
//! stage with the name of a known network's is compiled, and paints, as that network's does. Any
//! other stage from a picture to a picture paints as an upscaler does.

mod replacing;

use std::rc::Rc;

use diffc_codegen::{Instance, Traits};
use diffc_ir::Graph;

pub(crate) use self::replacing::replace;
use super::upscaler::tiling::{self, Ends};
use super::{autoencoder, ddpm};
use crate::models::networks::autoencoder::{DECODER, ENCODER};
use crate::models::networks::unet2d::{SAMPLE, UNET};
use crate::models::networks::{self, clip};
use crate::models::parts::Parts;
use crate::models::recipe::Painting;
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage};
use crate::source::Checkpoint;
use crate::{Failure, Result, Size};

/// A stage's ports, if it takes a picture to a picture and is not named after a network of a pipeline.
fn ends(graph: &Graph) -> Option<Ends<'_>> {
    Ends::of(graph).filter(|_| ![UNET, ENCODER, DECODER].contains(&graph.stage()))
}

pub(crate) fn stage(mut graph: Graph) -> Result<Stage> {
    if ends(&graph).is_some() {
        graph = tiling::masked(&graph)?;
    }
    let is_denoiser = graph.stage() == UNET;
    let traits = match graph.stage() {
        UNET => networks::unet2d::TRAITS,
        ENCODER | DECODER => networks::autoencoder::TRAITS,
        _ => Traits::default(),
    };
    let is_double = graph.inputs().any(|(name, value)| name == SAMPLE && graph.shape(value)[0] == 2);
    let picture = picture_size(&graph);
    let instance = Instance { is_guided: is_denoiser && is_double, ..Instance::new(graph, picture) };
    let lora_layers = if is_denoiser { networks::conditional::lora_layers } else { clip::lora_layers };
    Ok(Stage { traits, lora_layers, ..Stage::new(vec![instance], []) })
}

pub(crate) fn painting(
    parts: &Parts,
    stages: &[Stage],
    choices: &Choices,
    assumptions: &mut Vec<String>,
) -> Result<Painting> {
    if autoencoder::is_alone(stages) {
        return Ok(autoencoder::round_trip(stages));
    }
    if let [only] = stages
        && let graph = &only.instances[0].graph
        && ends(graph).is_some()
    {
        return Ok(tiling::painting(graph, choices.picture_size, assumptions));
    }
    ddpm::paint_pixels(parts, stages, choices, assumptions)
}

/// A graph that diffc dumped has diffusers' names, whatever names its weights have.
pub(crate) fn tensors_for(graph: &Graph, file: &Rc<Checkpoint>) -> Result<Tensors> {
    if graph.source_tensors().all(|(name, _)| file.has(name)) {
        return Ok(Tensors::as_named(file, None));
    }
    let mut parts = super::recognise(file)?;
    let named_part = parts.iter().rposition(|(key, _)| graph.stage().starts_with(key));
    Ok(match named_part.or(parts.len().checked_sub(1)) {
        Some(index) => parts.swap_remove(index).1,
        None => Tensors::as_named(file, None),
    })
}

/// Fails on a size that none of the graphs has.
pub(crate) fn check_sizes(graphs: &[Graph], sizes: &[Size]) -> Result<()> {
    for size in sizes {
        if graphs.iter().all(|graph| picture_size(graph) != Some((size.width, size.height))) {
            let message = format!(
                "a graph's shapes are fixed in its text, and they are not {size}; leave out the option `size`"
            );
            return Err(Failure::options(message).with_setting("size"));
        }
    }
    Ok(())
}

/// The width and height of a tile, or of the `sample` that a graph takes or gives.
fn picture_size(graph: &Graph) -> Option<(u32, u32)> {
    if let Some(Ends { tile, .. }) = ends(graph) {
        return Some((tile.width, tile.height));
    }
    let (_, sample) = graph.inputs().chain(graph.outputs()).find(|&(name, _)| name == SAMPLE)?;
    match graph.shape(sample) {
        &[_, _, height, width] => Some((width as u32, height as u32)),
        _ => None,
    }
}
