//! A part's stages with its files. They are checked against each other before any work is done, and each
//! stage is told where its values come from.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::rc::Rc;

use diffc_ir::List;

use super::parts::Found;
use super::sharktank::{self, Seeded};
use super::stage::Values;
use super::tensors::Tensors;
use super::{Request, Stage};
use crate::error::first_few;
use crate::source::{Checkpoint, is_quantisers_note};
use crate::{Failure, Result, Weights};

pub(super) struct Component<'a> {
    /// The part's key, or the name of a graph's stage.
    pub(super) name: String,
    pub(super) found: &'a Found,
    pub(super) stages: Vec<Stage>,
}

/// Keeps the stages that are asked for, checks their files, and gives each its values. Returns those stages,
/// and the tensors that nothing reads. The tensors of a stage that is left out do not count as unread.
pub(super) fn settle(
    mut components: Vec<Component<'_>>,
    request: &Request<'_>,
    assumptions: &mut Vec<String>,
) -> Result<(Vec<Stage>, Vec<String>)> {
    note_how_files_were_read(&components, request.reading.ema, assumptions)?;
    for component in &mut components {
        let values = component.values(request.weights);
        sharktank::respell(component.found, &values, &mut component.stages)?;
    }
    let unused = unused(&components);
    check_stage_names(&components, request.stages)?;

    let mut stages: Vec<Stage> = Vec::new();
    for mut component in components {
        let settled = component.settle(request.stages, request.weights, assumptions);
        settled.map_err(|failure| failure.with_part(&component.name))?;
        for stage in component.stages {
            match stages.iter_mut().find(|host| stage.is_attached && host.name() == stage.name()) {
                Some(host) => host.attached.push(stage),
                None => stages.push(stage),
            }
        }
    }
    Ok((stages, unused))
}

