//! A stage as the front end holds it: its graph at each size, and where its weights' values come from.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use diffc_codegen::{Instance, Traits};
use diffc_ir::{BlockFormat, Graph, TypeError, WeightError, Weights};
use sha2::{Digest, Sha256};

use super::lora::{self, Merged, Packed};
use super::sharktank::Seeded;
use super::tensors::Tensors;
use crate::source::Checkpoint;
use crate::{Result, Size};

/// A network sets the first fields. The loader sets the rest, from `part` on.
pub(crate) struct Stage {
    /// There is at least one.
    pub(crate) instances: Vec<Instance>,
    pub(crate) traits: Traits,
    pub(crate) is_internal: bool,
    /// Whether it only stands for a network that is inlined in the stage of the same name, behind its part's key.
    pub(crate) is_attached: bool,
    /// The modules, in diffusers' names, all of whose weights the stage must read.
    pub(crate) modules: Vec<String>,
    /// The values of the tensors that come from options, and not from its part's files, by their names.
    pub(crate) added_tensors: Rc<BTreeMap<String, Vec<f32>>>,
    /// Finds the stage's layers by the names that LoRAs have for them.
    pub(crate) lora_layers: for<'a> fn(&'a Stage) -> lora::Finder<'a>,
    /// Why `quantize` should leave a layer in floats, for the layers where it should.
    pub(crate) stays_float: fn(&str) -> Option<&'static str>,

    /// The key of the part that it belongs to.
    pub(crate) part: String,
    pub(crate) values: Values,
    /// The networks that are inlined in some of its instances, but not in the first.
    pub(crate) attached: Vec<Stage>,
    pub(crate) adapters: BTreeMap<String, Rc<Packed>>,
    /// The file whose names its tensors are counted by.
    pub(crate) counted_in: Option<Rc<Tensors>>,
    /// How many of its tensors a cut listing lacks.
    pub(crate) inferred: u64,
}

impl Stage {
    pub(crate) fn new(instances: Vec<Instance>, modules: impl IntoIterator<Item = String>) -> Self {
        Self {
            instances,
            traits: Traits::default(),
            is_internal: false,
            is_attached: false,
            modules: modules.into_iter().collect(),
            added_tensors: Rc::default(),
            lora_layers: lora::by_own_names,
            stays_float: |_| None,
            part: String::new(),
            values: Values::None { why: None },
            attached: Vec::new(),
            adapters: BTreeMap::new(),
            counted_in: None,
            inferred: 0,
        }
    }

    /// A stage with one graph for each size.
    pub(crate) fn build(
        modules: &[&str],
        sizes: &[Size],
        graph: impl Fn(Size) -> Result<Graph, TypeError>,
    ) -> Result<Self> {
        let mut instances = Vec::new();
        for &size in sizes {
            instances.push(Instance::new(graph(size)?, Some((size.width, size.height))));
        }
        Ok(Self::new(instances, modules.iter().map(|&module| module.into())))
    }

    fn graph(&self) -> &Graph {
        &self.instances[0].graph
    }

    pub(crate) fn name(&self) -> &str {
        self.graph().stage()
    }

    /// The picture sizes that it is built for, each once.
    pub(crate) fn sizes(&self) -> Vec<Size> {
        let pictures = self.instances.iter().filter_map(|instance| instance.picture);
        let mut seen = HashSet::new();
        pictures
            .filter(|&picture| seen.insert(picture))
            .map(|(width, height)| Size { width, height })
            .collect()
    }

    /// An input's shape at the first size.
    pub(crate) fn input(&self, wanted: &str) -> Option<&[usize]> {
        let (_, value) = self.graph().inputs().find(|&(name, _)| name == wanted)?;
        Some(self.graph().shape(value))
    }

    /// An output's shape at the first size.
    pub(crate) fn output(&self, wanted: &str) -> Option<&[usize]> {
        let (_, value) = self.graph().outputs().find(|&(name, _)| name == wanted)?;
        Some(self.graph().shape(value))
    }

