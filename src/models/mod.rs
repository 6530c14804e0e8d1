//! The front end: from the files that a user gives to a [`Program`], which is the stages' graphs and the
//! recipe that joins them into a picture.
//!
//! Take `diffc compile model.safetensors --vae other.safetensors`, where the model is Stable Diffusion 1.
//!
//! 1. [`given`] reads the tensors' names and shapes in both files, and any configs beside them.
//! 2. [`parts`] sorts those into parts: `text_encoder` and `unet` from the model, and `vae` from the other file.
//! 3. [`families`] chooses the family that has such parts. The family reads each part's config, or infers
//!    it from the shapes, and has the [`networks`] build their stages.
//! 4. [`component`] checks each file against the tensors that the stages read, and gives the stages their values.
//! 5. The family writes the [`recipe`], and [`lora`] adds any LoRAs to the values.
//!
//! [`load`] has these steps in order. A weight is read only once the back end asks for it.

mod canvas;
mod component;
mod defaults;
mod families;
mod given;
mod inversion;
mod layers;
mod load;
mod lora;
mod naming;
mod networks;
mod parts;
mod preview;
mod recipe;
mod scheduler;
pub(crate) mod sharktank;
pub(crate) mod sizes;
mod stage;
mod tensors;
mod tokenizer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use diffc_codegen::Program;
use diffc_runtime::Settings;
use diffc_runtime::internal::recipe::{Action, Recipe, Sample, Tokenizer};
use diffc_runtime::internal::{cannot_paint, check_settings};
use sha2::{Digest, Sha256};

pub(crate) use self::given::{Reading, open_tensors};
use self::inversion::Inversion;
pub(crate) use self::layers::Layer;
pub(crate) use self::networks::conditional::controlnet::KEYS as CONTROLNET_KEYS;
pub(crate) use self::networks::patches::TRANSFORMER;
pub(crate) use self::stage::Stage;
use self::stage::Values;
use self::tokenizer::Vocabulary;
use crate::{Adapter, Defaults, Lora, Prediction, Report, Result, Size, Weights, source};

/// What a model is put together from, besides its own files.
pub(crate) struct Request<'a> {
    pub(crate) weights: &'a Weights,
    /// The parts that come from other files, by their keys.
    pub(crate) replacements: Vec<(&'static str, &'a Path)>,
    pub(crate) tokenizers: &'a [PathBuf],
    pub(crate) loras: &'a [Lora],
    pub(crate) adapters: &'a [Adapter],
    /// `None` takes those that the model's own folder has.
    pub(crate) controlnets: Option<Vec<PathBuf>>,
    pub(crate) preview: Option<&'a Path>,
    pub(crate) embeddings: &'a [PathBuf],
    pub(crate) defaults: &'a Defaults,
    /// The stages to keep. With none, all are kept.
    pub(crate) stages: &'a [String],
    pub(crate) reading: Reading,
    pub(crate) choices: Choices,
}

/// The options that a family builds its stages and its recipe by.
#[derive(Clone)]
pub(crate) struct Choices {
    pub(crate) sizes: Vec<Size>,
    /// The size of the picture that is to be edited, or taken through an autoencoder.
    pub(crate) picture_size: Option<Size>,
    /// The size of a second pass that is about to be painted.
    pub(crate) hires_size: Option<Size>,
    pub(crate) prediction: Option<Prediction>,
    pub(crate) max_tokens: Option<usize>,
    /// A family takes those of the rest that it has a use for. If any is left, the model is refused.
    pub(crate) timestep_divisor: Option<u32>,
    pub(crate) clip_skip: Option<u32>,
    /// How many of the parts are ControlNets.
    pub(crate) controlnets: usize,
    pub(crate) inversions: Vec<Inversion>,
    pub(crate) max_references: Option<u32>,
    /// The sizes of the references that are about to be painted with.
    pub(crate) reference_sizes: Vec<Size>,
}

/// A model whose weights are known to fit it.
pub(crate) struct Model {
    pub(crate) architecture: &'static str,
    /// Why it is taken for that architecture.
    pub(crate) reason: String,
    /// A description that builds the same stages. There is none where any of them is a graph in the text form.
    pub(crate) description: Option<serde_json::Value>,
    pub(crate) stages: Vec<Stage>,
    pub(crate) recipe: Option<Recipe>,
    /// Why there is no recipe, where that can be said.
    pub(crate) cannot_paint: Option<String>,
    /// The tokenizers' tables, by their paths in the artifact.
    tables: BTreeMap<String, Vec<u8>>,
    /// The vocabularies that came with the model, by their encoders' keys.
    vocabularies: BTreeMap<&'static str, Vocabulary>,
    /// The parts that it has or may have. A LoRA for any other part is another family's.
    possible_parts: Vec<&'static families::Part>,
    pub(crate) report: Report,
    /// Every file that the model was read from, or that another run could read it from.
    pub(crate) inputs: Vec<PathBuf>,
}