fn note_how_files_were_read(
    components: &[Component<'_>],
    wants_averages: Option<bool>,
    assumptions: &mut Vec<String>,
) -> Result<()> {
    let mut reads_averages = false;
    let mut has_averages = false;
    for component in components {
        for note in component.found.files().flat_map(|tensors| &tensors.file.notes) {
            if !assumptions.contains(note) {
                assumptions.push(note.clone());
            }
        }
        if let Some(tensors) = component.found.values_or_listing() {
            reads_averages |= tensors.naming.reads_moving_averages();
            has_averages |= !tensors.file.averages.is_empty();
        }
    }
    if wants_averages.is_none() && reads_averages {
        assumptions.push(
            "the weights are the ExponentialMovingAverage copies, which DDPM samples with; the option `no_ema` takes \
             the plain ones"
                .into(),
        );
    }
    if wants_averages == Some(true) && !reads_averages && !has_averages {
        let message = "the model has no moving averages beside its weights; leave out the option `ema`";
        return Err(Failure::options(message).with_setting("ema"));
    }
    Ok(())
}

fn check_stage_names(components: &[Component<'_>], wanted: &[String]) -> Result<()> {
    let names: Vec<&str> = components
        .iter()
        .flat_map(|component| &component.stages)
        .filter(|stage| !stage.is_internal && !stage.is_attached)
        .map(Stage::name)
        .collect();
    for name in wanted {
        if !names.contains(&name.as_str()) {
            let message = format!("the model has no stage {name:?}; it has: {}", names.join(", "));
            return Err(Failure::options(message).with_setting("stage"));
        }
    }
    Ok(())
}

/// The names of the tensors that no stage reads.
fn unused(components: &[Component<'_>]) -> Vec<String> {
    struct Use<'a> {
        file: &'a Rc<Checkpoint>,
        read: HashSet<String>,
        parts: Vec<&'a str>,
    }
    let mut uses: Vec<Use<'_>> = Vec::new();
    for component in components {
        for tensors in component.found.files() {
            let read = names_read(&component.stages, tensors);
            match uses.iter_mut().find(|earlier| Rc::ptr_eq(earlier.file, &tensors.file)) {
                Some(earlier) => {
                    earlier.read.extend(read);
                    earlier.parts.push(&component.name);
                }
                None => uses.push(Use { file: &tensors.file, read, parts: vec![&component.name] }),
            }
        }
    }

    let mut names = BTreeSet::new();
    for Use { file, read, parts } in uses {
        // Parts in files of their own may share names, so such a name gets its part's before it.
        let label = match parts[..] {
            [part] if components.len() > 1 => format!("{part}/"),
            _ => String::new(),
        };
        names.extend(file.names().filter(|name| !read.contains(*name)).map(|name| format!("{label}{name}")));
    }
    names.into_iter().collect()
}

/// A file's names for the tensors that the stages read.
fn names_read(stages: &[Stage], tensors: &Tensors) -> HashSet<String> {
    let mut names = HashSet::new();
    for (name, _) in stages.iter().flat_map(Stage::source_tensors) {
        let stored_name = tensors.naming.tensor(name);
        names.extend(tensors.file.scale_of(&stored_name));
        names.insert(stored_name);
    }
    names
}

/// The tensors that a file lacks, or has in another shape.
struct Misfits {
    /// The first one's name in the file.
    first: String,
    /// It continues a sentence such as "the file differs from the model".
    words: String,
}

impl Component<'_> {
    /// With no stages `wanted`, all are kept.
    pub(super) fn settle(
        &mut self,
        wanted: &[String],
        weights: &Weights,
        assumptions: &mut Vec<String>,
    ) -> Result<()> {
        let read: Vec<HashSet<String>> =
            self.found.files().map(|file| names_read(&self.stages, file)).collect();
        if !wanted.is_empty() {
            self.stages.retain(|stage| wanted.iter().any(|name| name == stage.name()));
        }
        for tensors in self.found.files() {
            tensors.file.refuse_other_quantisers()?;
        }
        let inferred = sharktank::past_the_cut(self.found, &self.stages, assumptions);
        self.check_tensors(&inferred, weights)?;
        for (file, read) in self.found.files().zip(&read) {
            self.check_leftovers(file, read)?;
        }

        let values = self.values(weights);
        for stage in &mut self.stages {
            stage.part.clone_from(&self.name);
            stage.values = values.clone();
            stage.counted_in = self.found.files().next().cloned();
            stage.inferred = inferred.len() as u64;
            sharktank::check_scales(stage)?;
        }
        Ok(())
    }

    /// A part that was named on its own keeps its values, if it has any.
    fn values(&self, weights: &Weights) -> Values {
        let tensors = self.found.values_or_listing();
        let with_values = tensors.filter(|tensors| tensors.file.has_values());
        match (weights, with_values) {
            (&Weights::Random(seed), None) => Values::Seeded(Seeded(seed)),
            (&Weights::Random(seed), Some(_)) if !self.found.is_replacement => Values::Seeded(Seeded(seed)),
            (_, Some(tensors)) => Values::File(Rc::clone(tensors)),
            (_, None) => Values::None { why: tensors.and_then(|listing| listing.file.absent.clone()) },
        }
    }

    /// Fails unless the files have each tensor that the stages read. A cut listing need not have the `inferred` ones.
    fn check_tensors(&self, inferred: &HashSet<String>, weights: &Weights) -> Result<()> {
        let Found { config, tensors, values, is_inferred, is_replacement, .. } = self.found;
        let does_not_fit = |file: &Tensors, what: &str, Misfits { first, words }: Misfits| {
            let path = &file.file.path;
            let message = format!(
                "{path:?} does not fit {what} {words}. Check that the weights are whole, and belong to it"
            );
            Failure::weights(message).with_tensor(first)
        };
        let mut what = match config {
            Some(config) => format!("the model of {}", config.origin()),
            None => "the graph".into(),
        };

        if let Some(tensors) = tensors {
            match self.misfits(tensors, None, inferred) {
                Some(Misfits { first, words }) if *is_inferred => {
                    return Err(tensors.not_whole(&format!("differs from it {words}")).with_tensor(first));
                }
                Some(misfits) => return Err(does_not_fit(tensors, &what, misfits)),
                None => what = format!("the listing {:?}", tensors.file.path),
            }
        }
        if let Some(values) = values {
            if let Some(misfits) = self.misfits(values, tensors.as_deref(), &HashSet::new()) {
                return Err(does_not_fit(values, &what, misfits));
            }
        } else if let Weights::File(path) = weights
            && !is_replacement
            && !self.stages.is_empty()
        {
            let name = &self.name;
            let message =
                format!("{path:?} has no weights for `{name}`; give the option `weights` the whole model's");
            return Err(Failure::weights(message).with_setting("weights"));
        }
        Ok(())
    }

    /// Where there is a `listing`, a shape that is needed is given as the listing has it.
    fn misfits(
        &self,
        tensors: &Tensors,
        listing: Option<&Tensors>,
        inferred: &HashSet<String>,
    ) -> Option<Misfits> {
        let needed: BTreeMap<&str, &[usize]> = self.stages.iter().flat_map(Stage::source_tensors).collect();
        let mut first = None;
        let mut problems = Vec::new();
        for (&name, &shape) in &needed {
            let stored_name = tensors.naming.tensor(name);
            let stored_shape = tensors.stored_shape(name, shape);
            let fits = match tensors.exact_shape(name) {
                Some(found) => essence(name, &found) == essence(name, shape),
                None => tensors.file.dtype(&stored_name, stored_shape.iter().product()).is_some(),
            };
            if fits || inferred.contains(name) {
                continue;
            }
            let listed = listing.and_then(|listing| listing.file.shape(&listing.naming.tensor(name)));
            let wanted = List(listed.unwrap_or(&stored_shape));
            problems.push(match (tensors.file.shape(&stored_name), tensors.file.bytes(&stored_name)) {
                (Some(found), _) => {
                    format!("{stored_name:?} has shape {}, but {wanted} is needed", List(found))
                }
                (None, Some(bytes)) => format!("{stored_name:?} has {bytes} bytes, which cannot be {wanted}"),
                (None, None) => format!("{stored_name:?} {wanted} is missing"),
            });
            first.get_or_insert(stored_name);
        }
        let words =
            format!("in {} of {} tensors: {}", problems.len(), needed.len(), first_few(problems.into_iter()));
        Some(Misfits { first: first?, words })
    }

    /// Fails on unused weights inside the stages' modules. They are layers that the settings leave out, and
    /// running without them would be silently wrong.
    fn check_leftovers(&self, tensors: &Tensors, read: &HashSet<String>) -> Result<()> {
        let modules = self.stages.iter().flat_map(|stage| &stage.modules);
        let starts: Vec<String> = modules.map(|module| tensors.naming.module(module)).collect();
        let mut leftovers = Vec::new();
        for name in tensors.file.live_names() {
            let is_inside = starts.iter().any(|start| name.starts_with(start));
            if is_inside
                && !read.contains(name)
                && tensors.naming.is_weight(name)
                && !is_quantisers_note(name)
            {
                leftovers.push(name);
            }
        }
        let Some(&first) = leftovers.first() else { return Ok(()) };
        let message = format!(
            "{:?} has layers that this {} does not run, or scales that it does not apply: {}. Check that it is whole, \
             and that any config given is its own",
            tensors.file.path,
            tensors.class(),
            first_few(leftovers.iter().map(|name| format!("{name:?}")))
        );
        Err(Failure::weights(message).with_tensor(first))
    }
}

/// A shape without what files differ on: whether a layer is linear or a 1×1 convolution, and the axes that a
/// quantiser's vectors, a learnt token or a table of positions have only to broadcast.
fn essence(name: &str, shape: &[usize]) -> Vec<usize> {
    match shape {
        _ if sharktank::is_quantisers(name) => shape.iter().copied().filter(|&extent| extent != 1).collect(),
        &[rows, columns, 1, 1] => vec![rows, columns],
        [1, rest @ ..] if !name.ends_with(".weight") && !rest.is_empty() => rest.into(),
        _ => shape.into(),
    }
}
