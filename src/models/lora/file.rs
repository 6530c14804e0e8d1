//! An adapter's file, in kohya's, LyCORIS's, PEFT's or diffusers' older spelling: a few tensors for each layer.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::change::{Change, Delta, Factor, Magnitudes};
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
const OTHER_KINDS: [(&str, &str); 3] =
    [("oft_", "OFT"), ("ia3", "IA3"), (".diff", "full-difference LyCORIS")];

/// These values of PEFT's `init_lora_weights` change the base model's weights before training. The tensors of
/// such a LoRA look like a plain one's, so only this setting tells them apart.
const REWRITING_STARTS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

/// The prefix of the textual inversions that kohya bundles with a LoRA. The embedding's word follows it.
const EMBEDDINGS: &str = "bundle_emb.";

pub(super) fn refusal(file: &Checkpoint, problem: &str) -> Failure {
    Failure::options(format!("the LoRA {:?} {problem}", file.path)).with_setting("lora")
}

/// What a user should know about how a file is read. The text continues the note on the LoRA.
pub(super) fn caveats(file: &Checkpoint, settings: &Map<String, Value>) -> String {
    let mut caveats = String::new();
    let words: BTreeSet<&str> =
        file.names().filter_map(|name| name.strip_prefix(EMBEDDINGS)?.split('.').next()).collect();
    if !words.is_empty() {
        caveats += &format!("; its bundled embeddings are not loaded, so {words:?} are plain words");
    }
    let is_pefts = file.has_name_starting("base_model.model.");
    if is_pefts && settings.is_empty() && !file.names().any(|name| name.ends_with(".alpha")) {
        caveats += "; its alpha is taken to be its rank, since no adapter_config.json is beside it";
    }
    caveats
}

/// Reads the change to each layer. `settings` are PEFT's. Any tensor that is left over is an error.
pub(super) fn changes(file: &Checkpoint, settings: &Map<String, Value>) -> Result<Vec<Change>> {
    refuse_rewriting_starts(file, settings)?;
    let unread = file.live_names().filter(|name| !name.starts_with(EMBEDDINGS)).collect();
    let mut reader = Reader { file, settings, unread };
    let mut changes = Vec::new();
    let mut layers = BTreeSet::new();
    for name in file.names() {
        let Some(change) = reader.change_led_by(name)? else { continue };
        if !layers.insert(change.layer.clone()) {
            let problem =
                format!("holds several adapters for {:?}; save each in a file of its own", change.layer);
            return Err(refusal(file, &problem));
        }
        changes.push(change);
    }

    refuse_other_kinds(file, &reader.unread)?;
    if changes.is_empty() {
        let problem = "has no pair of LoRA matrices, so it matches nothing; check that it is a LoRA";
        return Err(refusal(file, problem));
    }
    if let Some(&name) = reader.unread.first() {
        let problem =
            format!("has {name:?}, which is no part of a LoRA, DoRA, LoHa or LoKr, and would be left out");
        return Err(refusal(file, &problem).with_tensor(name));
    }
    Ok(changes)
}

struct Reader<'a> {
    file: &'a Checkpoint,
    settings: &'a Map<String, Value>,
    unread: BTreeSet<&'a str>,
}

