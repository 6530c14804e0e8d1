//! A LoRA's file, in kohya's, PEFT's or diffusers' older spelling: a pair of matrices for each layer.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::source::Checkpoint;
use crate::{Failure, Result};

/// What follows a layer's name, for its down and its up matrix.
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

/// PEFT's ways to start a LoRA that take part of each weight away. Their tensors look like any other's.
const REWRITING_STARTS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

/// kohya's textual inversions, each before its word.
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

/// What a user should know of how a file is read.
pub(super) fn caveats(file: &Checkpoint, settings: &Map<String, Value>) -> String {
    let words: BTreeSet<&str> =
        file.names().filter_map(|name| name.strip_prefix(EMBEDDINGS)?.split('.').next()).collect();
    let lacks_alpha = file.has_name_starting("base_model.model.")
        && settings.is_empty()
        && !file.names().any(|name| name.ends_with(".alpha"));
    let caveats = [
        (!words.is_empty())
            .then(|| format!("; its bundled embeddings are not implemented, so {words:?} are plain words")),
        lacks_alpha
            .then(|| "; its alpha is taken to be its rank, since no adapter_config.json is beside it".into()),
    ];
    caveats.into_iter().flatten().collect()
}

/// A down matrix's layer, and the name of its up matrix. PEFT may put an adapter's name before `weight`.
fn layer_and_up(down: &str) -> Option<(&str, String)> {
    SPELLINGS.iter().find_map(|[own, up]| {
        let (layer, adapter) = down.strip_suffix("weight")?.rsplit_once(own)?;
        Some((layer, format!("{layer}{up}{adapter}weight")))
    })
}

/// `settings` are PEFT's.
pub(super) fn pairs(file: &Checkpoint, settings: &Map<String, Value>) -> Result<Vec<Pair>> {
    let starts = settings.iter().filter(|(key, _)| key.ends_with("init_lora_weights"));
    let rewrites = |start: &&str| REWRITING_STARTS.iter().any(|own| start.to_lowercase().starts_with(own));
    if let Some(start) = starts.filter_map(|(_, start)| start.as_str()).find(rewrites) {
        return Err(refusal(
            file,
            &format!(
                "was trained on weights that {start:?} had rewritten; save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
            ),
        ));
    }
    let mut unread: BTreeSet<&str> = file.live_names().filter(|name| !name.starts_with(EMBEDDINGS)).collect();
    let (mut pairs, mut layers) = (Vec::new(), BTreeSet::new());
    for down in file.names() {
        let Some((layer, up)) = layer_and_up(down) else { continue };
        let rank = file.shape(down).and_then(<[usize]>::first).map_or(0.0, |&rank| rank as f32);
        if !layers.insert(layer) {
            return Err(refusal(
                file,
                &format!("holds several adapters for {layer:?}; save each in a file of its own"),
            ));
        }
        if !(unread.remove(&*up) && unread.remove(down)) {
            return Err(refusal(file, &format!("lacks {up:?}, so it is not whole")));
        }
        let own_alpha = [format!("{layer}.alpha"), format!("{down}.alpha")]
            .into_iter()
            .find(|alpha| unread.remove(&**alpha));
        let is_number =
            |name: &str| file.shape(name).is_some_and(|shape| shape.iter().all(|&extent| extent == 1));
        let scale = match own_alpha {
            Some(alpha) if is_number(&alpha) => file.values(&alpha)?.first().map(|alpha| alpha / rank),
            Some(_) => None,
            None => stated_scale(settings, layer, rank),
        };
        let scale = scale
            .filter(|scale| scale.is_finite())
            .ok_or_else(|| refusal(file, &format!("has no usable alpha for {layer:?}")))?;
        pairs.push(Pair { layer: layer.into(), down: down.into(), up, scale });
    }

    let kind = unread.iter().find_map(|name| {
        Some((name, OTHER_KINDS.iter().find(|(part, _)| name.replace(".diffusion", "").contains(part))?.1))
    });
    match (kind, unread.first()) {
        (Some((name, kind)), _) => Err(refusal(
            file,
            &format!("is a {kind} adapter (it has {name:?}), and only plain LoRA is implemented"),
        )),
        _ if pairs.is_empty() => {
            Err(refusal(file, "has no pair of LoRA matrices, so it matches nothing; check that it is a LoRA"))
        }
        (_, Some(name)) => Err(refusal(
            file,
            &format!("has {name:?}, which is no part of a plain LoRA and would be left out"),
        )),
        _ => Ok(pairs),
    }
}

/// By PEFT's settings. Without any, the matrices are already scaled. A pattern that is a regular
/// expression gives none.
fn stated_scale(settings: &Map<String, Value>, layer: &str, rank: f32) -> Option<f32> {
    let part = layer.split('.').next()?;
    let setting = |key: &str| settings.get(&format!("{part}.{key}")).or(settings.get(key));
    let patterns = || setting("alpha_pattern").and_then(Value::as_object).into_iter().flatten();
    if patterns().any(|(pattern, _)| pattern.contains(['*', '+', '?', '[', '(', '|', '^', '$', '\\'])) {
        return None;
    }
    let own = patterns()
        .find(|(pattern, _)| format!(".{layer}").ends_with(&format!(".{pattern}")))
        .map(|(_, alpha)| alpha);
    let Some(alpha) = own.or(setting("lora_alpha")) else { return Some(1.0) };
    Some(
        alpha.as_f64()? as f32
            / if setting("use_rslora") == Some(&Value::Bool(true)) { rank.sqrt() } else { rank },
    )
}
