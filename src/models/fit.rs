//! Checks a file against the tensors that the graphs read, before any work is done.

use std::collections::{BTreeMap, HashSet};

use diffc_ir::List;

use super::Stage;
use super::tensors::Tensors;
use crate::error::{Error, Result, first_few};

/// Says which tensors the file lacks or has in another shape, if any. Where there is a `listing`,
/// what is needed is spelled as it spells it.
pub(super) fn misfits(stages: &[Stage], tensors: &Tensors, listing: Option<&Tensors>) -> Option<String> {
    let needed: BTreeMap<&str, &[usize]> = stages.iter().flat_map(Stage::source_tensors).collect();
    let misfit = |(&name, &shape): (&&str, &&[usize])| {
        if tensors.shape(name).is_some_and(|found| as_matrix(&found) == as_matrix(shape)) {
            return None;
        }
        let own = tensors.naming.tensor(name);
        let listed = listing.and_then(|listing| listing.file.shape(&listing.naming.tensor(name)));
        let wanted = listed.map_or_else(|| as_stored(name, shape, tensors), <[usize]>::to_vec);
        Some(match tensors.file.shape(&own) {
            None => format!("{own:?} {} is missing", List(&wanted)),
            Some(found) => format!("{own:?} has shape {}, but {} is needed", List(found), List(&wanted)),
        })
    };
    let misfits: Vec<String> = needed.iter().filter_map(misfit).collect();
    (!misfits.is_empty()).then(|| {
        format!("in {} of {} tensors: {}", misfits.len(), needed.len(), first_few(misfits.into_iter()))
    })
}

/// Naming schemes differ on whether a layer is linear or a 1×1 convolution.
fn as_matrix(shape: &[usize]) -> &[usize] {
    if let [_, _, 1, 1] = shape { &shape[..2] } else { shape }
}

fn as_stored(name: &str, shape: &[usize], tensors: &Tensors) -> Vec<usize> {
    let mut stored = shape.to_vec();
    tensors
        .naming
        .axes(name, shape.len())
        .into_iter()
        .zip(shape)
        .for_each(|(place, &extent)| stored[place] = extent);
    stored[0] *= if tensors.naming.third(name).is_some() { 3 } else { 1 };
    stored
}

/// The file's names for the tensors that the stages read.
pub(super) fn read_names(stages: &[Stage], tensors: &Tensors) -> HashSet<String> {
    stages.iter().flat_map(Stage::source_tensors).map(|(name, _)| tensors.naming.tensor(name)).collect()
}

/// Fails on unused weights inside the stages' modules. They are layers that the settings leave out,
/// and running without them would be silently wrong.
pub(super) fn check_leftovers(stages: &[Stage], tensors: &Tensors, read: &HashSet<String>) -> Result<()> {
    let modules = || stages.iter().flat_map(|stage| &stage.modules);
    let is_inside = |name: &&str| {
        !read.contains(*name) && modules().any(|module| tensors.naming.is_weight_of(name, module))
    };
    let layers: Vec<String> =
        tensors.file.names().filter(is_inside).map(|name| format!("{name:?}")).collect();
    if layers.is_empty() {
        return Ok(());
    }
    Err(Error::Weights(format!(
        "{:?} has layers that this {} does not run: {}. Check that it is whole, and that any config given is its own",
        tensors.file.path,
        tensors.class,
        first_few(layers.into_iter())
    )))
}
