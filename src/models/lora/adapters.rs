//! LoRAs that are packed beside a model, and chosen when painting. Each keeps its two factors, which the back end lays
//! out for the device.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use diffc_ir::{Op, Tensor, WeightError};
use diffc_runtime::internal::recipe::{ADAPTERS, Control, ControlKind};
use sha2::Sha256;

use super::file::refusal;
use super::targets::Rows;
use super::{Changes, Weighted, add, hash_changes};
use crate::models::{Model, Request, Stage, sharktank};
use crate::source::Checkpoint;
use crate::{Adapter, Failure, Lora, Result};

/// The most rank in one adapter's change to one layer. It bounds the time of the dispatch that applies it.
const MOST_RANK: usize = 512;

/// One adapter's changes to one stage.
pub(crate) struct Packed {
    changes: Changes,
    /// What the change to a quantised or smoothed matrix is divided by, to be in that matrix's units: a value for each
    /// row, and one for each input channel. Where a list is empty, nothing is.
    divisors: HashMap<String, [Vec<f32>; 2]>,
}

/// Gives the stages their adapters, and returns a note on what each changes.
pub(crate) fn attach(model: &mut Model, request: &Request<'_>) -> Result<Vec<String>> {
    let mut names: Vec<String> = Vec::new();
    let mut notes = Vec::new();
    for Adapter { name, path } in request.adapters {
        if name.trim().is_empty() || name.contains(':') || names.contains(name) {
            let message =
                format!("{name:?} cannot name an adapter; give each a name of its own, without a colon");
            return Err(Failure::options(message).with_setting("adapter"));
        }
        names.push(name.clone());
        let mut changes: Vec<Changes> = model.stages.iter().map(|_| Changes::new()).collect();
        let (tally, _) = add(&Lora::new(path, 1.0), model, request, &mut changes)?;
        notes.push(format!("as the adapter {name:?}, {tally}"));
        for (stage, changes) in model.stages.iter_mut().zip(changes) {
            if !changes.is_empty() {
                check(stage, &changes)?;
                stage.adapters.insert(name.clone(), Rc::new(Packed::new(stage, changes)?));
            }
        }
    }
    if let Some(recipe) = model.recipe.as_mut().filter(|_| !names.is_empty()) {
        let control = Control { kind: ControlKind::Adapters { names }, required: false, needs: None };
        recipe.controls.insert(ADAPTERS.into(), control);
    }
    Ok(notes)
}

/// Fails on a change that only a merge can make.
fn check(stage: &Stage, changes: &Changes) -> Result<()> {
    let graph = &stage.instances[0].graph;
    let mut matrices = HashSet::new();
    for node in graph.values().map(|value| &graph[value]) {
        let matrix = match node.op {
            Op::Conv2d { .. } | Op::Linear => node.args[1],
            Op::IntContract(_) => node.args[node.args.len() - 1],
            _ => continue,
        };
        matrices.extend(graph.weight(matrix).iter().flat_map(|own| own.sources()).map(|(name, _)| name));
    }
    for (tensor, changes) in changes {
        for Weighted { file, change, .. } in changes {
            let rank = change.delta.rank(file);
            let problem = if change.magnitudes.is_some() {
                "is a DoRA, whose effect is not a sum".into()
            } else if !matrices.contains(tensor.as_str()) {
                format!("changes {tensor:?}, which is not the matrix of a layer")
            } else if rank > MOST_RANK {
                format!(
                    "changes {:?} at a rank of {rank}, and an adapter's limit is {MOST_RANK}",
                    change.layer
                )
            } else {
                continue;
            };
            let problem =
                format!("{problem}, so it cannot be chosen when painting; give it as the option `lora`");
            return Err(refusal(file, &problem).with_setting("adapter"));
        }
    }
    Ok(())
}

impl Packed {
    fn new(stage: &Stage, changes: Changes) -> Result<Self> {
        let shapes: HashMap<&str, &[usize]> = stage.source_tensors().collect();
        let mut divisors = HashMap::new();
        if let Some(weights) = stage.weights() {
            for tensor in changes.keys() {
                let [by_row, by_column] = sharktank::factors_of(tensor, |name| shapes.contains_key(name))
                    .map(|name| {
                        name.map_or(Ok(Vec::new()), |name| weights.read(&name, shapes[name.as_str()]))
                    });
                divisors.insert(tensor.clone(), [by_row?, by_column?]);
            }
        }
        Ok(Self { changes, divisors })
    }

    fn changes_to(&self, tensor: &str) -> &[Weighted] {
        self.changes.get(tensor).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn hash_into(
        &self,
        hasher: &mut Sha256,
        hashed_files: &mut Vec<Rc<Checkpoint>>,
    ) -> Result<()> {
        hash_changes(&self.changes, hasher, hashed_files)
    }
}

impl diffc_codegen::Changes for Packed {
    fn rank(&self, tensor: &str) -> usize {
        self.changes_to(tensor).iter().map(|own| own.change.delta.rank(&own.file)).sum()
    }

    fn factors(&self, tensor: &str, shape: &[usize]) -> Result<[Tensor; 2], WeightError> {
        let (mut ups, mut downs) = (Vec::new(), Vec::new());
        // A file may change one layer under two names.
        for Weighted { file, change, rows, .. } in self.changes_to(tensor) {
            let [mut up, down] = change.delta.split(file)?;
            up.data.iter_mut().for_each(|value| *value *= change.scale);
            let half = up.data.len() / 2;
            match *rows {
                Rows::Same => {}
                Rows::Swapped => up.data.rotate_left(half),
                Rows::Share(share) => up = up.slice(0, shape[0] / share.span * share.index, shape[0]),
            }
            ups.push(up);
            downs.push(down);
        }
        let (mut up, mut down) =
            (Tensor::concat(&Vec::from_iter(&ups), 1), Tensor::concat(&Vec::from_iter(&downs), 0));
        if let Some([by_row, by_column]) = self.divisors.get(tensor) {
            let taps = shape[2..].iter().product();
            let rows = up.data.chunks_mut(up.shape[1]).zip(by_row);
            for (values, divisor) in rows.chain(down.data.chunks_mut(taps).zip(by_column.iter().cycle())) {
                values.iter_mut().for_each(|value| *value /= divisor);
            }
        }
        Ok([up, down])
    }
}
