//! The names of CLIP's text encoders. The network is written in transformers' names, without `text_model.`

use std::rc::Rc;

use super::NETWORK;
use crate::Result;
use crate::models::Stage;
use crate::models::lora::{Finder, Layers, Target};
use crate::models::naming::{Naming, Respellings, Scheme, Share, respell};
use crate::models::tensors::Tensors;
use crate::source::Checkpoint;

pub(crate) const OPEN_CLIP: Scheme = Scheme("OpenCLIP's");

const TOKEN_TABLE: &str = "token_embedding.weight";
const PROJECTION: &str = "text_projection.weight";
const NEST: &str = "text_model.";

const OPEN_CLIP_NAMES: Respellings = &[
    ("embeddings.token_embedding", "token_embedding"),
    ("embeddings.position_embedding.weight", "positional_embedding"),
    ("encoder.layers", "transformer.resblocks"),
    ("layer_norm1", "ln_1"),
    ("layer_norm2", "ln_2"),
    ("self_attn", "attn"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
    ("final_layer_norm", "ln_final"),
];

/// OpenCLIP stacks these layers, in this order, as the rows of one `in_proj`.
const FUSED: [&str; 3] = ["q_proj.", "k_proj.", "v_proj."];

pub(super) fn find(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    Ok(namings(file).into_iter().next())
}

/// Each text encoder in a file, in the order of their prefixes.
pub(crate) fn find_all(file: &Rc<Checkpoint>) -> Vec<Tensors> {
    namings(file).into_iter().map(|naming| Tensors::new(file, naming, Some(&NETWORK))).collect()
}

fn namings(file: &Checkpoint) -> Vec<Box<dyn Naming>> {
    let has = |prefix: &str, start: &str| file.has_name_starting(&format!("{prefix}{start}"));
    let mut namings: Vec<Box<dyn Naming>> = Vec::new();
    for name in file.live_names() {
        let Some(before) = name.strip_suffix(TOKEN_TABLE) else { continue };
        if let Some(model) = before.strip_suffix("embeddings.")
            && has(model, "encoder.layers.")
        {
            let outer = model.strip_suffix(NEST);
            namings.push(Box::new(Transformers {
                prefix: outer.unwrap_or(model).into(),
                is_nested: outer.is_some(),
            }));
        } else if has(before, "transformer.resblocks.") {
            namings.push(Box::new(OpenClip {
                prefix: before.into(),
                projection_is_layer: has(before, PROJECTION),
            }));
        }
    }
    namings
}

#[derive(Debug)]
struct Transformers {
    prefix: String,
    /// Whether everything but the projection is behind `text_model.`
    is_nested: bool,
}

impl Naming for Transformers {
    fn scheme(&self) -> Scheme {
        Scheme("transformers'")
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        let nest = if self.is_nested && module != "text_projection" { NEST } else { "" };
        format!("{}{nest}{module}.", self.prefix)
    }
}

#[derive(Debug)]
struct OpenClip {
    prefix: String,
    /// Whether the projection is stored as a linear layer. If not, it is a bare matrix of shape `[in, out]`.
    projection_is_layer: bool,
}

impl OpenClip {
    fn is_bare_projection(&self, name: &str) -> bool {
        !self.projection_is_layer && name == PROJECTION
    }
}

impl Naming for OpenClip {
    fn scheme(&self) -> Scheme {
        OPEN_CLIP
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        self.tensor(&format!("{module}."))
    }

    fn tensor(&self, name: &str) -> String {
        if self.is_bare_projection(name) {
            return format!("{}text_projection", self.prefix);
        }
        let mut path = respell(&format!("{name}."), OPEN_CLIP_NAMES);
        path.pop();
        for layer in FUSED {
            path = path.replace(layer, "in_proj_");
        }
        format!("{}{path}", self.prefix)
    }

    fn axes(&self, name: &str, rank: usize) -> Vec<usize> {
        if rank == 2 && self.is_bare_projection(name) { vec![1, 0] } else { (0..rank).collect() }
    }

    fn share(&self, name: &str) -> Share {
        match FUSED.iter().position(|layer| name.contains(layer)) {
            Some(index) => Share { index, span: 1, count: FUSED.len() },
            None => Share::WHOLE,
        }
    }
}

/// Whether a LoRA's name for a layer has the form of a text encoder's.
pub(crate) fn is_lora_name(name: &str) -> bool {
    name.contains("encoder_layers_") || name == "text_projection"
}

/// LoRAs name the layers as transformers does. They may also change layers that the stage does not run.
pub(crate) fn lora_layers(stage: &Stage) -> Finder<'_> {
    let layers = Layers::of(stage, str::to_owned);
    Box::new(move |name| find_lora_layer(&layers, name))
}

fn find_lora_layer<'a>(layers: &Layers<'a>, name: &str) -> Target<'a> {
    let name = name.strip_prefix("text_model_").unwrap_or(name);
    // diffusers' older files have the UNet's names for attention's projections.
    let name = match name.rsplit_once("_to_") {
        Some((attention, projection)) => format!("{attention}_{projection}_proj"),
        None => name.into(),
    };
    match layers.find(&name) {
        Target::Unknown if name == "text_projection" || has_twin_in_first_layer(layers, &name) => {
            Target::NotRun
        }
        target => target,
    }
}

/// Whether the encoder's first layer has a matrix that is named like this one, apart from the layer's number.
fn has_twin_in_first_layer(layers: &Layers<'_>, name: &str) -> bool {
    let Some(numbered) = name.strip_prefix("encoder_layers_") else { return false };
    let Some((_, inside)) = numbered.split_once('_') else { return false };
    matches!(layers.find(&format!("encoder_layers_0_{inside}")), Target::Layer(..))
}
