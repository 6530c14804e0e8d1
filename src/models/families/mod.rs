//! The families of models, one folder each. A family says which parts it has, and how they paint.
//!
//! The loader does everything else. It finds each part's config and tensors in whatever the user gave,
//! chooses the family that has those parts, and checks the files against the stages that the family
//! builds. `ddpm/` is the smallest family, and `docs/models.md` has the steps for adding one.

use super::networks::Network;
use super::networks::patches::TRANSFORMER;
use super::parts::Parts;
use super::recipe::Painting;
use super::tensors::Tensors;
use super::{Choices, Stage};
use crate::source::Checkpoint;
use crate::{Failure, Result};

/// Declares each family's module, and lists its `FAMILY`.
macro_rules! families {
    ($($(#[$condition:meta])* $folder:ident,)*) => {
        $($(#[$condition])* mod $folder;)*
        pub(super) const FAMILIES: &[&Family] = &[$($(#[$condition])* &$folder::FAMILY,)*];
    };
}

// A single file belongs to the first family that finds a part in it. So a family comes before those whose
// parts its own files also hold. Where some parts fit several families equally, the last of those takes them.
families! {
    #[cfg(feature = "toy-family")] toy,
    upscaler,
    sd3,
    flux1,
    z_image,
    klein,
    t5,
    stable_diffusion,
    autoencoder,
    ddpm,
}

/// A graph in the IR's text form has no parts, and so is not in the list.
pub(super) mod graph;

pub(crate) struct Family {
    pub(crate) parts: &'static [Part],
    /// The part that samples. Its subfolder marks a pipeline's folder that has lost its index.
    pub(crate) denoiser: Option<&'static str>,
    /// The family's classes of pipeline, as `model_index.json` names them.
    pub(crate) pipelines: &'static [&'static str],
    /// Keys of `model_index.json` that have no effect on a picture.
    pub(crate) inert_keys: &'static [&'static str],
    /// The parts that a single file holds, by their keys.
    pub(crate) recognise: Recognise,
    /// Reads each part's config, in the light of the others. It adds to the assumptions.
    pub(crate) read: Read,
}

pub(crate) type Recognise = fn(&std::rc::Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>>;
pub(crate) type Read = fn(&mut Parts, &mut Choices, &mut Vec<String>) -> Result<Box<dyn Pipeline>>;

/// A network's place in a family.
pub(crate) struct Part {
    /// Its subfolder in a pipeline, its key in a description, and the option that replaces it.
    pub(crate) key: &'static str,
    pub(crate) network: &'static Network,
    /// For a text encoder, the subfolder of its tokenizer.
    pub(crate) tokenizer: Option<&'static str>,
    /// Where a family has one network in several parts: the class which shows that a lone config is this part's.
    pub(crate) lone_class: Option<&'static str>,
    /// What LoRAs put before the names of its layers, with `_` in place of `.`
    pub(crate) lora_prefixes: &'static [&'static str],
    /// Whether a LoRA's name with no such prefix may be one of its layers'.
    pub(crate) may_own_layer: fn(&str) -> bool,
}

impl Part {
    pub(crate) const fn new(key: &'static str, network: &'static Network) -> Self {
        Self { key, network, tokenizer: None, lone_class: None, lora_prefixes: &[], may_own_layer: |_| false }
    }

    /// A transformer of pictures, with what LoRAs put before its layers.
    pub(crate) const fn transformer(network: &'static Network) -> Self {
        Self {
            lora_prefixes: &["transformer_", "unet_", "model_diffusion_model_", "diffusion_model_"],
            may_own_layer: |_| true,
            ..Self::new(TRANSFORMER, network)
        }
    }
}

/// The parts of one model, once their configs have been read.
pub(crate) trait Pipeline {
    /// The class that diffusers would load the model as.
    fn architecture(&self) -> &'static str;

    /// What else in its structure tells the family, in words.
    fn reason(&self) -> Option<String> {
        None
    }

    /// Each part's stages, by the part's key, in the order that they run.
    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>>;

    /// How the stages paint, or why they do not. `stages` has only those that are being compiled.
    fn painting(
        &self,
        parts: &Parts,
        stages: &[Stage],
        choices: &Choices,
        assumptions: &mut Vec<String>,
    ) -> Result<Painting>;
}

/// The parts of every family. Several may have one key, with the same network or with another.
pub(super) fn all_parts() -> impl Iterator<Item = &'static Part> {
    FAMILIES.iter().flat_map(|family| family.parts)
}

/// The families that have every part that was found.
fn having(parts: &Parts) -> impl DoubleEndedIterator<Item = &'static Family> {
    FAMILIES.iter().copied().filter(|family| {
        parts.found.iter().all(|(&key, found)| {
            family.parts.iter().any(|part| part.key == key && Some(part.network) == found.network)
        })
    })
}

/// The parts that a model with these has, or may have. Another family's denoiser stands for its own under the same key,
/// since LoRAs name them alike.
pub(super) fn possible_parts(parts: &Parts) -> Vec<&'static Part> {
    let own: Vec<&Part> = having(parts).flat_map(|family| family.parts).collect();
    let is_like = |part: &Part, own: &Part| {
        part.key == own.key && (part.tokenizer.is_none() || part.network == own.network)
    };
    all_parts().filter(|part| own.iter().any(|own| is_like(part, own))).collect()
}

/// Each key once, in the order of the alphabet.
pub(super) fn all_keys() -> Vec<&'static str> {
    let keys: std::collections::BTreeSet<&str> = all_parts().map(|part| part.key).collect();
    keys.into_iter().collect()
}

/// The networks of some parts, each once.
pub(super) fn networks_of(parts: impl Iterator<Item = &'static Part>) -> Vec<&'static Network> {
    let mut networks = Vec::new();
    for part in parts {
        if !networks.contains(&part.network) {
            networks.push(part.network);
        }
    }
    networks
}

pub(super) fn is_text_encoder(key: &str) -> bool {
    all_parts().any(|part| part.key == key && part.tokenizer.is_some())
}

/// The parts that a file's names show.
pub(super) fn recognise(file: &std::rc::Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    for family in FAMILIES {
        let parts = (family.recognise)(file)?;
        if !parts.is_empty() {
            return Ok(parts);
        }
    }
    Ok(Vec::new())
}

/// The smallest family that has every one of a model's parts.
pub(super) fn choose(parts: &Parts) -> Result<&'static Family> {
    if let Some(family) = having(parts).rev().min_by_key(|family| family.parts.len()) {
        return Ok(family);
    }
    if let Some(failure) = misplaced(parts) {
        return Err(failure);
    }
    let mut listed = Vec::new();
    for (key, found) in &parts.found {
        listed.extend(found.network.map(|network| format!("`{key}` is a {}", network.class())));
    }
    Err(Failure::options(format!(
        "no family of models has these parts together: {}; give each alone",
        listed.join(", and ")
    )))
}

/// The error for a part that a transformer's family has no place for.
fn misplaced(parts: &Parts) -> Option<Failure> {
    let denoiser = parts.found.get(TRANSFORMER)?.network?;
    let family = FAMILIES.iter().find(|family| family.parts.iter().any(|part| part.network == denoiser))?;
    for (&key, found) in &parts.found {
        let given = found.network?;
        let remedy = match family.parts.iter().find(|part| part.key == key) {
            Some(part) if part.network == given => continue,
            Some(part) => format!("takes a {} there; give the option `{key}` one", part.network.class()),
            None => format!("has no such part; leave out the option `{key}`"),
        };
        let message = format!(
            "the parts do not fit each other: `{key}` is a {}, but a {} {remedy}",
            given.class(),
            denoiser.class()
        );
        return Some(Failure::options(message).with_part(key));
    }
    None
}

/// The error for a file in which no family finds a part.
pub(super) fn unknown(file: &Checkpoint) -> Failure {
    let mut missing = Vec::new();
    for network in networks_of(all_parts()) {
        missing.push(format!("{} ({:?} is missing)", network.class(), network.telltale_tensor));
    }
    Failure::model(format!(
        "{:?} is of no architecture that diffc knows: none of its {} tensors has a name from one. It is not a {}. {}",
        file.path,
        file.names().len(),
        missing.join(", nor a "),
        super::tensors::OTHER_ARCHITECTURES
    ))
}
