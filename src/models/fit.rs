//! Checks a checkpoint against the tensors that the graphs read, before any work is done.

use std::collections::BTreeMap;

use diffc_ir::List;

use super::Stage;
use crate::error::{Error, Result, first_few};
use crate::source::Checkpoint;

/// The checkpoint's tensors that no stage reads. Fails if it lacks one, or has it in another shape.
pub(super) fn unused_tensors(stages: &[Stage], checkpoint: Option<&Checkpoint>) -> Result<Vec<String>> {
    let Some(checkpoint) = checkpoint else { return Ok(Vec::new()) };
    let needed: BTreeMap<&str, &[usize]> =
        stages.iter().flat_map(|stage| stage.graphs[0].source_tensors()).collect();
    let misfit = |(name, &shape): (&&str, &&[usize])| match checkpoint.shape(name) {
        None => Some(format!("{name:?} {} is missing", List(shape))),
        Some(found) if found != shape => {
            Some(format!("{name:?} has shape {}, but {} is needed", List(found), List(shape)))
        }
        Some(_) => None,
    };
    let misfits: Vec<String> = needed.iter().filter_map(misfit).collect();
    if !misfits.is_empty() {
        return Err(Error::Weights(format!(
            "{:?} does not fit the model in {} of {} tensors: {}. Check that the weights are whole, and belong to this config",
            checkpoint.path,
            misfits.len(),
            needed.len(),
            first_few(misfits.into_iter())
        )));
    }
    Ok(checkpoint.names().filter(|name| !needed.contains_key(name)).map(str::to_owned).collect())
}
