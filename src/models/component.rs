//! A part's stages with its files: checks them against each other, and settles where values come from.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

use diffc_ir::SeededWeights;

use super::parts::Found;
use super::stage::Values;
use super::tensors::Tensors;
use super::{Stage, fit, int8};
use crate::error::{Error, Result};
use crate::source::Checkpoint;
use crate::{Options, Weights};

pub(super) struct Component {
    /// The part's key, or a graph's stage.
    pub(super) name: String,
    pub(super) found: Found,
    pub(super) stages: Vec<Stage>,
}

/// Keeps the stages asked for, checks their files, and gives each its values. Returns them, and
/// the tensors that nothing reads. Those of a stage that is left out are not among them.
pub(super) fn settle(
    mut components: Vec<Component>,
    options: &Options,
    assumptions: &mut Vec<String>,
) -> Result<(Vec<Stage>, Vec<String>)> {
    for component in &mut components {
        let values = component.values(options);
        int8::respell(&component.found, &values, &mut component.stages)?;
    }
    let unused = unused(&components);
    let names: Vec<&str> =
        components.iter().flat_map(|component| &component.stages).map(Stage::name).collect();
    if let Some(unknown) = options.stages.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(Error::Options(format!(
            "the model has no stage {unknown:?}; it has: {}",
            names.join(", ")
        )));
    }
    for component in &mut components {
        let read: Vec<_> = component.files().map(|file| fit::read_names(&component.stages, file)).collect();
        component.stages.retain(|stage| {
            options.stages.is_empty() || options.stages.iter().any(|name| name == stage.name())
        });
        let inferred = int8::past_the_cut(&component.found, &component.stages, assumptions);
        component.check(&read, &inferred, options)?;
        let (values, spelling) = (component.values(options), component.files().next().cloned());
        for stage in &mut component.stages {
            (stage.values, stage.spelling) = (values.clone(), spelling.clone());
            stage.inferred = inferred.len() as u64;
            int8::check_scales(stage)?;
        }
    }
    Ok((components.into_iter().flat_map(|component| component.stages).collect(), unused))
}

/// Parts in files of their own may share names, so those get their part's before them.
fn unused(components: &[Component]) -> Vec<String> {
    let mut files: Vec<(&Rc<Checkpoint>, HashSet<String>, Vec<&str>)> = Vec::new();
    for component in components {
        for tensors in component.files() {
            let read = fit::read_names(&component.stages, tensors);
            match files.iter_mut().find(|(file, ..)| Rc::ptr_eq(file, &tensors.file)) {
                Some((_, earlier, users)) => {
                    earlier.extend(read);
                    users.push(&component.name);
                }
                None => files.push((&tensors.file, read, vec![&component.name])),
            }
        }
    }
    let mut names = BTreeSet::new();
    for (file, read, users) in &files {
        let label =
            if users.len() == 1 && components.len() > 1 { format!("{}/", users[0]) } else { String::new() };
        names.extend(file.names().filter(|name| !read.contains(*name)).map(|name| format!("{label}{name}")));
    }
    names.into_iter().collect()
}

impl Component {
    pub(super) fn files(&self) -> impl Iterator<Item = &Rc<Tensors>> {
        self.found.own.iter().chain(&self.found.given)
    }

    /// `read` has, for each of the files, the names that any stage of the part reads.
    fn check(&self, read: &[HashSet<String>], inferred: &HashSet<String>, options: &Options) -> Result<()> {
        let Found { config, own, given, is_inferred, is_replacement, .. } = &self.found;
        let refuse = |file: &Tensors, what: &str, misfits: String| {
            Err(Error::Weights(format!(
                "{:?} does not fit {what} {misfits}. Check that the weights are whole, and belong to it",
                file.file.path
            )))
        };
        let what =
            config.as_ref().map_or("the graph".into(), |config| format!("the model of {}", config.origin()));
        if let Some(own) = own
            && let Some(misfits) = fit::misfits(&self.stages, own, None, inferred)
        {
            return if *is_inferred {
                Err(own.not_whole(&format!("differs from it {misfits}")))
            } else {
                refuse(own, &what, misfits)
            };
        }
        match (given, &options.weights) {
            (Some(given), _) => {
                if let Some(misfits) = fit::misfits(&self.stages, given, own.as_deref(), &HashSet::new()) {
                    return refuse(
                        given,
                        &own.as_ref().map_or(what, |listing| format!("the listing {:?}", listing.file.path)),
                        misfits,
                    );
                }
            }
            (None, Weights::File(path)) if !is_replacement && !self.stages.is_empty() => {
                return Err(Error::Weights(format!(
                    "{path:?} has no weights for `{}`; give --weights the whole model's",
                    self.name
                )));
            }
            _ => {}
        }
        self.files().zip(read).try_for_each(|(file, read)| fit::check_leftovers(&self.stages, file, read))
    }

    /// A part that was named on its own keeps its values, if it has any.
    fn values(&self, options: &Options) -> Values {
        let file = self.found.tensors().filter(|tensors| tensors.file.has_values());
        match (&options.weights, file) {
            (&Weights::Random(seed), file) if file.is_none() || !self.found.is_replacement => {
                Values::Seeded(SeededWeights(seed))
            }
            (_, Some(tensors)) => Values::File(Rc::clone(tensors)),
            _ => Values::None { why: self.found.tensors().and_then(|listing| listing.file.absent.clone()) },
        }
    }
}
