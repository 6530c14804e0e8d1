//! A checkpoint as architectures see it: under diffusers' names, and in PyTorch's layouts.

use diffc_ir::{List, Tensor, WeightError, Weights};

use super::naming::Naming;
use crate::error::{Error, Result};
use crate::source::{Checkpoint, Family};

pub(super) struct Tensors {
    pub(super) file: Checkpoint,
    pub(super) naming: Naming,
    /// The class that the file is read as, for messages.
    class: &'static str,
}

impl Tensors {
    /// With no family, names are taken as they are.
    pub(super) fn new(file: Checkpoint, family: Option<Family>) -> Result<Self> {
        let Some(family) = family else {
            return Ok(Self { file, naming: Naming::default(), class: "graph" });
        };
        Ok(Self {
            naming: Naming::find(&file, family)?.unwrap_or_default(),
            file,
            class: family.classes()[0],
        })
    }

    /// Whether the file has any tensor of a module.
    pub(super) fn has(&self, module: &str) -> bool {
        self.file.has_name_starting(&self.naming.module(module))
    }

    /// How many modules are numbered on from 0. The first counts even if it is absent, so that a
    /// message comes to name it.
    pub(super) fn count(&self, module: impl Fn(usize) -> String) -> usize {
        1 + (1..).take_while(|&index| self.has(&module(index))).count()
    }

    pub(super) fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let stored = self.file.shape(&self.naming.tensor(name))?;
        Some(self.naming.axes(stored.len()).into_iter().map(|axis| stored[axis]).collect())
    }

    /// One extent of a tensor that the architecture cannot be read without.
    pub(super) fn extent(&self, name: &str, axis: usize) -> Result<usize> {
        let own = self.naming.tensor(name);
        match self.shape(name) {
            None => Err(self.not_whole(&format!("is missing the tensor {own:?}"))),
            Some(shape) => shape
                .get(axis)
                .copied()
                .ok_or_else(|| self.not_whole(&format!("gives {own:?} the shape {}", List(&shape)))),
        }
    }

    /// The error for a file whose names resemble an architecture's, but do not make one.
    pub(super) fn not_whole(&self, problem: &str) -> Error {
        Error::Model(format!(
            "{:?} comes closest to {} under {}, but {problem}. Check that it is whole. {OTHER_ARCHITECTURES}",
            self.file.path,
            self.class,
            self.naming.describe()
        ))
    }
}

pub(super) const OTHER_ARCHITECTURES: &str =
    "For another architecture, write its graph in the IR's text form, and give the values with --weights";

impl Weights for Tensors {
    fn read(&self, name: &str, _: &[usize]) -> Result<Vec<f32>, WeightError> {
        let name = self.naming.tensor(name);
        let (data, shape) = (self.file.weight(&name)?, self.file.shape(&name).unwrap_or_default().to_vec());
        let axes = self.naming.axes(shape.len());
        Ok(if axes.is_sorted() { data } else { Tensor { shape, data }.transpose(&axes).data })
    }
}
