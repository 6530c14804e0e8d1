//! A LoRA's file, in kohya's, PEFT's or diffusers' older spelling: a pair of matrices for each layer.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::source::Checkpoint;
use crate::{Failure, Result};

/// What follows a layer's name in the names of its down matrix and of its up matrix.
const SPELLINGS: [[&str; 2]; 5] = [
    [".lora_down.", ".lora_up."],
    [".lora_A.", ".lora_B."],
    [".lora.down.", ".lora.up."],
    [".lora_linear_layer.down.", ".lora_linear_layer.up."],
    ["_lora.down.", "_lora.up."],
];

/// Parts of names that show another kind of adapter.
const OTHER_KINDS: [(&str, &str); 8] = [
    ("dora_scale", "DoRA"),
    ("lora_magnitude_vector", "DoRA"),
    ("hada_", "LoHa"),
    ("lokr_", "LoKr"),
    ("oft_", "OFT"),
    ("ia3", "IA3"),
    ("lora_mid", "Tucker-decomposed LoCon"),
    (".diff", "full-difference LyCORIS"),
];

/// These values of PEFT's `init_lora_weights` change the base model's weights before training. The tensors of
/// such a LoRA look like a plain one's, so only this setting tells them apart.
const REWRITING_STARTS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

/// The prefix of the textual inversions that kohya bundles with a LoRA. The embedding's word follows it.
const EMBEDDINGS: &str = "bundle_emb.";

/// The change to one layer is `scale` · up · down.
pub(super) struct Pair {
    pub(super) layer: String,
    pub(super) down: String,
    pub(super) up: String,
    pub(super) scale: f32,
}

pub(super) fn refusal(file: &Checkpoint, problem: &str) -> Failure {
    Failure::options(format!("the LoRA {:?} {problem}", file.path)).with_setting("lora")
}

/// What a user should know about how a file is read. The text continues the note on the LoRA.
pub(super) fn caveats(file: &Checkpoint, settings: &Map<String, Value>) -> String {
    let mut caveats = String::new();
    let words: BTreeSet<&str> =
        file.names().filter_map(|name| name.strip_prefix(EMBEDDINGS)?.split('.').next()).collect();
    if !words.is_empty() {
        caveats += &format!("; its bundled embeddings are not implemented, so {words:?} are plain words");
    }
    let is_pefts = file.has_name_starting("base_model.model.");
    if is_pefts && settings.is_empty() && !file.names().any(|name| name.ends_with(".alpha")) {
        caveats += "; its alpha is taken to be its rank, since no adapter_config.json is beside it";
    }
    caveats
}

/// Reads the pair of matrices for each layer. `settings` are PEFT's. Any tensor that is left over is an error.
pub(super) fn pairs(file: &Checkpoint, settings: &Map<String, Value>) -> Result<Vec<Pair>> {
    refuse_rewriting_starts(file, settings)?;
    let mut unread: BTreeSet<&str> = file.live_names().filter(|name| !name.starts_with(EMBEDDINGS)).collect();
    let mut pairs = Vec::new();
    let mut layers = BTreeSet::new();
    for down in file.names() {
        let Some((layer, up)) = layer_and_up(down) else { continue };
        if !layers.insert(layer) {
            let problem = format!("holds several adapters for {layer:?}; save each in a file of its own");
            return Err(refusal(file, &problem));
        }
        if !unread.remove(up.as_str()) || !unread.remove(down) {
            return Err(refusal(file, &format!("lacks {up:?}, so it is not whole")).with_tensor(up));
        }

        let rank = match file.shape(down) {
            Some(&[rank, ..]) => rank as f32,
            _ => 0.0,
        };
        let scale = match take_alpha_name(&mut unread, layer, down) {
            Some(name) => read_scalar(file, &name)?.map(|alpha| alpha / rank),
            None => stated_scale(settings, layer, rank),
        };
        let Some(scale) = scale.filter(|scale| scale.is_finite()) else {
            return Err(refusal(file, &format!("has no usable alpha for {layer:?}")));
        };
        pairs.push(Pair { layer: layer.into(), down: down.into(), up, scale });
    }

    refuse_other_kinds(file, &unread)?;
    if pairs.is_empty() {
        let problem = "has no pair of LoRA matrices, so it matches nothing; check that it is a LoRA";
        return Err(refusal(file, problem));
    }
    if let Some(&name) = unread.first() {
        let problem = format!("has {name:?}, which is no part of a plain LoRA and would be left out");
        return Err(refusal(file, &problem).with_tensor(name));
    }
    Ok(pairs)
}

