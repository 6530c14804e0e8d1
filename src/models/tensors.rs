//! A checkpoint as a network sees it: under diffusers' names, and in PyTorch's layouts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use diffc_ir::{BlockFormat, List, Tensor, WeightError, Weights};

use super::lora::largest_magnitude;
use super::naming::{self, Naming, Prefixed, Share};
use super::networks::Network;
use super::sharktank;
use crate::source::Checkpoint;
use crate::{Failure, Result};

pub(super) const OTHER_ARCHITECTURES: &str = "For another architecture, write its graph in the IR's text form, and give the values with the option `weights`";

/// How many elements are read at once to find the largest.
const ELEMENTS_AT_ONCE: usize = 1 << 24;

pub(crate) struct Tensors {
    /// A single file is shared by the parts in it.
    pub(crate) file: Rc<Checkpoint>,
    pub(crate) naming: Box<dyn Naming>,
    /// What the file is read as. It is `None` for a graph.
    pub(crate) network: Option<&'static Network>,
    /// The largest magnitude in each tensor that has been asked about, since every size of a stage asks again.
    largest: RefCell<HashMap<String, f32>>,
}

impl Tensors {
    pub(crate) fn new(
        file: &Rc<Checkpoint>,
        naming: Box<dyn Naming>,
        network: Option<&'static Network>,
    ) -> Self {
        Self { file: Rc::clone(file), naming, network, largest: RefCell::default() }
    }

    /// A file whose names are taken as they are.
    pub(crate) fn as_named(file: &Rc<Checkpoint>, network: Option<&'static Network>) -> Self {
        Self::new(file, Box::new(Prefixed::default()), network)
    }

    /// A network's tensors, if the file has the network.
    pub(crate) fn find(file: &Rc<Checkpoint>, network: &'static Network) -> Result<Option<Self>> {
        Ok((network.find)(file)?.map(|naming| Self::new(file, naming, Some(network))))
    }

    /// The tensors of a file that ought to have the network.
    pub(crate) fn of(file: &Rc<Checkpoint>, network: &'static Network) -> Result<Self> {
        Ok(Self::find(file, network)?.unwrap_or_else(|| Self::as_named(file, Some(network))))
    }

    pub(crate) fn class(&self) -> &'static str {
        self.network.map_or("graph", Network::class)
    }

    /// Whether the file has any tensor of a module.
    pub(crate) fn has(&self, module: &str) -> bool {
        self.file.has_name_starting(&self.naming.module(module))
    }

    pub(crate) fn has_tensor(&self, name: &str) -> bool {
        self.file.has(&self.naming.tensor(name))
    }

    /// How many modules are numbered on from 0. The first counts even if it is absent, so that a message
    /// comes to name it.
    pub(crate) fn count(&self, module: impl Fn(usize) -> String) -> usize {
        let mut count = 1;
        while self.has(&module(count)) {
            count += 1;
        }
        count
    }

    /// A tensor's shape. A layer's `weight` is also found where the file has the layer quantised.
    pub(crate) fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.exact_shape(name).or_else(|| sharktank::matrix_shape(self, name))
    }

    pub(crate) fn exact_shape(&self, name: &str) -> Option<Vec<usize>> {
        let stored = self.file.shape(&self.naming.tensor(name))?;
        let mut shape: Vec<usize> =
            self.naming.axes(name, stored.len()).into_iter().map(|axis| stored[axis]).collect();
        let Share { span, count, .. } = self.naming.share(name);
        if let Some(rows) = shape.first_mut() {
            // No layer has zero rows, so a tensor that cannot be shared out fits none.
            *rows = if rows.is_multiple_of(count) { *rows / count * span } else { 0 };
        }
        Some(shape)
    }

    /// The shape that a tensor of this shape has in the file.
    pub(crate) fn stored_shape(&self, name: &str, shape: &[usize]) -> Vec<usize> {
        let mut stored = shape.to_vec();
        for (place, &extent) in self.naming.axes(name, shape.len()).into_iter().zip(shape) {
            stored[place] = extent;
        }
        stored[0] = self.naming.share(name).all_rows(stored[0]);
        stored
    }

    /// One extent of a tensor that the architecture cannot be read without.
    pub(crate) fn extent(&self, name: &str, axis: usize) -> Result<usize> {
        let stored_name = self.naming.tensor(name);
        let problem = match self.shape(name) {
            Some(shape) if axis < shape.len() => return Ok(shape[axis]),
            Some(shape) => format!("gives {stored_name:?} the shape {}", List(&shape)),
            None => format!("is missing the tensor {stored_name:?}"),
        };
        Err(self.not_whole(&problem).with_tensor(stored_name))
    }

    /// The error for a file whose names resemble an architecture's, but do not make one.
    pub(crate) fn not_whole(&self, problem: &str) -> Failure {
        Failure::model(format!(
            "{:?} comes closest to {} under {}, but {problem}. Check that it is whole. {OTHER_ARCHITECTURES}",
            self.file.path,
            self.class(),
            naming::describe(&*self.naming)
        ))
    }

    /// The ranges of the stored tensor's elements that hold some rows, for a tensor whose axes are stored in order.
    fn stored_ranges(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Vec<Range<usize>> {
        let row_length: usize = shape[1..].iter().product();
        let share = self.naming.share(name);
        let first = shape[0] / share.span * share.index;
        let mut ranges = vec![rows.clone()];
        if self.naming.swaps_halves(name) {
            let half = shape[0] / 2;
            let early = rows.start.min(half) + half..rows.end.min(half) + half;
            ranges = vec![early, rows.start.max(half) - half..rows.end.max(half) - half];
        }
        ranges.retain(|rows| !rows.is_empty());
        ranges.iter().map(|rows| (first + rows.start) * row_length..(first + rows.end) * row_length).collect()
    }
}

