//! LoRAs and their kin, merged into each matrix as it is read. The graphs do not change, so they cost nothing to run.

mod adapters;
mod change;
mod file;
mod targets;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use diffc_ir::{BlockFormat, List, WeightError, Weights};
use sha2::{Digest, Sha256};

pub(super) use self::adapters::{Packed, attach};
use self::change::Change;
pub(super) use self::change::largest_magnitude;
use self::file::refusal;
pub(crate) use self::targets::{Finder, Layers, Target, by_own_names};
use self::targets::{Rows, Targets};
use super::stage::{Values, hash_file};
use super::{Model, Request, Stage, sharktank};
use crate::error::first_few;
use crate::source::{self, Checkpoint};
use crate::{Lora, Result};

/// A stage's values, and the changes to them by each tensor's name.
pub(crate) struct Merged {
    pub(super) base: Values,
    changes: Changes,
    /// The matrix that was changed last, by its name. Its rows are asked for a range at a time.
    last: RefCell<(String, Vec<f32>)>,
}

type Changes = BTreeMap<String, Vec<Weighted>>;

/// A change, with its file and the user's weight for it.
struct Weighted {
    file: Rc<Checkpoint>,
    change: Rc<Change>,
    weight: f32,
    rows: Rows,
}

impl Weighted {
    fn apply(&self, matrix: &mut [f32], shape: &[usize]) -> Result<(), WeightError> {
        let length = matrix.len();
        match self.rows {
            Rows::Same => self.change.apply(&self.file, self.weight, matrix, shape)?,
            Rows::Swapped => {
                matrix.rotate_left(length / 2);
                self.change.apply(&self.file, self.weight, matrix, shape)?;
                matrix.rotate_left(length / 2);
            }
            // The change to a row depends on no other row, so zeros stand in for the other matrices.
            Rows::Share(share) => {
                let stacked_shape = [&[share.all_rows(shape[0])], &shape[1..]].concat();
                let start = length / share.span * share.index;
                let mut stacked = vec![0.0; length / share.span * share.count];
                stacked[start..][..length].copy_from_slice(matrix);
                self.change.apply(&self.file, self.weight, &mut stacked, &stacked_shape)?;
                matrix.copy_from_slice(&stacked[start..][..length]);
            }
        }
        Ok(())
    }
}

/// What became of the layers of one LoRA.
#[derive(Default)]
struct Tally<'a> {
    /// How many layers it changed in each stage.
    changed: BTreeMap<&'a str, usize>,
    /// What is wrong with each layer that does not fit the model.
    misfits: Vec<String>,
    not_run: usize,
    /// Whether any matrix that it changed was in blocks.
    unpacks: bool,
}

/// Gives the stages their LoRAs, and returns a note on what each changed.
pub(super) fn merge(model: &mut Model, request: &Request<'_>) -> Result<Vec<String>> {
    let mut changes: Vec<Changes> = model.stages.iter().map(|_| Changes::new()).collect();
    let mut notes = Vec::new();
    for lora in request.loras {
        let (mut note, unpacks) = add(lora, model, request, &mut changes)?;
        if unpacks {
            note += "; those layers cannot keep their blocks, so the option `precision` decides their size";
        }
        notes.push(note);
    }
    for (stage, changes) in model.stages.iter_mut().zip(changes) {
        check_mergeable(stage, &changes)?;
        if stage.values.weights().is_some() && !changes.is_empty() {
            stage.values = Values::Merged(Rc::new(Merged {
                base: stage.values.clone(),
                changes,
                last: RefCell::default(),
            }));
        }
    }
    Ok(notes)
}

/// Fails on a change to a matrix that is not stored as the layer's real one.
fn check_mergeable(stage: &Stage, changes: &Changes) -> Result<()> {
    let names: HashSet<&str> = stage.source_tensors().map(|(name, _)| name).collect();
    for (tensor, changes) in changes {
        let kind = match sharktank::factors_of(tensor, |name| names.contains(name)) {
            [Some(_), _] => "int8",
            [None, Some(_)] => "smoothed",
            [None, None] => continue,
        };
        let problem = format!(
            "changes the {kind} tensor {tensor:?}; give it as the option `adapter`, or to `diffc quantize` with the float model"
        );
        return Err(refusal(&changes[0].file, &problem).with_tensor(tensor));
    }
    Ok(())
}