fn refuse_rewriting_starts(file: &Checkpoint, settings: &Map<String, Value>) -> Result<()> {
    for (key, value) in settings {
        if key.ends_with("init_lora_weights")
            && let Some(start) = value.as_str()
            && REWRITING_STARTS.iter().any(|rewriting| start.to_lowercase().starts_with(rewriting))
        {
            let problem = format!(
                "was trained on weights that {start:?} had rewritten; save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
            );
            return Err(refusal(file, &problem));
        }
    }
    Ok(())
}

/// Fails if any tensor that no pair has read belongs to another kind of adapter.
fn refuse_other_kinds(file: &Checkpoint, unread: &BTreeSet<&str>) -> Result<()> {
    for &name in unread {
        // Without this, `.diffusion_model` would look like LyCORIS's `.diff`.
        let searched = name.replace(".diffusion", "");
        for (part, kind) in OTHER_KINDS {
            if searched.contains(part) {
                let problem =
                    format!("is a {kind} adapter (it has {name:?}), and only plain LoRA is implemented");
                return Err(refusal(file, &problem).with_tensor(name));
            }
        }
    }
    Ok(())
}

/// If a tensor is a down matrix, this gives its layer and the name of its up matrix.
fn layer_and_up(down: &str) -> Option<(&str, String)> {
    let stem = down.strip_suffix("weight")?;
    for [down_infix, up_infix] in SPELLINGS {
        // PEFT may put an adapter's name before `weight`.
        if let Some((layer, adapter)) = stem.rsplit_once(down_infix) {
            return Some((layer, format!("{layer}{up_infix}{adapter}weight")));
        }
    }
    None
}

/// Finds the tensor that holds a layer's alpha, if there is one, and marks it as read.
fn take_alpha_name(unread: &mut BTreeSet<&str>, layer: &str, down: &str) -> Option<String> {
    let names = [format!("{layer}.alpha"), format!("{down}.alpha")];
    let name = names.into_iter().find(|name| unread.contains(name.as_str()))?;
    unread.remove(name.as_str());
    Some(name)
}

/// A tensor's value, if it has exactly one.
fn read_scalar(file: &Checkpoint, name: &str) -> Result<Option<f32>> {
    let is_scalar = file.shape(name).is_some_and(|shape| shape.iter().all(|&extent| extent == 1));
    if !is_scalar {
        return Ok(None);
    }
    Ok(file.values(name)?.first().copied())
}

/// A layer's scale by PEFT's settings. If they state no alpha, the matrices are already scaled. There is no scale
/// if any pattern of layers is a regular expression, since diffc does not match those.
fn stated_scale(settings: &Map<String, Value>, layer: &str, rank: f32) -> Option<f32> {
    // diffusers puts the part's name before each key.
    let part = layer.split('.').next()?;
    let setting = |key: &str| settings.get(&format!("{part}.{key}")).or(settings.get(key));

    let mut alpha = setting("lora_alpha");
    if let Some(Value::Object(patterns)) = setting("alpha_pattern") {
        if patterns.keys().any(|pattern| pattern.contains(['*', '+', '?', '[', '(', '|', '^', '$', '\\'])) {
            return None;
        }
        for (pattern, pattern_alpha) in patterns {
            if format!(".{layer}").ends_with(&format!(".{pattern}")) {
                alpha = Some(pattern_alpha);
                break;
            }
        }
    }
    let Some(alpha) = alpha else { return Some(1.0) };
    let is_rank_stabilised = setting("use_rslora") == Some(&Value::Bool(true));
    let divisor = if is_rank_stabilised { rank.sqrt() } else { rank };
    Some(alpha.as_f64()? as f32 / divisor)
}
