//! Graphs in the IR's text form, which is the way in for an architecture that diffc lacks.
//!
//! The text says nothing but its stages' names about how they are used. So, as `docs/ir.md` promises, a
//! stage with the name of a known network's is compiled, and paints, as that network's does.

use diffc_codegen::{Instance, Traits};
use diffc_ir::Graph;

use super::{autoencoder, ddpm};
use crate::models::networks::autoencoder::{DECODER, ENCODER};
use crate::models::networks::unet2d::{SAMPLE, UNET};
use crate::models::networks::{self, clip};
use crate::models::parts::Parts;
use crate::models::recipe::Painting;
use crate::models::{Choices, Stage};
use crate::{Failure, Result, Size};

pub(crate) fn stage(graph: Graph) -> Stage {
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
    Stage { traits, lora_layers, ..Stage::new(vec![instance], []) }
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
    ddpm::paint_pixels(parts, stages, choices, assumptions)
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

/// The width and height of the `sample` that a graph takes or gives.
fn picture_size(graph: &Graph) -> Option<(u32, u32)> {
    let (_, sample) = graph.inputs().chain(graph.outputs()).find(|&(name, _)| name == SAMPLE)?;
    match graph.shape(sample) {
        &[_, _, height, width] => Some((width as u32, height as u32)),
        _ => None,
    }
}
