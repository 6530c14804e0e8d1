//! How a file names and lays out a network's tensors.
//!
//! A network is written once, in diffusers' current names and PyTorch's layouts. A [`Naming`] spells
//! each of those names as one file does. Under LDM's naming, for example, the network asks for
//! `decoder.mid_block.resnets.0.conv1.weight` and is given the file's
//! `first_stage_model.decoder.mid.block_1.conv1.weight`.
//!
//! Names are translated in that direction for two reasons. A message can then name a missing tensor as
//! the user's file would, and every tensor that no network asks for is known to be unused.
//!
//! Each network's folder has its own schemes. This file has what they share.

use std::collections::BTreeMap;
use std::fmt::Debug;

use crate::source::Checkpoint;
use crate::{Failure, Result};

/// Where Stable Diffusion's single files have their networks.
pub(crate) const STANDARD_PREFIXES: [&str; 8] = [
    "model.diffusion_model.",
    "first_stage_model.",
    "cond_stage_model.transformer.",
    "cond_stage_model.model.",
    "conditioner.embedders.0.transformer.",
    "conditioner.embedders.0.model.",
    "conditioner.embedders.1.model.",
    "conditioner.embedders.1.transformer.",
];

/// Its `Debug` form is a part of the cache's key.
pub(crate) trait Naming: Debug {
    fn scheme(&self) -> Scheme;

    /// What precedes every name of the network in the file, such as `first_stage_model.`
    fn prefix(&self) -> &str;

    /// What the names of all of a module's tensors start with in the file.
    fn module(&self, module: &str) -> String;

    /// The file's name for a tensor.
    fn tensor(&self, name: &str) -> String {
        match name.rsplit_once('.') {
            Some((layer, parameter)) => self.module(layer) + parameter,
            None => format!("{}{name}", self.prefix()),
        }
    }

    /// For each of PyTorch's axes, its place in a stored tensor of this rank.
    fn axes(&self, _name: &str, rank: usize) -> Vec<usize> {
        (0..rank).collect()
    }

    /// Which rows of the stored tensor a tensor is, where the file stores several as one.
    fn share(&self, _name: &str) -> Share {
        Share::WHOLE
    }

    /// Whether the file has the second half of a tensor's rows before the first.
    fn swaps_halves(&self, _name: &str) -> bool {
        false
    }

    /// Whether a name in the file is that of a weight, and not of an optimiser's slot or a spare copy.
    fn is_weight(&self, _stored_name: &str) -> bool {
        true
    }

    /// Whether the names are those of moving averages, which some checkpoints are sampled with.
    fn reads_moving_averages(&self) -> bool {
        false
    }
}

/// Whose names they are, as a possessive for messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scheme(pub(crate) &'static str);

pub(crate) const DIFFUSERS: Scheme = Scheme("diffusers'");

/// `span` of `count` equal ranges of a tensor's rows, from number `index` on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share {
    pub(crate) index: usize,
    pub(crate) span: usize,
    pub(crate) count: usize,
}

impl Share {
    pub(crate) const WHOLE: Self = Self { index: 0, span: 1, count: 1 };

    /// The rows of the whole tensor, of which the share has so many.
    pub(crate) fn all_rows(self, own_rows: usize) -> usize {
        own_rows / self.span * self.count
    }
}

/// diffusers' own names behind a prefix. The default is a file's names exactly as they are.
#[derive(Debug, Default)]
pub(crate) struct Prefixed(pub(crate) String);

impl Naming for Prefixed {
    fn scheme(&self) -> Scheme {
        DIFFUSERS
    }

    fn prefix(&self) -> &str {
        &self.0
    }

    fn module(&self, module: &str) -> String {
        format!("{}{module}.", self.0)
    }
}

/// For people: "LDM's names, behind `vae.`"
pub(crate) fn describe(naming: &dyn Naming) -> String {
    let Scheme(whose) = naming.scheme();
    match naming.prefix() {
        "" => format!("{whose} names"),
        prefix => format!("{whose} names, behind {prefix:?}"),
    }
}

/// Whole segments of diffusers' names, and what another scheme has in their place.
pub(crate) type Respellings = &'static [(&'static str, &'static str)];

/// Applies respellings, in their order, to a path that ends with a dot.
pub(crate) fn respell(path: &str, respellings: Respellings) -> String {
    let mut path = format!(".{path}");
    for (from, to) in respellings {
        path = path.replace(&format!(".{from}."), &format!(".{to}."));
    }
    path.split_off(1)
}

pub(crate) fn segments(name: &str) -> impl Iterator<Item = &str> {
    name.split(['.', '/'])
}

/// The whole segments before the first one at which a network starts.
pub(crate) fn prefix_of(name: &str, starts_network: impl Fn(&str) -> bool) -> Option<&str> {
    if starts_network(name) {
        return Some("");
    }
    for (separator, _) in name.match_indices(['.', '/']) {
        let (prefix, rest) = name.split_at(separator + 1);
        if starts_network(rest) {
            return Some(prefix);
        }
    }
    None
}

/// The prefix with the most tensors of a network behind it. Bare names win a tie, and any other tie is
/// an error.
pub(crate) fn commonest_prefix<'a>(
    file: &Checkpoint,
    names: &[&'a str],
    starts_network: impl Fn(&str) -> bool,
) -> Result<Option<&'a str>> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for name in names {
        if let Some(prefix) = prefix_of(name, &starts_network) {
            *counts.entry(prefix).or_default() += 1;
        }
    }
    // Whatever else a single file holds is a spare, as it is for other tools.
    if let Some(&standard) = counts.keys().find(|prefix| STANDARD_PREFIXES.contains(prefix)) {
        return Ok(Some(standard));
    }
    let most = counts.values().copied().max().unwrap_or(0);
    counts.retain(|_, count| *count == most);
    let winners: Vec<&str> = counts.into_keys().collect();
    match winners[..] {
        [first, second, ..] if !first.is_empty() => Err(Failure::model(format!(
            "{:?} holds two models, behind {first:?} and {second:?}; save the one that you want in a file of its own",
            file.path
        ))),
        _ => Ok(winners.first().copied()),
    }
}
