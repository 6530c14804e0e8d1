//! LoRAs and their kin, merged into each matrix as it is read. The graphs do not change, so they cost nothing to run.

mod change;
mod file;
mod targets;

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use diffc_ir::{List, WeightError, Weights};
use sha2::{Digest, Sha256};

use self::change::Change;
pub(super) use self::change::largest_magnitude;
use self::file::refusal;
use self::targets::Targets;
pub(crate) use self::targets::{Finder, Layers, Target, by_own_names};
use super::stage::{Values, hash_file};
use super::{Model, Request, sharktank};
use crate::error::first_few;
use crate::source::{self, Checkpoint};
use crate::{Lora, Result};

/// A stage's values, and the changes to them by each tensor's name.
pub(crate) struct Merged {
    pub(super) base: Values,
    changes: Changes,
}

type Changes = BTreeMap<String, Vec<Weighted>>;

/// A change, with its file and the user's weight for it.
struct Weighted {
    file: Rc<Checkpoint>,
    change: Change,
    weight: f32,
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

/// Gives the stages their LoRAs, and returns a note on what each changed.
pub(super) fn merge(model: &mut Model, request: &Request<'_>) -> Result<Vec<String>> {
    let mut changes: Vec<Changes> = model.stages.iter().map(|_| Changes::new()).collect();
    let mut notes = Vec::new();
    for lora in request.loras {
        notes.push(add(lora, model, request, &mut changes)?);
    }
    for (stage, changes) in model.stages.iter_mut().zip(changes) {
        if stage.values.weights().is_some() && !changes.is_empty() {
            stage.values = Values::Merged(Rc::new(Merged { base: stage.values.clone(), changes }));
        }
    }
    Ok(notes)
}

/// Adds one LoRA to each stage's changes, and returns a note on what it changed.
fn add(lora: &Lora, model: &Model, request: &Request<'_>, changes: &mut [Changes]) -> Result<String> {
    let is_whole = request.stages.is_empty();
    let Lora { path, weight } = lora;
    let (file, settings) = source::lora::open(path, request.reading.downloads)?;
    let file = Rc::new(file);
    let targets = Targets::new(&model.stages, is_whole && model.denoiser().is_some());
    if !weight.is_finite() {
        return Err(refusal(&file, &format!("has the weight {weight}; give it a finite one")));
    }

    let mut tally = Tally::default();
    for change in file::changes(&file, &settings)? {
        let (stage, target) = targets.find(&change.layer, |shape| change.fits(&file, shape));
        match target {
            Target::Layer(tensor, _) if sharktank::quantised_layer(tensor).is_some() => {
                let problem = format!(
                    "changes the int8 tensor {tensor:?}; give it to `diffc quantize` with the float model"
                );
                return Err(refusal(&file, &problem).with_tensor(tensor));
            }
            Target::Layer(tensor, shape) if change.fits(&file, shape) => {
                *tally.changed.entry(model.stages[stage].name()).or_insert(0) += 1;
                // PEFT's DoRA would still set the rows' lengths.
                if *weight != 0.0 {
                    let weighted = Weighted { file: Rc::clone(&file), change, weight: *weight };
                    changes[stage].entry(tensor.into()).or_default().push(weighted);
                }
            }
            Target::Layer(_, shape) => {
                let shapes = change.shapes(&file);
                tally.misfits.push(format!("{:?} is {shapes}, for a layer of {}", change.layer, List(shape)));
            }
            Target::Unknown => tally.misfits.push(format!("the model has no layer {:?}", change.layer)),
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

impl Merged {
    pub(super) fn hash_into(
        &self,
        hasher: &mut Sha256,
        hashed_files: &mut Vec<Rc<Checkpoint>>,
    ) -> Result<()> {
        for (tensor, changes) in &self.changes {
            for Weighted { file, change, weight } in changes {
                hasher.update(format!("{:?}", (tensor, change, weight)));
                hash_file(file, hasher, hashed_files)?;
            }
        }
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
        for Weighted { file, change, weight } in self.changes_to(name) {
            change.apply(file, *weight, &mut matrix, shape)?;
        }
        Ok(matrix)
    }

    /// With only plain LoRAs, this is an upper bound.
    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        let mut bound = self.base()?.largest(name, shape)?;
        for Weighted { file, change, weight } in self.changes_to(name) {
            match change.bound(file, *weight)? {
                Some(added) => bound += added,
                None => return Ok(largest_magnitude(&self.read(name, shape)?)),
            }
        }
        Ok(bound)
    }
}
