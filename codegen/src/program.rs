//! What the front end hands to the back end: the stages' graphs, and the recipe that joins them.

use std::collections::BTreeMap;
use std::rc::Rc;

use diffc_ir::{DType, Graph, Weights};
use diffc_runtime::internal::{recipe, spell_size};

use crate::StageAdapters;

/// A whole model, ready for the passes.
pub struct Program {
    /// What the artifact calls the model's kind. It decides nothing.
    pub architecture: String,
    /// Settings that the model's files did not give, and the values taken for them.
    pub assumptions: Vec<String>,
    /// Tensors of the checkpoint that nothing reads.
    pub unused: Vec<String>,
    /// Their names are distinct.
    pub stages: Vec<Stage>,
    /// How the stages join into a picture, if they do.
    pub recipe: Option<recipe::Recipe>,
    /// Why there is no recipe, where that can be said.
    pub cannot_paint: Option<String>,
    /// Other files of the artifact, such as tokenizers' tables, by their paths in it.
    pub files: BTreeMap<String, Vec<u8>>,
}

/// One network, or one piece of glue between networks. It becomes a folder with one pack.
#[derive(Clone)]
pub struct Stage {
    /// There is at least one, and the first is the default. Their graphs all have the stage's name.
    pub instances: Vec<Instance>,
    /// The values of the tensors that the graphs read. Without them, the pack has no shards.
    pub weights: Option<Rc<dyn Weights>>,
    /// The LoRAs that are chosen when it runs.
    pub adapters: StageAdapters,
    /// For a stage that is sampled: the ports that its plans' sampler reads and writes.
    pub sampler: Option<recipe::SamplerPorts>,
    /// What the back end may assume about the stage.
    pub traits: Traits,
    /// Whether it is only glue for the recipe, which users are not shown.
    pub is_internal: bool,
    /// How many of the source's tensors it reads.
    pub tensors: u64,
    /// How many parameters those tensors hold.
    pub parameters: u64,
    /// How many of those tensors a cut listing lacks.
    pub inferred: u64,
}

/// What a stage's graph does not show, but its code depends on. The defaults are safe for any stage.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// Its activations usually fit f16. Large ones are stored so, and it gets variants whose products are f16.
    pub fits_f16: bool,
    /// Its activations dwarf any scratch memory, so a GPU is given wider bands, which keep it full.
    pub has_large_activations: bool,
    /// It runs at every sampling step, so the tuner spends its time there first.
    pub runs_every_step: bool,
    /// Its errors go straight into the picture, so its weights keep at least 8 bits.
    pub is_sensitive: bool,
    /// The starts of the names of the tensors that stay f32 where others become f16.
    pub kept_wide: &'static [&'static str],
}

impl Traits {
    /// The traits of a stage whose float matrices are stored as this type. With f32, nothing is f16.
    pub fn at(self, storage: DType) -> Self {
        Self { fits_f16: self.fits_f16 && storage != DType::F32, ..self }
    }
}

/// A stage at one size and batch.
#[derive(Clone)]
pub struct Instance {
    /// A verified graph.
    pub graph: Graph,
    /// The width and height in pixels, for a stage that has to do with a picture.
    pub picture: Option<(u32, u32)>,
    /// Whether it is a batch of two, which gives both predictions that guidance takes.
    pub is_guided: bool,
    /// Tells it from other instances of the same size and batch. It is empty, or letters and digits.
    pub tag: String,
    /// The values of the inputs that are the same in every picture.
    pub presets: BTreeMap<String, Vec<f32>>,
}

impl Program {
    /// Stages that only run, with no recipe and nothing to report.
    pub fn new(architecture: &str, stages: Vec<Stage>) -> Self {
        Self {
            architecture: architecture.into(),
            assumptions: Vec::new(),
            unused: Vec::new(),
            stages,
            recipe: None,
            cannot_paint: None,
            files: BTreeMap::new(),
        }
    }
}

impl Stage {
    /// A stage with no values, no sampler and the default traits.
    pub fn new(instances: Vec<Instance>) -> Self {
        Self {
            instances,
            weights: None,
            adapters: StageAdapters::new(),
            sampler: None,
            traits: Traits::default(),
            is_internal: false,
            tensors: 0,
            parameters: 0,
            inferred: 0,
        }
    }

    /// The name that its graphs have.
    pub fn name(&self) -> &str {
        self.instances[0].graph.stage()
    }
}

impl Instance {
    /// An instance without guidance or presets.
    pub fn new(graph: Graph, picture: Option<(u32, u32)>) -> Self {
        Self { graph, picture, is_guided: false, tag: String::new(), presets: BTreeMap::new() }
    }

    /// What tells its files from those of the stage's other instances: `-512x512-guided`.
    pub fn suffix(&self) -> String {
        let mut suffix = String::new();
        if let Some(size) = self.picture {
            suffix += &format!("-{}", spell_size(size));
        }
        if self.is_guided {
            suffix += "-guided";
        }
        if !self.tag.is_empty() {
            suffix += &format!("-{}", self.tag);
        }
        suffix
    }
}
