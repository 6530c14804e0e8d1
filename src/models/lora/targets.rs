//! Which of a model's layers a LoRA's name means. kohya writes `_` for `.`, so all names are compared that way.

use std::collections::HashMap;

use crate::models::families::Part;
use crate::models::naming::Share;
use crate::models::{Stage, sharktank};

/// What tools put before a layer's name, whatever its part.
const WRAPPERS: [&str; 3] = ["base_model_model_", "lora_", "lycoris_"];

#[derive(Clone)]
pub(crate) enum Target<'a> {
    /// The name and the shape of the layer's matrix.
    Layer(&'a str, &'a [usize]),
    /// Matrices whose rows the LoRA has as those of one layer, each with its shape and its share of them.
    Stacked(Vec<(&'a str, &'a [usize], Share)>),
    /// A matrix whose two halves of rows the LoRA has the other way round.
    Swapped(&'a str, &'a [usize]),
    /// The layer is in a part that is not being compiled, or past the last one whose result is read.
    NotRun,
    Unknown,
}

/// Where a matrix's rows are among those of a LoRA's layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rows {
    Same,
    Share(Share),
    Swapped,
}

/// Matrices by name, each with its rows.
type Matrices<'a> = Vec<(&'a str, Rows)>;

impl<'a> Target<'a> {
    /// The shape of the layer as the LoRA has it, and the matrices that it stands for.
    pub(super) fn layer(&self) -> Option<(Vec<usize>, Matrices<'a>)> {
        Some(match *self {
            Self::Layer(name, shape) => (shape.into(), vec![(name, Rows::Same)]),
            Self::Swapped(name, shape) => (shape.into(), vec![(name, Rows::Swapped)]),
            Self::Stacked(ref parts) => {
                let &(_, shape, share) = parts.first()?;
                let rows = parts.iter().map(|&(name, _, share)| (name, Rows::Share(share))).collect();
                ([&[share.all_rows(shape[0])], &shape[1..]].concat(), rows)
            }
            Self::NotRun | Self::Unknown => return None,
        })
    }
}

/// Finds a stage's layer by a LoRA's name for it, which has lost the prefix of its part.
pub(crate) type Finder<'a> = Box<dyn Fn(&str) -> Target<'a> + 'a>;

/// A stage's matrices, by their layers' names with `_` for `.`
pub(crate) struct Layers<'a>(HashMap<String, Target<'a>>);

impl<'a> Layers<'a> {
    /// `alias` gives another name that LoRAs may have for a layer.
    pub(crate) fn of(stage: &'a Stage, alias: impl Fn(&str) -> String) -> Self {
        let mut layers = HashMap::new();
        for (name, shape) in stage.source_tensors() {
            if let Some(layer) = name.strip_suffix(".weight").or(sharktank::quantised_layer(name))
                && shape.len() > 1
            {
                let layer = &sharktank::ungrouped(layer);
                layers.insert(flat(layer), Target::Layer(name, shape));
                layers.insert(flat(&alias(layer)), Target::Layer(name, shape));
            }
        }
        Self(layers)
    }

    pub(crate) fn find(&self, name: &str) -> Target<'a> {
        // diffusers' older files have no number after `to_out`.
        let numbered = || self.0.get(&format!("{name}_0")).filter(|_| name.ends_with("_to_out"));
        self.0.get(name).or_else(numbered).cloned().unwrap_or(Target::Unknown)
    }
}

/// The finder of a stage whose layers LoRAs name as diffusers does.
pub(crate) fn by_own_names(stage: &Stage) -> Finder<'_> {
    let layers = Layers::of(stage, str::to_owned);
    Box::new(move |name| layers.find(name))
}

fn flat(name: &str) -> String {
    name.replace('.', "_")
}

fn unwrapped(mut name: &str) -> &str {
    for wrapper in WRAPPERS {
        name = name.strip_prefix(wrapper).unwrap_or(name);
    }
    name
}

/// The layers of all of a model's stages.
pub(super) struct Targets<'a> {
    stages: &'a [Stage],
    finders: Vec<Finder<'a>>,
    /// Those that the model may have.
    parts: &'a [&'static Part],
    /// No part is missing or left out, so a part that the model lacks is another family's.
    is_whole: bool,
}

impl<'a> Targets<'a> {
    pub(super) fn new(stages: &'a [Stage], parts: &'a [&'static Part], is_whole: bool) -> Self {
        let finders = stages.iter().map(|stage| (stage.lora_layers)(stage)).collect();
        Self { stages, finders, parts, is_whole }
    }

    /// The number of the layer's stage, and the layer. `fits` tells whether the LoRA's matrices suit a shape.
    pub(super) fn find(&self, layer: &str, fits: impl Fn(&[usize]) -> bool) -> (usize, Target<'a>) {
        let name = flat(&layer.replace(".processor.", "."));
        let name = unwrapped(&name);

        // The longest prefix wins, since one part's may start with another's. Where families share one, the model's own does.
        let is_own = |part: &str| self.stages.iter().any(|stage| stage.part == part);
        let prefixes =
            self.parts.iter().flat_map(|part| part.lora_prefixes.iter().map(|prefix| (part.key, *prefix)));
        let named = prefixes
            .filter(|(_, prefix)| name.starts_with(prefix))
            .max_by_key(|(part, prefix)| (prefix.len(), is_own(part)));
        if let Some((part, prefix)) = named {
            return self.find_in(part, unwrapped(&name[prefix.len()..]));
        }

        // PEFT saves a lone network's layers without saying which part it was. The first part that they
        // fit takes them. If they fit none, the first part that could own them answers.
        let mut first_answer = None;
        for part in self.parts.iter().filter(|part| (part.may_own_layer)(name)) {
            let answer = self.find_in(part.key, name);
            if answer.1.layer().is_some_and(|(shape, _)| fits(&shape)) {
                return answer;
            }
            first_answer.get_or_insert(answer);
        }
        first_answer.unwrap_or((0, Target::Unknown))
    }

    fn find_in(&self, part: &str, name: &str) -> (usize, Target<'a>) {
        let mut is_compiled = false;
        for (number, stage) in self.stages.iter().enumerate() {
            if stage.part != part {
                continue;
            }
            is_compiled = true;
            match self.finders[number](name) {
                Target::Unknown => {}
                target => return (number, target),
            }
        }
        (0, if is_compiled || self.is_whole { Target::Unknown } else { Target::NotRun })
    }
}
