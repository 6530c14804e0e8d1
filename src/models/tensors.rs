//! A checkpoint as architectures see it: under diffusers' names, and in PyTorch's layouts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use diffc_ir::{List, Tensor, WeightError, Weights};

use super::int8;
use super::naming::Naming;
use crate::error::{Error, Result};
use crate::source::{Checkpoint, Family};

pub(super) struct Tensors {
    /// A single file is shared by the parts in it.
    pub(super) file: Rc<Checkpoint>,
    pub(super) naming: Naming,
    /// The class that the file is read as, for messages.
    pub(super) class: &'static str,
    /// The largest magnitude in each tensor so far, which every size of a stage asks for.
    largest: RefCell<HashMap<String, f32>>,
}

impl Tensors {
    /// With no family, names are taken as they are.
    pub(super) fn new(file: &Rc<Checkpoint>, family: Option<Family>) -> Result<Self> {
        let naming = family.map_or(Ok(None), |family| Naming::find(file, family))?;
        Ok(Self::under(file, naming.unwrap_or_default(), family))
    }

    pub(super) fn under(file: &Rc<Checkpoint>, naming: Naming, family: Option<Family>) -> Self {
        let class = family.map_or("graph", |family| family.classes()[0]);
        Self { file: Rc::clone(file), naming, class, largest: RefCell::default() }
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

    pub(super) fn has_tensor(&self, name: &str) -> bool {
        self.file.has(&self.naming.tensor(name))
    }

    /// Whether this is a UNet's listing that stops before the last layer does.
    pub(super) fn is_cut(&self) -> bool {
        let is_unet =
            [Family::Unet, Family::ConditionalUnet].iter().any(|family| family.classes()[0] == self.class);
        let ends = self.has_tensor("conv_out.bias")
            || ["conv_out.bias:qs", "conv_out.bias:d"].iter().all(|end| self.has_tensor(end));
        is_unet && self.file.last_listed.is_some() && !ends
    }

    /// A tensor's shape, where a layer's `weight` may be stored as a quantised layer stores it.
    pub(super) fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.exact_shape(name).or_else(|| {
            let stored = int8::matrix_names(self, name.strip_suffix(".weight")?);
            stored.iter().find_map(|name| self.exact_shape(name))
        })
    }

    pub(super) fn exact_shape(&self, name: &str) -> Option<Vec<usize>> {
        let stored = self.file.shape(&self.naming.tensor(name))?;
        let mut shape: Vec<usize> =
            self.naming.axes(name, stored.len()).into_iter().map(|axis| stored[axis]).collect();
        if let (Some(_), [rows, ..]) = (self.naming.third(name), &mut shape[..]) {
            *rows = if rows.is_multiple_of(3) { *rows / 3 } else { 0 };
        }
        Some(shape)
    }

    /// The shape that a tensor of this shape has in the file.
    pub(super) fn as_stored(&self, name: &str, shape: &[usize]) -> Vec<usize> {
        let mut stored = shape.to_vec();
        self.naming
            .axes(name, shape.len())
            .into_iter()
            .zip(shape)
            .for_each(|(place, &extent)| stored[place] = extent);
        stored[0] *= if self.naming.third(name).is_some() { 3 } else { 1 };
        stored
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
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let own = self.naming.tensor(name);
        let shape = self.file.shape(&own).map_or_else(|| self.as_stored(name, shape), <[usize]>::to_vec);
        let data = self.file.weight(&own, shape.iter().product())?;
        let axes = self.naming.axes(name, shape.len());
        Ok(match self.naming.third(name) {
            Some(third) => data[third * data.len() / 3..][..data.len() / 3].to_vec(),
            None if axes.is_sorted() => data,
            None => Tensor { shape, data }.transpose(&axes).data,
        })
    }

    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        let mut known = self.largest.borrow_mut();
        Ok(match known.entry(self.naming.tensor(name)) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let largest = self
                    .file
                    .weight(entry.key(), self.as_stored(name, shape).iter().product())?
                    .iter()
                    .fold(0.0, |max, x| x.abs().max(max));
                *entry.insert(largest)
            }
        })
    }
}
