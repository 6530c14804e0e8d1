//! From a source to graphs: one folder per architecture, built from shared blocks.

mod autoencoder;
mod blocks;
mod family;
mod fit;
mod load;
mod naming;
mod scheduler;
mod settings;
mod sizes;
mod tensors;
mod unet2d;

use std::collections::BTreeMap;
use std::path::Path;

use diffc_ir::{Graph, SeededWeights, TypeError};
use diffc_passes::OPTIONAL_PASSES;
use diffc_runtime::internal::{DENOISER, PREDICTION, SAMPLE, Sampling, TIMESTEP};
use sha2::{Digest, Sha256};

pub(crate) use self::sizes::{picture_size, size_suffix};
use self::tensors::{OTHER_ARCHITECTURES, Tensors};
use crate::error::{Error, Result};
use crate::{Options, Report, Size};

/// A network with its settings read.
trait Architecture {
    fn class(&self) -> &'static str;
    /// What a picture's sides must be multiples of.
    fn factor(&self) -> u32;
    fn stated_size(&self) -> Option<Size>;
    /// The side to assume where nothing states one.
    fn usual_side(&self) -> u32;
    /// How many pixels of a side one element stands for, in an input with this many channels.
    fn pixels_per_element(&self, channels: usize) -> Option<u32>;
    fn stages(&self, sizes: &[Size]) -> Result<Vec<Stage>>;
}

/// A model ready for the passes, with weights that are known to fit it.
pub(crate) struct Model {
    pub(crate) architecture: &'static str,
    /// Why it is taken for that architecture.
    pub(crate) reason: String,
    /// A description that builds the same stages. A graph has none.
    pub(crate) description: Option<serde_json::Value>,
    pub(crate) stages: Vec<Stage>,
    pub(crate) sampling: Option<Sampling>,
    pub(crate) report: Report,
    values: Values,
}

pub(crate) struct Stage {
    /// One for each size, and at least one.
    pub(crate) graphs: Vec<Graph>,
    /// The modules, in diffusers' names, all of whose weights the stage must read.
    modules: &'static [&'static str],
}

enum Values {
    None { why: Option<String> },
    Seeded(SeededWeights),
    File(Box<Tensors>),
}

impl Model {
    pub(crate) fn load(path: &Path, options: &Options) -> Result<Self> {
        let model = Self::survey(path, options)?;
        if model.stages.is_empty() {
            return Err(Error::Model(format!(
                "{path:?} cannot be compiled: {}. {OTHER_ARCHITECTURES}",
                model.reason
            )));
        }
        Ok(model)
    }

    /// Like [`Self::load`], but an architecture that diffc only recognises is a model with no stages.
    pub(crate) fn survey(path: &Path, options: &Options) -> Result<Self> {
        match options.skip_passes.iter().find(|name| !OPTIONAL_PASSES.contains(&name.as_str())) {
            Some(name) => Err(Error::Options(format!(
                "{name:?} is not a pass that can be left out; those are: {}",
                OPTIONAL_PASSES.join(", ")
            ))),
            None => load::load(path, options),
        }
    }

    pub(crate) fn weights(&self) -> Option<&dyn diffc_ir::Weights> {
        match &self.values {
            Values::None { .. } => None,
            Values::Seeded(weights) => Some(weights),
            Values::File(tensors) => Some(&**tensors),
        }
    }

    /// Why there are no values, if the model reads tensors and has none.
    pub(crate) fn lacks_weights(&self) -> Option<&str> {
        let Values::None { why } = &self.values else { return None };
        let reads_any = self.stages.iter().any(|stage| stage.graphs[0].source_tensors().next().is_some());
        reads_any.then(|| why.as_deref().unwrap_or("it only describes a model"))
    }

    /// Feeds a hash everything about the model that its artifact depends on.
    pub(crate) fn hash_into(&self, hasher: &mut Sha256) {
        hasher.update(diffc_ir::print(self.stages.iter().flat_map(|stage| &stage.graphs)));
        hasher.update(format!("{:?}", (self.architecture, &self.sampling, &self.report)));
        match &self.values {
            Values::None { .. } => {}
            Values::Seeded(weights) => hasher.update(format!("{weights:?}")),
            Values::File(tensors) => tensors.file.hash_into(hasher),
        }
    }
}

impl Stage {
    fn build(
        modules: &'static [&'static str],
        sizes: &[Size],
        graph: impl Fn(Size) -> Result<Graph, TypeError>,
    ) -> Result<Self> {
        Ok(Self { graphs: sizes.iter().copied().map(graph).collect::<Result<_, _>>()?, modules })
    }

    pub(crate) fn name(&self) -> &str {
        self.graphs[0].stage()
    }

    /// How many of the source's tensors the stage reads, and how many parameters they hold.
    pub(crate) fn counts(&self) -> (u64, u64) {
        let tensors: BTreeMap<&str, &[usize]> = self.graphs[0].source_tensors().collect();
        (tensors.len() as u64, tensors.values().map(|shape| shape.iter().product::<usize>() as u64).sum())
    }
}

/// Whether the graph is a denoiser of pictures that needs no other input.
pub(crate) fn can_paint(graph: &Graph) -> bool {
    let varying = graph.inputs().filter(|&(_, value)| !graph.is_invariant(value));
    let inputs: BTreeMap<&str, &[usize]> = varying.map(|(name, value)| (name, graph.shape(value))).collect();
    let prediction =
        graph.outputs().find(|&(name, _)| name == PREDICTION).map(|(_, value)| graph.shape(value));
    graph.stage() == DENOISER
        && graph.inputs().count() == 2
        && matches!(inputs.get(TIMESTEP), Some([1]))
        && matches!(prediction, Some([1, 1..=4, _, _]))
        && prediction == inputs.get(SAMPLE).copied()
}