    /// The tensors that it reads from its part's files, with repeats. They are the same at every size.
    pub(crate) fn source_tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.graph().source_tensors().filter(|(name, _)| !self.added_tensors.contains_key(*name))
    }

    /// The values of every tensor that its graphs read.
    pub(crate) fn weights(&self) -> Option<Rc<dyn Weights>> {
        let mut base = self.values.weights()?;
        for stage in &self.attached {
            base = Rc::new(WithAttached {
                base,
                prefix: format!("{}.", stage.part),
                attached: stage.weights()?,
            });
        }
        if self.added_tensors.is_empty() {
            return Some(base);
        }
        Some(Rc::new(WithAdded { base, added: Rc::clone(&self.added_tensors) }))
    }

    /// How many of the source's tensors the stage reads, and how many parameters they hold.
    pub(crate) fn counts(&self) -> (u64, u64) {
        let tensors: BTreeMap<&str, &[usize]> = self.source_tensors().collect();
        let mut stored_names = HashSet::new();
        let mut parameters = 0;
        for (name, shape) in tensors {
            stored_names.insert(match &self.counted_in {
                Some(file) => file.naming.tensor(name),
                None => name.into(),
            });
            parameters += shape.iter().product::<usize>() as u64;
        }
        let add =
            |(tensors, parameters), (more, more_parameters)| (tensors + more, parameters + more_parameters);
        self.attached.iter().map(Self::counts).fold((stored_names.len() as u64, parameters), add)
    }
}

struct WithAttached {
    base: Rc<dyn Weights>,
    prefix: String,
    attached: Rc<dyn Weights>,
}

impl WithAttached {
    /// Whose a tensor is, and its name there.
    fn owner<'a>(&'a self, name: &'a str) -> (&'a dyn Weights, &'a str) {
        name.strip_prefix(&self.prefix).map_or((&*self.base, name), |own| (&*self.attached, own))
    }
}

impl Weights for WithAttached {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let (owner, name) = self.owner(name);
        owner.read(name, shape)
    }

    fn read_rows(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<f32>, WeightError> {
        let (owner, name) = self.owner(name);
        owner.read_rows(name, shape, rows)
    }

    fn block_format(&self, name: &str, shape: &[usize]) -> Option<BlockFormat> {
        let (owner, name) = self.owner(name);
        owner.block_format(name, shape)
    }

    fn read_blocks(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<u8>, WeightError> {
        let (owner, name) = self.owner(name);
        owner.read_blocks(name, shape, rows)
    }

    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        let (owner, name) = self.owner(name);
        owner.largest(name, shape)
    }
}

struct WithAdded {
    base: Rc<dyn Weights>,
    added: Rc<BTreeMap<String, Vec<f32>>>,
}

impl Weights for WithAdded {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        self.added.get(name).map_or_else(|| self.base.read(name, shape), |values| Ok(values.clone()))
    }

    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        let added = self.added.get(name);
        added.map_or_else(|| self.base.largest(name, shape), |values| Ok(lora::largest_magnitude(values)))
    }
}

#[derive(Clone)]
pub(crate) enum Values {
    None { why: Option<String> },
    Seeded(Seeded),
    File(Rc<Tensors>),
    Merged(Rc<Merged>),
}

impl Values {
    pub(crate) fn weights(&self) -> Option<Rc<dyn Weights>> {
        match self {
            Self::None { .. } => None,
            Self::Seeded(seeded) => Some(Rc::new(*seeded)),
            Self::File(tensors) => Some(tensors.clone()),
            Self::Merged(merged) => Some(merged.clone()),
        }
    }

    /// The file that they are read from, before any LoRA.
    pub(super) fn file(&self) -> Option<&Checkpoint> {
        match self {
            Self::None { .. } | Self::Seeded(_) => None,
            Self::File(tensors) => Some(&tensors.file),
            Self::Merged(merged) => merged.base.file(),
        }
    }

    /// Feeds a hash everything that the values depend on.
    pub(super) fn hash_into(
        &self,
        hasher: &mut Sha256,
        hashed_files: &mut Vec<Rc<Checkpoint>>,
    ) -> Result<()> {
        match self {
            Self::None { .. } => {}
            Self::Seeded(seeded) => hasher.update(format!("{seeded:?}")),
            Self::File(tensors) => {
                hasher.update(format!("{:?}", tensors.naming));
                hash_file(&tensors.file, hasher, hashed_files)?;
            }
            Self::Merged(merged) => merged.hash_into(hasher, hashed_files)?,
        }
        Ok(())
    }
}

/// A file is read only the first time. After that, its number among the `hashed_files` stands for it.
pub(super) fn hash_file(
    file: &Rc<Checkpoint>,
    hasher: &mut Sha256,
    hashed_files: &mut Vec<Rc<Checkpoint>>,
) -> Result<()> {
    let number = hashed_files.iter().position(|earlier| Rc::ptr_eq(earlier, file));
    hasher.update(format!("{number:?}"));
    if number.is_none() {
        file.hash_into(hasher)?;
        hashed_files.push(Rc::clone(file));
    }
    Ok(())
}