impl Reader<'_> {
    /// Marks a tensor as read, if the file has it.
    fn take(&mut self, name: String) -> Option<String> {
        self.unread.remove(name.as_str()).then_some(name)
    }

    fn need(&mut self, name: String) -> Result<String> {
        let lacking =
            || refusal(self.file, &format!("lacks {name:?}, so it is not whole")).with_tensor(&name);
        if self.unread.remove(name.as_str()) { Ok(name) } else { Err(lacking()) }
    }

    /// The change to a layer, if this is the one of its tensors that tells its kind. PEFT may put an adapter's name
    /// after any of the names.
    fn change_led_by(&mut self, name: &str) -> Result<Option<Change>> {
        let (layer, adapter, delta) = if let Some((layer, adapter, up)) = layer_and_up(name) {
            let (up, down) = (self.need(up)?, self.need(name.into())?);
            let factor = match self.take(format!("{layer}.lora_mid.weight")) {
                Some(core) => Factor::Tucker { up, core, down, is_up_transposed: false },
                None => Factor::Product { up, down },
            };
            (layer, adapter, Delta::Plain(factor))
        } else if let Some((layer, adapter)) = split_at_word(name, ".hada_w1_a") {
            let factors =
                [self.factor(layer, "hada", 1, &adapter)?, self.factor(layer, "hada", 2, &adapter)?];
            (layer, adapter, Delta::Hadamard(factors))
        } else if let Some((layer, adapter)) =
            split_at_word(name, ".lokr_w1").or(split_at_word(name, ".lokr_w1_a"))
        {
            let factors =
                [self.factor(layer, "lokr", 1, &adapter)?, self.factor(layer, "lokr", 2, &adapter)?];
            (layer, adapter, Delta::Kronecker(factors))
        } else {
            return Ok(None);
        };

        let rank =
            delta.factors().iter().rev().find_map(|factor| factor.rank(self.file)).map(|rank| rank as f32);
        let alpha = self.take(format!("{layer}.alpha")).or_else(|| self.take(format!("{name}.alpha")));
        let scale = match alpha {
            // LyCORIS ignores the alpha of a LoKr whose factors are both whole.
            Some(alpha) => read_scalar(self.file, &alpha)?.map(|alpha| rank.map_or(1.0, |rank| alpha / rank)),
            None => stated_scale(self.settings, layer, rank),
        };
        let Some(scale) = scale.filter(|scale| scale.is_finite()) else {
            return Err(refusal(self.file, &format!("has no usable alpha for {layer:?}")));
        };
        Ok(Some(Change { layer: layer.into(), delta, scale, magnitudes: self.magnitudes(layer, &adapter) }))
    }

    /// One of the two factors of a LoHa or a LoKr.
    fn factor(&mut self, layer: &str, kind: &str, number: u8, adapter: &str) -> Result<Factor> {
        let name = |part: &str| format!("{layer}.{kind}_{part}{adapter}");
        if let Some(whole) = self.take(name(&format!("w{number}"))) {
            return Ok(Factor::Whole(whole));
        }
        let (up, down) =
            (self.need(name(&format!("w{number}_a")))?, self.need(name(&format!("w{number}_b")))?);
        Ok(match self.take(name(&format!("t{number}"))) {
            Some(core) => Factor::Tucker { up, core, down, is_up_transposed: true },
            None => Factor::Product { up, down },
        })
    }

    fn magnitudes(&mut self, layer: &str, adapter: &str) -> Option<Magnitudes> {
        let pefts = format!("{layer}.lora_magnitude_vector{adapter}");
        for (name, is_pefts) in
            [(format!("{pefts}.weight"), true), (pefts, true), (format!("{layer}.dora_scale"), false)]
        {
            if let Some(name) = self.take(name) {
                return Some(Magnitudes { name, is_pefts });
            }
        }
        None
    }
}

/// What comes before and after a whole segment of a name.
fn split_at_word<'a>(name: &'a str, segment: &str) -> Option<(&'a str, String)> {
    let (before, after) = name.rsplit_once(segment)?;
    (after.is_empty() || after.starts_with('.')).then(|| (before, after.into()))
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

/// Fails if any tensor that is still unread belongs to another kind of adapter.
fn refuse_other_kinds(file: &Checkpoint, unread: &BTreeSet<&str>) -> Result<()> {
    for &name in unread {
        // Without this, `.diffusion_model` would look like LyCORIS's `.diff`.
        let searched = name.replace(".diffusion", "");
        for (part, kind) in OTHER_KINDS {
            if searched.contains(part) {
                let problem = format!(
                    "is a {kind} adapter (it has {name:?}), and only LoRA, DoRA, LoHa and LoKr are implemented"
                );
                return Err(refusal(file, &problem).with_tensor(name));
            }
        }
    }
    Ok(())
}

/// If a tensor is a down matrix, this gives its layer, any adapter's name after a dot, and the name of its up matrix.
fn layer_and_up(down: &str) -> Option<(&str, String, String)> {
    let stem = down.strip_suffix("weight")?;
    for [down_infix, up_infix] in SPELLINGS {
        if let Some((layer, adapter)) = stem.rsplit_once(down_infix) {
            let dotted = adapter.strip_suffix('.').map(|name| format!(".{name}")).unwrap_or_default();
            return Some((layer, dotted, format!("{layer}{up_infix}{adapter}weight")));
        }
    }
    None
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
fn stated_scale(settings: &Map<String, Value>, layer: &str, rank: Option<f32>) -> Option<f32> {
    // diffusers puts the part's name before each key.
    let part = layer.split('.').next()?;
    let setting = |key: &str| settings.get(&format!("{part}.{key}")).or(settings.get(key));
    let for_layer = |usual: Option<&Value>, patterns_key: &str| {
        let Some(Value::Object(patterns)) = setting(patterns_key) else { return Some(usual.cloned()) };
        if patterns.keys().any(|pattern| pattern.contains(['*', '+', '?', '[', '(', '|', '^', '$', '\\'])) {
            return None;
        }
        let own = patterns.iter().find(|(pattern, _)| format!(".{layer}").ends_with(&format!(".{pattern}")));
        Some(own.map(|(_, value)| value).or(usual).cloned())
    };

    // LoHa and LoKr have the shorter key.
    let Some(alpha) = for_layer(setting("lora_alpha").or(setting("alpha")), "alpha_pattern")? else {
        return Some(1.0);
    };
    // Unlike LyCORIS, PEFT scales a LoKr whose tensors do not show its rank.
    let rank = match rank {
        Some(rank) => rank,
        None => for_layer(setting("r"), "rank_pattern")??.as_f64()? as f32,
    };
    let is_rank_stabilised = setting("use_rslora") == Some(&Value::Bool(true));
    let divisor = if is_rank_stabilised { rank.sqrt() } else { rank };
    Some(alpha.as_f64()? as f32 / divisor)
}
