//! From a source to graphs: one folder per architecture, built from shared blocks.

mod autoencoder;
mod blocks;
mod clip;
mod component;
mod conditional;
mod family;
mod fit;
mod int8;
mod layers;
mod load;
mod lora;
mod naming;
mod networks;
mod parts;
mod pipeline;
mod scheduler;
mod settings;
mod sizes;
mod stage;
mod tensors;
mod transformer;
mod unet2d;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use diffc_ir::Graph;
use diffc_runtime::Settings;
use diffc_runtime::internal::legacy::{DENOISER, PREDICTION, SAMPLE, Sampling, TIMESTEP};
use diffc_runtime::internal::recipe::{Recipe, Tokenizer};
use diffc_runtime::internal::{self as format, check_settings, legacy};
use sha2::{Digest, Sha256};

use self::family::Lineage;
pub(crate) use self::int8::is_quantisers;
pub(crate) use self::layers::Layer;
use self::sizes::Sizing;
use self::stage::Values;
pub(crate) use self::stage::{Instance, LENGTH_SUFFIX, Stage};
use crate::error::Result;
use crate::source::{self, Part, Vocabulary};
use crate::{Options, Report};

/// A model ready for the passes, with weights that are known to fit it.
pub(crate) struct Model {
    pub(crate) architecture: &'static str,
    /// Why it is taken for that architecture.
    pub(crate) reason: String,
    /// A description that builds the same stages. A graph has none.
    pub(crate) description: Option<serde_json::Value>,
    pub(crate) stages: Vec<Stage>,
    pub(crate) sampling: Option<Sampling>,
    pub(crate) recipe: Option<Recipe>,
    /// Why parts of Stable Diffusion do not paint.
    pub(crate) cannot_paint: Option<String>,
    /// The tokenizers' tables, by their paths in the artifact.
    pub(crate) tables: BTreeMap<String, Vec<u8>>,
    pub(crate) vocabularies: Vec<(Part, Vocabulary)>,
    pub(crate) report: Report,
    /// Every file that the model was read from, or that another run could read it from.
    pub(crate) inputs: Vec<PathBuf>,
}

impl Model {
    fn new(architecture: &'static str, reason: String, stages: Vec<Stage>, report: Report) -> Self {
        let tables = BTreeMap::new();
        Self {
            architecture,
            reason,
            description: None,
            stages,
            sampling: None,
            recipe: None,
            cannot_paint: None,
            tables,
            vocabularies: Vec::new(),
            report,
            inputs: Vec::new(),
        }
    }

    pub(crate) fn load(path: &Path, options: &Options) -> Result<Self> {
        let (model, inputs) = source::list_inputs(|| {
            let mut model = load::load(path, options)?;
            model.report.notes = lora::merge(&mut model, options)?;
            Ok(model)
        })?;
        Ok(Self { inputs, recipe: model.outline().recipe, ..model })
    }

    /// The index that the artifact will have, with only what its recipe is made from.
    fn outline(&self) -> format::Index {
        let size = |Instance { graph, picture, .. }: &Instance| {
            let port = |(name, value): (&str, _)| format::Port {
                name: name.into(),
                shape: graph.shape(value).to_vec(),
                optional: false,
                length: None,
                ids_below: None,
                preset: None,
            };
            format::StageSize {
                picture: picture.map(|size| (size.width, size.height)),
                guided: false,
                inputs: graph.inputs().map(port).collect(),
                outputs: graph.outputs().map(port).collect(),
                variants: Vec::new(),
            }
        };
        let stage = |stage: &Stage| format::Stage {
            name: stage.name().into(),
            internal: false,
            tensors: 0,
            parameters: 0,
            inferred: 0,
            pack: String::new(),
            sizes: stage.instances.iter().map(size).collect(),
        };
        let shared = format::Index {
            format: String::new(),
            version: 1,
            compiler: String::new(),
            architecture: String::new(),
            target: String::new(),
            precision: String::new(),
            assumptions: Vec::new(),
            unused: Vec::new(),
            stages: self.stages.iter().map(stage).collect(),
            recipe: None,
            cannot_paint: self.cannot_paint.clone(),
        };
        legacy::upgrade(legacy::Index { shared, sampling: self.sampling.clone() })
    }

    /// Fails, before the model is compiled, on settings that its artifact would refuse.
    pub(crate) fn check(&self, settings: &Settings) -> Result<()> {
        let table = |tokenizer: &Tokenizer| Ok(self.tables.get(&tokenizer.file).cloned().unwrap_or_default());
        Ok(check_settings(self.outline().recipe()?, settings, &table)?)
    }

    /// Why there are no values, if a stage reads tensors and has none.
    pub(crate) fn lacks_weights(&self) -> Option<&str> {
        self.stages.iter().find_map(|stage| match &stage.values {
            Values::None { why } => {
                stage.source_tensors().next().map(|_| why.as_deref().unwrap_or("it only describes a model"))
            }
            _ => None,
        })
    }

    /// Feeds a hash everything about the model that its artifact depends on.
    pub(crate) fn hash_into(&self, hasher: &mut Sha256) -> Result<()> {
        hasher.update(format!(
            "{:?}",
            (
                self.architecture,
                &self.sampling,
                &self.cannot_paint,
                &self.report.assumptions,
                &self.report.unused
            )
        ));
        let mut hashed = Vec::new();
        for stage in &self.stages {
            for instance in &stage.instances {
                hasher.update(diffc_ir::print([&instance.graph]) + &instance.suffix());
            }
            let mut values = &stage.values;
            if let Values::Merged(merged) = values {
                merged.hash_into(hasher)?;
                values = &merged.base;
            }
            match values {
                Values::None { .. } | Values::Merged(_) => {}
                Values::Seeded(weights) => hasher.update(format!("{weights:?}")),
                Values::File(tensors) => {
                    // A file of several stages is read once, and then stands as its number.
                    let number = hashed.iter().position(|&file| Rc::ptr_eq(file, &tensors.file));
                    hasher.update(format!("{:?}", (number, &tensors.naming)));
                    if number.is_none() {
                        tensors.file.hash_into(hasher)?;
                        hashed.push(&tensors.file);
                    }
                }
            }
        }
        Ok(())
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
