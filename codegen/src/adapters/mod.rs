//! Adapters: LoRAs that are packed beside a stage, and chosen when it runs.
//!
//! To a runtime, an adapter is a list of *updates*. Each adds the product of two narrow factors to a range of one
//! matrix on the device, just after that is uploaded. A float matrix is updated itself, so a step costs what it did.
//! A rounded matrix gets a side branch instead. The branch's two matrices are *blanks*, which are zeros and in no
//! shard, and the updates fill each adapter's share of them.

mod factors;
mod update;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use diffc_ir::{DType, Tensor, Weight, WeightError, Weights};
use diffc_passes::Branch;

pub(crate) use self::factors::Factors;
pub(crate) use self::update::{Update, shader};
use crate::Stage;

/// A blank's source tensor is named by one of these, and then by the number of its branch.
const BLANK_DOWN: &str = "adapters:down.";
const BLANK_UP: &str = "adapters:up.";

/// What one adapter adds to the tensors of one stage.
pub trait Changes {
    /// The rank of its change to a tensor. It is 0 where it changes nothing.
    fn rank(&self, tensor: &str) -> usize;

    /// `up [O, rank]` and `down [rank, the tensor's other extents together]`, whose product is that change.
    fn factors(&self, tensor: &str, shape: &[usize]) -> Result<[Tensor; 2], WeightError>;
}

/// The adapters that change a stage, by their names.
pub type StageAdapters = BTreeMap<String, Rc<dyn Changes>>;

/// Whether a weight is a blank, or a part of one.
pub(crate) fn is_blank(weight: &Weight) -> bool {
    weight.sources().iter().any(|(name, _)| name.starts_with(BLANK_DOWN) || name.starts_with(BLANK_UP))
}

/// A stage's adapters, and the side branches that its graphs have been given.
pub(crate) struct Adapting<'a> {
    pub(crate) adapters: &'a StageAdapters,
    values: Option<&'a dyn Weights>,
    /// How the blanks and the factors are stored.
    pub(crate) dtype: DType,
    /// The matrix that each branch runs beside.
    branched: RefCell<Vec<Weight>>,
}

impl<'a> Adapting<'a> {
    pub(crate) fn new(stage: &'a Stage, storage: DType) -> Self {
        let dtype = if storage == DType::F32 { DType::F32 } else { DType::F16 };
        Self {
            adapters: &stage.adapters,
            values: stage.weights.as_deref(),
            dtype,
            branched: RefCell::default(),
        }
    }

    pub(crate) fn has_branches(&self) -> bool {
        !self.branched.borrow().is_empty()
    }

    /// The ranks of the adapters before the named one together, or of all of them.
    fn rank_before(&self, end: Option<&str>, matrix: &Weight) -> usize {
        let mut rank = 0;
        for (_, adapter) in self.adapters.iter().take_while(|(name, _)| Some(name.as_str()) != end) {
            rank += matrix.sources().iter().map(|(tensor, _)| adapter.rank(tensor)).sum::<usize>();
        }
        rank
    }

    /// The side branch of a rounded matrix, if any adapter changes that. Every size of the stage gets the same one.
    pub(crate) fn branch(&self, matrix: &Weight, shape: &[usize]) -> Option<Branch> {
        let rank = self.rank_before(None, matrix).next_multiple_of(4);
        if rank == 0 {
            return None;
        }
        let mut branched = self.branched.borrow_mut();
        let number = branched.iter().position(|earlier| earlier == matrix).unwrap_or_else(|| {
            branched.push(matrix.clone());
            branched.len() - 1
        });
        let blank = |start: &str, shape: Vec<usize>| {
            Weight::Cast(Weight::Source { name: format!("{start}{number}"), shape }.into(), self.dtype)
        };
        Some(Branch {
            down: blank(BLANK_DOWN, [&[rank], &shape[1..]].concat()),
            up: blank(BLANK_UP, vec![shape[0], 1, 1, rank]),
        })
    }

    /// What the named adapter adds to a float matrix or a blank.
    pub(crate) fn changes(&self, name: &str, matrix: &Weight) -> Result<Vec<Factors>, WeightError> {
        factors::through(matrix, &|tensor, shape| self.changes_to_source(name, tensor, shape), self.values)
    }

    fn changes_to_source(
        &self,
        name: &str,
        tensor: &str,
        shape: &[usize],
    ) -> Result<Vec<Factors>, WeightError> {
        let branched = self.branched.borrow();
        let host = |start: &str| branched.get(tensor.strip_prefix(start)?.parse::<usize>().ok()?);
        let Some(matrix) = host(BLANK_DOWN).or(host(BLANK_UP)) else {
            let adapter = &self.adapters[name];
            if adapter.rank(tensor) == 0 {
                return Ok(Vec::new());
            }
            return Ok(vec![Factors::new(adapter.factors(tensor, shape)?, shape)]);
        };

        let mut first = self.rank_before(Some(name), matrix);
        let mut changes = Vec::new();
        for change in self.changes(name, matrix)? {
            let rank = change.rank();
            changes.push(match tensor.starts_with(BLANK_DOWN) {
                true => change.into_down_blank(first, shape[0]),
                false => change.into_up_blank(first, shape[3]),
            });
            first += rank;
        }
        Ok(changes)
    }
}
