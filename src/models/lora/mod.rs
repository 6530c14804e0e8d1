//! LoRAs, added to each matrix as it is read. The graphs do not change, so they cost nothing to run.

mod file;
mod targets;

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use diffc_ir::{List, WeightError, Weights};
use sha2::{Digest, Sha256};

use self::file::{Pair, refusal};
use self::targets::Targets;
pub(crate) use self::targets::{Finder, Layers, Target, by_own_names};
use super::stage::{Values, hash_file};
use super::{Model, sharktank};
use crate::error::first_few;
use crate::source::{self, Checkpoint};
use crate::{Lora, Result};

/// A stage's values, and the changes to them by each tensor's name.
pub(crate) struct Merged {
    base: Values,
    changes: Changes,
}

type Changes = BTreeMap<String, Vec<(Rc<Checkpoint>, Pair)>>;

/// The values of one change to a matrix, which is `scale` · `up` · `down`.
struct Factors {
    scale: f32,
    down: Vec<f32>,
    up: Vec<f32>,
}

/// What became of the layers of one LoRA.
#[derive(Default)]
struct Tally<'a> {
    /// How many layers it changed in each stage.
    changed: BTreeMap<&'a str, usize>,
    /// What is wrong with each layer that does not fit the model.
    misfits: Vec<String>,
    not_run: usize,
}

/// Gives the stages their LoRAs, and returns a note on what each changed. A model is whole if no stage was
/// left out.
pub(super) fn merge(model: &mut Model, loras: &[Lora], is_whole: bool) -> Result<Vec<String>> {
    let mut changes: Vec<Changes> = model.stages.iter().map(|_| Changes::new()).collect();
    let mut notes = Vec::new();
    for lora in loras {
        notes.push(add(lora, model, is_whole, &mut changes)?);
    }
    for (stage, changes) in model.stages.iter_mut().zip(changes) {
        if stage.values.weights().is_some() && !changes.is_empty() {
            stage.values = Values::Merged(Rc::new(Merged { base: stage.values.clone(), changes }));
        }
    }
    Ok(notes)
}

/// Adds one LoRA to each stage's changes, and returns a note on what it changed.
fn add(lora: &Lora, model: &Model, is_whole: bool, changes: &mut [Changes]) -> Result<String> {
    let Lora { path, weight } = lora;
    let (file, settings) = source::lora::open(path)?;
    let file = Rc::new(file);
    let targets = Targets::new(&model.stages, is_whole && model.denoiser().is_some());
    if !weight.is_finite() {
        return Err(refusal(&file, &format!("has the weight {weight}; give it a finite one")));
    }

    let mut tally = Tally::default();
    for pair in file::pairs(&file, &settings)? {
        let down = file.shape(&pair.down).unwrap_or_default();
        let up = file.shape(&pair.up).unwrap_or_default();
        let (stage, target) = targets.find(&pair.layer, |shape| fits(down, up, shape));
        match target {
            Target::Layer(tensor, _) if sharktank::quantised_layer(tensor).is_some() => {
                let problem = format!(
                    "changes the int8 tensor {tensor:?}; give it to `diffc quantize` with the float model"
                );
                return Err(refusal(&file, &problem).with_tensor(tensor));
            }
            Target::Layer(tensor, shape) if fits(down, up, shape) => {
                *tally.changed.entry(model.stages[stage].name()).or_insert(0) += 1;
                let change = (Rc::clone(&file), Pair { scale: weight * pair.scale, ..pair });
                changes[stage].entry(tensor.into()).or_default().push(change);
            }
            Target::Layer(_, shape) => {
                let misfit = format!(
                    "{:?} is {} by {}, for a layer of {}",
                    pair.layer,
                    List(up),
                    List(down),
                    List(shape)
                );
                tally.misfits.push(misfit);
            }
            Target::Unknown => tally.misfits.push(format!("the model has no layer {:?}", pair.layer)),
            Target::NotRun => tally.not_run += 1,
        }
    }
    tally.check(&file, is_whole)?;
    Ok(tally.note(path) + &file::caveats(&file, &settings))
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

/// Whether up · down has a layer's shape. A 1×1 convolution may be stored as a matrix, and the reverse.
fn fits(down: &[usize], up: &[usize], layer: &[usize]) -> bool {
    let [down_rank, inputs, down_kernel @ ..] = down else { return false };
    let [outputs, up_rank, up_kernel @ ..] = up else { return false };
    let [rows, columns, kernel @ ..] = layer else { return false };
    down_rank == up_rank
        && outputs == rows
        && inputs == columns
        && without_ones(down_kernel) == without_ones(kernel)
        && without_ones(up_kernel).is_empty()
}

fn without_ones(extents: &[usize]) -> Vec<usize> {
    extents.iter().copied().filter(|&extent| extent != 1).collect()
}

impl Merged {
    pub(super) fn hash_into(
        &self,
        hasher: &mut Sha256,
        hashed_files: &mut Vec<Rc<Checkpoint>>,
    ) -> Result<()> {
        for (tensor, changes) in &self.changes {
            for (file, pair) in changes {
                hasher.update(format!("{:?}", (tensor, &pair.down, pair.scale)));
                hash_file(file, hasher, hashed_files)?;
            }
        }
        self.base.hash_into(hasher, hashed_files)
    }

    fn base(&self) -> Result<Rc<dyn Weights>, WeightError> {
        self.base.weights().ok_or_else(|| WeightError::new("a LoRA has no weights to change"))
    }

    fn changes_to(&self, name: &str) -> &[(Rc<Checkpoint>, Pair)] {
        match self.changes.get(name) {
            Some(changes) => changes,
            None => &[],
        }
    }
}

impl Factors {
    fn read(file: &Checkpoint, pair: &Pair) -> Result<Self, WeightError> {
        let read = |name: &str| file.weight(name, file.shape(name).unwrap_or_default().iter().product());
        Ok(Self { scale: pair.scale, down: read(&pair.down)?, up: read(&pair.up)? })
    }
}

impl Weights for Merged {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let mut matrix = self.base()?.read(name, shape)?;
        for (file, pair) in self.changes_to(name) {
            let Factors { scale, down, up } = Factors::read(file, pair)?;
            let columns = matrix.len() / shape[0];
            let rank = up.len() / shape[0];
            for (row, up_row) in matrix.chunks_mut(columns).zip(up.chunks(rank)) {
                for (up_value, down_row) in up_row.iter().zip(down.chunks(columns)) {
                    for (weight, down_value) in row.iter_mut().zip(down_row) {
                        *weight += scale * up_value * down_value;
                    }
                }
            }
        }
        Ok(matrix)
    }

    /// This is an upper bound, which is found without multiplying the matrices.
    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        let mut bound = self.base()?.largest(name, shape)?;
        for (file, pair) in self.changes_to(name) {
            let Factors { scale, down, up } = Factors::read(file, pair)?;
            let rank = up.len() / shape[0];
            bound += scale.abs() * rank as f32 * largest_magnitude(&down) * largest_magnitude(&up);
        }
        Ok(bound)
    }
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()))
}