impl Weights for Tensors {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        self.read_rows(name, shape, 0..shape[0])
    }

    fn read_rows(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<f32>, WeightError> {
        let stored_name = self.naming.tensor(name);
        let stored_shape = match self.file.shape(&stored_name) {
            Some(stored) => stored.to_vec(),
            None => self.stored_shape(name, shape),
        };
        let count = stored_shape.iter().product();
        let axes = self.naming.axes(name, stored_shape.len());
        let ranges = self.stored_ranges(name, shape, rows);

        let mut whole = match sharktank::read_integers(&self.file, &stored_name, count) {
            Some(integers) => integers?,
            None if !axes.is_sorted() => self.file.weight(&stored_name, count)?,
            None => {
                let mut parts =
                    ranges.into_iter().map(|range| self.file.part_of_weight(&stored_name, count, range));
                let mut values = parts.next().transpose()?.unwrap_or_default();
                for part in parts {
                    values.extend(part?);
                }
                return Ok(values);
            }
        };
        if !axes.is_sorted() {
            whole = Tensor { shape: stored_shape, data: whole }.transpose(&axes).data;
        }
        Ok(ranges.into_iter().flat_map(|range| &whole[range]).copied().collect())
    }

    fn block_format(&self, name: &str, shape: &[usize]) -> Option<BlockFormat> {
        let format = self.file.block_format(&self.naming.tensor(name))?;
        let is_in_rows = matches!(shape, [_, row] if row.is_multiple_of(format.length()));
        (is_in_rows && self.naming.axes(name, 2).is_sorted()).then_some(format)
    }

    fn read_blocks(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<u8>, WeightError> {
        let stored_name = self.naming.tensor(name);
        let format = self
            .block_format(name, shape)
            .ok_or_else(|| self.file.fault(&stored_name, "is not in blocks"))?;
        let mut blocks = Vec::new();
        for range in self.stored_ranges(name, shape, rows) {
            blocks.extend(self.file.blocks(&stored_name, format, range)?);
        }
        Ok(blocks)
    }

    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        if let Some(&largest) = self.largest.borrow().get(name) {
            return Ok(largest);
        }
        let rows_at_once = ELEMENTS_AT_ONCE / shape[1..].iter().product::<usize>() + 1;
        let mut largest = 0.0;
        for start in (0..shape[0]).step_by(rows_at_once) {
            let values = self.read_rows(name, shape, start..shape[0].min(start + rows_at_once))?;
            largest = largest_magnitude(&values).max(largest);
        }
        self.largest.borrow_mut().insert(name.into(), largest);
        Ok(largest)
    }
}
