//! A stage: its graph at each size, and where its weights' values come from.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use diffc_ir::{Graph, SeededWeights, TypeError, Weights};
use diffc_runtime::internal::legacy::{DENOISER, SAMPLE};

use super::lora::Merged;
use super::tensors::Tensors;
use crate::{Result, Size};

/// An input named as another with this after it holds how much of that one's axis 1 is given.
pub(crate) const LENGTH_SUFFIX: &str = "_length";

pub(crate) struct Stage {
    /// At least one.
    pub(crate) instances: Vec<Instance>,
    /// The modules, in diffusers' names, all of whose weights the stage must read.
    pub(super) modules: Vec<String>,
    /// The file that the stage is counted by.
    pub(super) spelling: Option<Rc<Tensors>>,
    pub(super) values: Values,
    /// How many of its tensors a cut listing lacks.
    pub(crate) inferred: u64,
}

/// A stage at one size and batch.
#[derive(Clone)]
pub(crate) struct Instance {
    pub(crate) graph: Graph,
    /// In pixels, for a stage that has to do with a picture.
    pub(crate) picture: Option<Size>,
    /// Inputs that are the same in every picture.
    pub(crate) presets: BTreeMap<&'static str, Vec<f32>>,
}

#[derive(Clone)]
pub(super) enum Values {
    None { why: Option<String> },
    Seeded(SeededWeights),
    File(Rc<Tensors>),
    Merged(Rc<Merged>),
}

impl Values {
    pub(super) fn weights(&self) -> Option<&dyn Weights> {
        match self {
            Self::None { .. } => None,
            Self::Seeded(weights) => Some(weights),
            Self::File(tensors) => Some(&**tensors),
            Self::Merged(merged) => Some(&**merged),
        }
    }
}

impl Instance {
    pub(super) fn new(graph: Graph, picture: Option<Size>) -> Self {
        Self { graph, picture, presets: BTreeMap::new() }
    }

    /// What tells its files from those of the stage's other instances: `-512x512-guided`.
    pub(crate) fn suffix(&self) -> String {
        let graph = &self.graph;
        let is_double = graph.inputs().any(|(name, value)| name == SAMPLE && graph.shape(value)[0] == 2);
        let size = self.picture.map(|size| format!("-{size}")).unwrap_or_default();
        size + if is_double && graph.stage() == DENOISER { "-guided" } else { "" }
    }
}

impl Stage {
    pub(super) fn new(instances: Vec<Instance>, modules: impl IntoIterator<Item = String>) -> Self {
        Self {
            instances,
            modules: modules.into_iter().collect(),
            spelling: None,
            inferred: 0,
            values: Values::None { why: None },
        }
    }

    /// A stage with one graph for each size.
    pub(super) fn build(
        modules: &[&str],
        sizes: &[Size],
        graph: impl Fn(Size) -> Result<Graph, TypeError>,
    ) -> Result<Self> {
        let instances = sizes.iter().map(|&size| Ok(Instance::new(graph(size)?, Some(size))));
        Ok(Self::new(instances.collect::<Result<_>>()?, modules.iter().map(|&module| module.into())))
    }

    pub(crate) fn name(&self) -> &str {
        self.instances[0].graph.stage()
    }

    /// The tensors that it reads, with repeats. They are the same at every size.
    pub(crate) fn source_tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.instances[0].graph.source_tensors()
    }

    pub(crate) fn weights(&self) -> Option<&dyn Weights> {
        self.values.weights()
    }

    /// How many of the source's tensors the stage reads, and how many parameters they hold.
    pub(crate) fn counts(&self) -> (u64, u64) {
        let tensors: BTreeMap<&str, &[usize]> = self.source_tensors().collect();
        let spell =
            |name: &&str| self.spelling.as_ref().map_or((*name).into(), |file| file.naming.tensor(name));
        let names: HashSet<String> = tensors.keys().map(spell).collect();
        (names.len() as u64, tensors.values().map(|shape| shape.iter().product::<usize>() as u64).sum())
    }
}