/// Adds one LoRA to each stage's changes, and returns a note on what it changed, and whether any of that was in blocks.
fn add(lora: &Lora, model: &Model, request: &Request<'_>, changes: &mut [Changes]) -> Result<(String, bool)> {
    let is_whole = request.stages.is_empty();
    let Lora { path, weight } = lora;
    let (file, settings) = source::lora::open(path, request.reading.downloads)?;
    let file = Rc::new(file);
    let targets = Targets::new(&model.stages, &model.possible_parts, is_whole && model.denoiser().is_some());
    if !weight.is_finite() {
        return Err(refusal(&file, &format!("has the weight {weight}; give it a finite one")));
    }

    let mut tally = Tally::default();
    for change in file::changes(&file, &settings)? {
        let (stage, target) = targets.find(&change.layer, |shape| change.fits(&file, shape));
        let Some((shape, matrices)) = target.layer() else {
            match target {
                Target::NotRun => tally.not_run += 1,
                _ => tally.misfits.push(format!("the model has no layer {:?}", change.layer)),
            }
            continue;
        };
        let tensor = matrices[0].0;
        if !change.fits(&file, &shape) {
            let shapes = change.shapes(&file);
            tally.misfits.push(format!("{:?} is {shapes}, for a layer of {}", change.layer, List(&shape)));
            continue;
        }
        if matrices.len() > 1 && change.spans_rows(&file) {
            let problem = format!(
                "has a DoRA by columns for {:?}, which is three layers; only one by rows is implemented there",
                change.layer
            );
            return Err(refusal(&file, &problem));
        }
        *tally.changed.entry(model.stages[stage].name()).or_insert(0) += 1;
        // PEFT's DoRA would still set the rows' lengths.
        if *weight == 0.0 {
            continue;
        }
        let values = model.stages[stage].values.weights();
        tally.unpacks |= values.is_some_and(|values| values.block_format(tensor, &shape).is_some());
        let change = Rc::new(change);
        for (tensor, rows) in matrices {
            let weighted =
                Weighted { file: Rc::clone(&file), change: Rc::clone(&change), weight: *weight, rows };
            changes[stage].entry(tensor.into()).or_default().push(weighted);
        }
    }
    tally.check(&file, is_whole)?;
    Ok((tally.note(path) + &file::caveats(&file, &settings), tally.unpacks))
}

impl Tally<'_> {
    /// Fails if any layer does not fit, or if the LoRA changes nothing in a model that is whole.
    fn check(&self, file: &Checkpoint, is_whole: bool) -> Result<()> {
        if !self.misfits.is_empty() {
            let verdict = if self.changed.is_empty() { "matches nothing" } else { "does not fit" };
            let misfits = first_few(self.misfits.iter().cloned());
            return Err(refusal(
                file,
                &format!("{verdict}, so it is for another family of model: {misfits}"),
            ));
        }
        if self.changed.is_empty() && is_whole {
            let problem = "matches nothing, since all its layers are in parts that this model lacks";
            return Err(refusal(file, problem));
        }
        Ok(())
    }

    fn note(&self, path: &Path) -> String {
        let total: usize = self.changed.values().sum();
        let mut note = format!("the LoRA {path:?} changed {total} layers");
        for (stage, count) in &self.changed {
            note += &format!(", {count} in `{stage}`");
        }
        if self.not_run > 0 {
            note += &format!("; {} more are for layers that are not run", self.not_run);
        }
        note
    }
}

fn hash_changes(
    changes: &Changes,
    hasher: &mut Sha256,
    hashed_files: &mut Vec<Rc<Checkpoint>>,
) -> Result<()> {
    for (tensor, changes) in changes {
        for Weighted { file, change, weight, rows } in changes {
            hasher.update(format!("{:?}", (tensor, change, weight, rows)));
            hash_file(file, hasher, hashed_files)?;
        }
    }
    Ok(())
}

impl Merged {
    pub(super) fn hash_into(
        &self,
        hasher: &mut Sha256,
        hashed_files: &mut Vec<Rc<Checkpoint>>,
    ) -> Result<()> {
        hash_changes(&self.changes, hasher, hashed_files)?;
        self.base.hash_into(hasher, hashed_files)
    }

    fn base(&self) -> Result<Rc<dyn Weights>, WeightError> {
        self.base.weights().ok_or_else(|| WeightError::new("a LoRA has no weights to change"))
    }

    fn changes_to(&self, name: &str) -> &[Weighted] {
        match self.changes.get(name) {
            Some(changes) => changes,
            None => &[],
        }
    }
}

impl Weights for Merged {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let mut matrix = self.base()?.read(name, shape)?;
        for weighted in self.changes_to(name) {
            weighted.apply(&mut matrix, shape)?;
        }
        Ok(matrix)
    }

    fn read_rows(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<f32>, WeightError> {
        if self.changes_to(name).is_empty() {
            return self.base()?.read_rows(name, shape, rows);
        }
        if self.last.borrow().0 != name {
            // The earlier matrix goes before the next is made.
            self.last.take();
            self.last.replace((name.into(), self.read(name, shape)?));
        }
        let row_length: usize = shape[1..].iter().product();
        Ok(self.last.borrow().1[rows.start * row_length..rows.end * row_length].to_vec())
    }

    fn block_format(&self, name: &str, shape: &[usize]) -> Option<BlockFormat> {
        self.base.weights()?.block_format(name, shape).filter(|_| self.changes_to(name).is_empty())
    }

    fn read_blocks(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<u8>, WeightError> {
        self.base()?.read_blocks(name, shape, rows)
    }

    /// With only plain LoRAs, this is an upper bound.
    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        let mut bound = self.base()?.largest(name, shape)?;
        for Weighted { file, change, weight, .. } in self.changes_to(name) {
            match change.bound(file, *weight)? {
                Some(added) => bound += added,
                None => return Ok(largest_magnitude(&self.read(name, shape)?)),
            }
        }
        Ok(bound)
    }
}
