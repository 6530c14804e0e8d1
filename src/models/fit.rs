//! Checks a file against the tensors that the graphs read, before any work is done.

use std::collections::{BTreeMap, HashSet};

use diffc_ir::List;

use super::tensors::Tensors;
use super::{Stage, int8};
use crate::error::{Error, Result, first_few};

/// Says which tensors the file lacks or has in another shape, if any, apart from those that are
/// `inferred`. Where there is a `listing`, what is needed is spelled as it spells it.
pub(super) fn misfits(
    stages: &[Stage],
    tensors: &Tensors,
    listing: Option<&Tensors>,
    inferred: &HashSet<String>,
) -> Option<String> {
    let needed: BTreeMap<&str, &[usize]> = stages.iter().flat_map(Stage::source_tensors).collect();
    let misfit = |(&name, &shape): (&&str, &&[usize])| {
        let (own, stored) = (tensors.naming.tensor(name), tensors.as_stored(name, shape));
        let fits = match tensors.exact_shape(name) {
            Some(found) => essence(name, &found) == essence(name, shape),
            None => tensors.file.dtype(&own, stored.iter().product()).is_some(),
        };
        if fits || inferred.contains(name) {
            return None;
        }
        let listed = listing.and_then(|listing| listing.file.shape(&listing.naming.tensor(name)));
        let wanted = List(listed.unwrap_or(&stored));
        Some(match (tensors.file.shape(&own), tensors.file.bytes(&own)) {
            (Some(found), _) => format!("{own:?} has shape {}, but {wanted} is needed", List(found)),
            (None, Some(bytes)) => format!("{own:?} has {bytes} bytes, which cannot be {wanted}"),
            (None, None) => format!("{own:?} {wanted} is missing"),
        })
    };
    let misfits: Vec<String> = needed.iter().filter_map(misfit).collect();
    (!misfits.is_empty()).then(|| {
        format!("in {} of {} tensors: {}", misfits.len(), needed.len(), first_few(misfits.into_iter()))
    })
}

/// A shape without what files differ on: whether a layer is linear or a 1×1 convolution, and the
/// axes that a quantiser's vectors have only to broadcast.
fn essence(name: &str, shape: &[usize]) -> Vec<usize> {
    match shape {
        _ if int8::is_quantisers(name) => shape.iter().copied().filter(|&extent| extent != 1).collect(),
        &[rows, columns, 1, 1] => vec![rows, columns],
        _ => shape.into(),
    }
}

/// The file's names for the tensors that the stages read.
pub(super) fn read_names(stages: &[Stage], tensors: &Tensors) -> HashSet<String> {
    let names = stages.iter().flat_map(Stage::source_tensors).map(|(name, _)| tensors.naming.tensor(name));
    names.flat_map(|name| tensors.file.scale_of(&name).into_iter().chain([name])).collect()
}

/// Fails on unused weights inside the stages' modules. They are layers that the settings leave out,
/// and running without them would be silently wrong.
pub(super) fn check_leftovers(stages: &[Stage], tensors: &Tensors, read: &HashSet<String>) -> Result<()> {
    let modules = || stages.iter().flat_map(|stage| &stage.modules);
    let is_inside = |name: &&str| {
        !read.contains(*name) && modules().any(|module| tensors.naming.is_weight_of(name, module))
    };
    let layers: Vec<String> =
        tensors.file.live_names().filter(is_inside).map(|name| format!("{name:?}")).collect();
    if layers.is_empty() {
        return Ok(());
    }
    Err(Error::Weights(format!(
        "{:?} has layers that this {} does not run, or scales that it does not apply: {}. Check that it is whole, and that any config given is its own",
        tensors.file.path,
        tensors.class,
        first_few(layers.into_iter())
    )))
}
