//! A LoRA's file, in kohya's, PEFT's or diffusers' older spelling: a pair of matrices for each layer.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::source::Checkpoint;
use crate::{Error, Result};

/// What follows a layer's name, for its down and its up matrix.
const SPELLINGS: [[&str; 2]; 6] = [
    [".lora_down.weight", ".lora_up.weight"],
    [".lora_A.weight", ".lora_B.weight"],
    [".lora_A.default.weight", ".lora_B.default.weight"],
    [".lora.down.weight", ".lora.up.weight"],
    [".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"],
    ["_lora.down.weight", "_lora.up.weight"],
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

/// Where diffusers keeps PEFT's settings, each behind its part's name.
const SETTINGS_KEY: &str = "lora_adapter_metadata";

/// The change to one layer is `scale` · up · down.
pub(super) struct Pair {
    pub(super) layer: String,
    pub(super) down: String,
    pub(super) up: String,
    pub(super) scale: f32,
}

pub(super) fn refusal(file: &Checkpoint, problem: &str) -> Error {
    Error::Options(format!("the LoRA {:?} {problem}", file.path))
}

/// `config` is PEFT's, where one lies beside the file.
pub(super) fn pairs(file: &Checkpoint, config: Option<Map<String, Value>>) -> Result<Vec<Pair>> {
    let mut unread: BTreeSet<&str> =
        file.live_names().filter(|name| !name.starts_with("bundle_emb.")).collect();
    let stated = file.metadata.get(SETTINGS_KEY).map(|text| serde_json::from_str(text)).transpose();
    let settings = stated
        .map_err(|error| refusal(file, &format!("has damaged settings in its metadata: {error}")))?
        .or(config)
        .unwrap_or_default();

    let mut pairs = Vec::new();
    for down in file.names() {
        let Some((layer, up)) = SPELLINGS.iter().find_map(|[own, up]| Some((down.strip_suffix(own)?, up)))
        else {
            continue;
        };
        let (up, rank) = (
            format!("{layer}{up}"),
            file.shape(down).and_then(<[usize]>::first).map_or(0.0, |&rank| rank as f32),
        );
        if !(unread.remove(&*up) && unread.remove(down)) {
            return Err(refusal(file, &format!("lacks {up:?}, so it is not whole")));
        }
        let own_alpha = [format!("{layer}.alpha"), format!("{down}.alpha")]
            .into_iter()
            .find(|alpha| unread.remove(&**alpha));
        let scale = match own_alpha.map(|alpha| file.values(&alpha)).transpose()?.as_deref() {
            Some(&[alpha]) => Some(alpha / rank),
            Some(_) => None,
            None => stated_scale(&settings, layer, rank),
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
