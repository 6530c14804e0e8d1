//! A transformer's names in its makers' own files, which single files, GGUFs and many LoRAs keep.
//!
//! The makers' files differ from diffusers' in three ways: modules have other names, the layers that read one value
//! may be the rows of one tensor, and a modulation without a gate may have its shift before its scale.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use crate::Result;
use crate::models::Stage;
use crate::models::lora::{Finder, Layers, Target};
use crate::models::naming::{Naming, Prefixed, Respellings, Scheme, Share, commonest_prefix, respell};
use crate::source::Checkpoint;

/// The makers' name for a modulation's layer, where its halves may be swapped.
const MODULATION: &str = "adaLN_modulation.1";

pub(super) struct Originals {
    pub(super) scheme: Scheme,
    /// Tensors of which every file of the network has one, and no other file does. A LoRA has none.
    pub(super) marks: &'static [&'static str],
    /// A tensor that only the makers' files have, among those of the network.
    pub(super) original_mark: &'static str,
    /// How a path is spelled, by its first segment.
    pub(super) respellings: fn(&str) -> Respellings,
    /// Which rows of the makers' tensor a layer is.
    pub(super) share: fn(&str) -> Share,
    /// Whether a modulation with two terms has its shift first.
    pub(super) has_shift_first: bool,
}

/// The share of a layer whose last segment says that it gives queries, keys or values.
pub(super) fn third_of_qkv(layer: &str) -> Share {
    let index = match layer.rsplit('.').next() {
        Some("to_q" | "add_q_proj") => 0,
        Some("to_k" | "add_k_proj") => 1,
        Some("to_v" | "add_v_proj") => 2,
        _ => return Share::WHOLE,
    };
    Share { index, span: 1, count: 3 }
}

impl Originals {
    fn rename(&self, path: &str) -> String {
        let respellings = (self.respellings)(path.split('.').next().unwrap_or_default());
        respell(&format!("{path}."), respellings).trim_end_matches('.').into()
    }

    /// Whether the halves of a matrix are swapped, given the makers' name for its layer.
    fn is_swapped(&self, layer: &str, shape: &[usize]) -> bool {
        let has_two_terms = matches!(*shape, [rows, columns] if columns.checked_mul(2) == Some(rows));
        self.has_shift_first && has_two_terms && layer.ends_with(MODULATION)
    }

    /// How a file names the network, if it has it: as its makers do, or as diffusers does.
    pub(super) fn find(&'static self, file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
        let names: Vec<&str> = file.live_names().collect();
        let is_mark = |name: &str| self.marks.contains(&name);
        let Some(prefix) = commonest_prefix(file, &names, is_mark)? else { return Ok(None) };
        if !file.has(&format!("{prefix}{}", self.original_mark)) {
            return Ok(Some(Box::new(Prefixed(prefix.into()))));
        }
        let mut naming =
            Original { originals: self, prefix: prefix.into(), has_scales: false, swapped: BTreeSet::new() };
        for name in names {
            let Some(path) = name.strip_prefix(prefix) else { continue };
            naming.has_scales |= path.ends_with("query_norm.scale");
            if let (Some(layer), Some(shape)) = (path.strip_suffix(".weight"), file.shape(name))
                && self.is_swapped(layer, shape)
            {
                naming.swapped.insert(layer.into());
            }
        }
        Ok(Some(Box::new(naming)))
    }

    /// LoRAs name the layers as diffusers does, or as the makers do.
    pub(super) fn lora_layers<'a>(&self, stage: &'a Stage) -> Finder<'a> {
        let own = Layers::of(stage, str::to_owned);
        let mut originals: HashMap<String, Target<'a>> = HashMap::new();
        for (tensor, shape) in stage.source_tensors().filter(|(_, shape)| shape.len() > 1) {
            let Some(layer) = tensor.strip_suffix(".weight") else { continue };
            let original = self.rename(layer);
            let share = (self.share)(layer);
            let key = original.replace('.', "_");
            if share.count > 1 {
                let stack = originals.entry(key).or_insert(Target::Stacked(Vec::new()));
                if let Target::Stacked(parts) = stack
                    && parts.iter().all(|(other, ..)| *other != tensor)
                {
                    parts.push((tensor, shape, share));
                }
            } else if self.is_swapped(&original, shape) {
                originals.insert(key, Target::Swapped(tensor, shape));
            } else {
                originals.insert(key, Target::Layer(tensor, shape));
            }
        }
        Box::new(move |name| {
            // The prefix of the part is also the start of a block's name in diffusers.
            let name = if name.starts_with("blocks_") { &format!("transformer_{name}") } else { name };
            match own.find(name) {
                Target::Unknown => originals.get(name).cloned().unwrap_or(Target::Unknown),
                target => target,
            }
        })
    }
}

impl fmt::Debug for Originals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.marks.fmt(f)
    }
}

#[derive(Debug)]
struct Original {
    originals: &'static Originals,
    prefix: String,
    /// Whether the weight of a head's norm is called `scale`.
    has_scales: bool,
    /// The layers whose halves are swapped, as the file names them.
    swapped: BTreeSet<String>,
}

fn layer_of(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or("", |(layer, _)| layer)
}

impl Naming for Original {
    fn scheme(&self) -> Scheme {
        self.originals.scheme
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        format!("{}{}.", self.prefix, self.originals.rename(module))
    }

    fn tensor(&self, name: &str) -> String {
        let path = format!("{}{}", self.prefix, self.originals.rename(name));
        if self.has_scales { path.replace("_norm.weight", "_norm.scale") } else { path }
    }

    fn share(&self, name: &str) -> Share {
        (self.originals.share)(layer_of(name))
    }

    fn swaps_halves(&self, name: &str) -> bool {
        self.swapped.contains(&self.originals.rename(layer_of(name)))
    }
}