impl Model {
    pub(crate) fn load(path: &Path, request: Request<'_>) -> Result<Self> {
        let (model, inputs) = source::list_inputs(|| load::load(path, request))?;
        Ok(Self { inputs, ..model })
    }

    /// Everything that the back end sees of the model.
    pub(crate) fn program(&self) -> Program {
        let mut stages = Vec::new();
        for stage in &self.stages {
            let (tensors, parameters) = stage.counts();
            let sample = self.samples().find(|sample| sample.stage == stage.name());
            stages.push(diffc_codegen::Stage {
                instances: stage.instances.clone(),
                weights: stage.weights(),
                adapters: stage.adapters.iter().map(|(name, own)| (name.clone(), own.clone() as _)).collect(),
                sampler: sample.map(|sample| sample.ports.clone()),
                traits: stage.traits,
                is_internal: stage.is_internal,
                tensors,
                parameters,
                inferred: stage.inferred,
            });
        }
        Program {
            architecture: self.architecture.into(),
            assumptions: self.report.assumptions.clone(),
            unused: self.report.unused.clone(),
            stages,
            recipe: self.recipe.clone(),
            cannot_paint: self.cannot_paint.clone(),
            files: self.tables.clone(),
        }
    }

    fn samples(&self) -> impl Iterator<Item = &Sample> {
        let actions = self.recipe.iter().flat_map(|recipe| &recipe.actions);
        actions.filter_map(|conditional| match &conditional.action {
            Action::Sample(sample) => Some(&**sample),
            _ => None,
        })
    }

    /// The stage that the recipe samples with.
    pub(crate) fn denoiser(&self) -> Option<&Stage> {
        let sample = self.samples().next()?;
        self.stages.iter().find(|stage| stage.name() == sample.stage)
    }

    /// Fails, before the model is compiled, on settings that its artifact would refuse. Otherwise it gives the
    /// notes that a picture would have.
    pub(crate) fn check(&self, settings: &Settings) -> Result<Vec<String>> {
        let recipe = self.recipe.as_ref().ok_or_else(|| cannot_paint(self.cannot_paint.as_deref()))?;
        let table = |tokenizer: &Tokenizer| Ok(self.tables.get(&tokenizer.file).cloned().unwrap_or_default());
        Ok(check_settings(recipe, settings, &table)?)
    }

    /// Each stage, and then the networks that are inlined in it.
    fn networks(&self) -> impl Iterator<Item = &Stage> {
        self.stages.iter().flat_map(|stage| [stage].into_iter().chain(&stage.attached))
    }

    /// Why there are no values, if a stage reads tensors and has none.
    pub(crate) fn lacks_weights(&self) -> Option<&str> {
        for stage in self.networks() {
            if let Values::None { why } = &stage.values
                && stage.source_tensors().next().is_some()
            {
                return Some(why.as_deref().unwrap_or("it only describes a model"));
            }
        }
        None
    }

    /// The metadata that lets a safetensors file of the model's tensors compile with nothing beside it.
    pub(crate) fn metadata(&self) -> BTreeMap<String, String> {
        given::metadata(self.description.as_ref().unwrap_or_default(), &self.vocabularies)
    }

    /// Feeds a hash everything about the model that its artifact depends on, but for the values in its packs.
    pub(crate) fn hash_program(&self, hasher: &mut Sha256) -> Result<()> {
        let Report { assumptions, unused, .. } = &self.report;
        hasher.update(
            serde_json::json!([self.architecture, self.recipe, self.cannot_paint, assumptions, unused])
                .to_string(),
        );
        for instance in self.stages.iter().flat_map(|stage| &stage.instances) {
            hasher.update(diffc_ir::print([&instance.graph]) + &instance.suffix());
        }
        let mut hashed_files = Vec::new();
        for (name, adapter) in self.stages.iter().flat_map(|stage| &stage.adapters) {
            hasher.update(format!("{name:?}"));
            adapter.hash_into(hasher, &mut hashed_files)?;
        }
        Ok(())
    }

    /// Hashes the values of the tensors, which are the same at every size.
    pub(crate) fn hash_values(&self, hasher: &mut Sha256) -> Result<()> {
        let mut hashed_files = Vec::new();
        for stage in self.networks() {
            hasher.update(format!("{:?}", stage.name()));
            stage.values.hash_into(hasher, &mut hashed_files)?;
            for values in stage.added_tensors.values() {
                hasher.update(bytemuck::cast_slice::<f32, u8>(values));
            }
        }
        Ok(())
    }

    /// The SHA-256 of the file that a part's values come from. With no part, that is the denoiser's.
    pub(crate) fn digest(&self, part: Option<&str>) -> Result<Option<String>> {
        let stage = match part {
            Some(part) => self.networks().find(|stage| stage.part == part),
            None => self.denoiser().or(self.stages.first()),
        };
        stage.and_then(|stage| stage.values.file()).map(|file| file.digest()).transpose()
    }
}
