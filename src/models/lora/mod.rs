//! LoRAs, added to each matrix as it is read. The graphs do not change, so they cost nothing to run.

mod file;
mod targets;

use std::collections::BTreeMap;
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

/// Gives the stages their LoRAs, and says what each changed. A model is whole if no stage was left out.
pub(super) fn merge(model: &mut Model, loras: &[Lora], is_whole: bool) -> Result<Vec<String>> {
    let mut changes = Vec::from_iter(model.stages.iter().map(|_| Changes::new()));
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

/// Adds one LoRA to each stage's changes, and says what it changed. It must change a model that is whole.
fn add(
    Lora { path, weight }: &Lora,
    model: &Model,
    is_whole: bool,
    changes: &mut [Changes],
) -> Result<String> {
    let (file, settings) = source::lora::open(path)?;
    let (file, stages) = (Rc::new(file), &model.stages);
    let targets = Targets::new(stages, is_whole && model.denoiser().is_some());
    let refuse = |problem: &str| Err(refusal(&file, problem));
    if !weight.is_finite() {
        return refuse(&format!("has the weight {weight}; give it a finite one"));
    }
    let (mut counts, mut misfits, mut not_run) = (BTreeMap::new(), Vec::new(), 0);
    for pair in file::pairs(&file, &settings)? {
        let [down, up] = [&pair.down, &pair.up].map(|name| file.shape(name).unwrap_or_default());
        let (stage, target) = targets.find(&pair.layer, |shape| fits(down, up, shape));
        match target {
            Target::Layer(tensor, _) if sharktank::quantised_layer(tensor).is_some() => {
                return refuse(&format!(
                    "changes the int8 tensor {tensor:?}; give it to `diffc quantize` with the float model"
                ));
            }
            Target::Layer(tensor, shape) if fits(down, up, shape) => {
                *counts.entry(stages[stage].name()).or_insert(0) += 1;
                let change = (Rc::clone(&file), Pair { scale: weight * pair.scale, ..pair });
                changes[stage].entry(tensor.into()).or_default().push(change);
            }
            Target::Layer(_, shape) => {
                let [up, down, shape] = [up, down, shape].map(List);
                misfits.push(format!("{:?} is {up} by {down}, for a layer of {shape}", pair.layer));
            }
            Target::Unknown => misfits.push(format!("the model has no layer {:?}", pair.layer)),
            Target::NotRun => not_run += 1,
        }
    }
    if !misfits.is_empty() {
        let verdict = if counts.is_empty() { "matches nothing" } else { "does not fit" };
        let misfits = first_few(misfits.into_iter());
        return refuse(&format!("{verdict}, so it is for another family of model: {misfits}"));
    }
    if counts.is_empty() && is_whole {
        return refuse("matches nothing, since all its layers are in parts that this model lacks");
    }
    let mut note = format!("the LoRA {path:?} changed {} layers", counts.values().sum::<usize>());
    note.extend(counts.iter().map(|(stage, count)| format!(", {count} in `{stage}`")));
    note.extend((not_run > 0).then(|| format!("; {not_run} more are for layers that are not run")));
    Ok(note + &file::caveats(&file, &settings))
}

/// Whether up · down has a layer's shape. A 1×1 convolution may be stored as a matrix, and the reverse.
fn fits(down: &[usize], up: &[usize], layer: &[usize]) -> bool {
    let taps = |shape: &[usize]| shape[2..].iter().copied().filter(|&extent| extent != 1).collect::<Vec<_>>();
    matches!((down, up, layer), ([rank, inputs, ..], [outputs, same, ..], [rows, columns, ..]) if (rank, outputs, inputs) == (same, rows, columns))
        && taps(down) == taps(layer)
        && taps(up).is_empty()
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

    /// Each change to a tensor: its scale, and its down and up matrices.
    fn factors(&self, name: &str) -> impl Iterator<Item = Result<(f32, Vec<f32>, Vec<f32>), WeightError>> {
        self.changes.get(name).into_iter().flatten().map(|(file, Pair { down, up, scale, .. })| {
            let read = |name: &str| file.weight(name, file.shape(name).unwrap_or_default().iter().product());
            Ok((*scale, read(down)?, read(up)?))
        })
    }
}

impl Weights for Merged {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let mut matrix = self.base()?.read(name, shape)?;
        for factors in self.factors(name) {
            let ((scale, down, up), columns) = (factors?, matrix.len() / shape[0]);
            for (row, ups) in matrix.chunks_mut(columns).zip(up.chunks(up.len() / shape[0])) {
                for (up, downs) in ups.iter().zip(down.chunks(columns)) {
                    row.iter_mut().zip(downs).for_each(|(weight, down)| *weight += scale * up * down);
                }
            }
        }
        Ok(matrix)
    }

    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        let largest = |values: &[f32]| values.iter().fold(0.0, |max: f32, value| max.max(value.abs()));
        self.factors(name).try_fold(self.base()?.largest(name, shape)?, |bound, factors| {
            let (scale, down, up) = factors?;
            Ok(bound + scale.abs() * (up.len() / shape[0]) as f32 * largest(&down) * largest(&up))
        })
    }
}
