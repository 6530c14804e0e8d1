//! What training leaves in a checkpoint beside the weights: moving averages, and an optimiser's state.

use std::collections::HashMap;

use super::Checkpoint;

/// The last segments of tensors that have no effect on a result. An input's scale serves only a
/// product that is itself in fp8.
const INERT: [&str; 10] = [
    "num_batches_tracked",
    "position_ids",
    "exp_avg",
    "exp_avg_sq",
    "momentum_buffer",
    "step",
    "_extra_state",
    "scale_input",
    "input_scale",
    "comfy_quant",
];

/// What follows the first segments, where they are such as `model_ema` or `ema.ema_model`.
fn behind_average(name: &str) -> Option<&str> {
    let (_, rest) = name.split_once('.').filter(|(first, _)| first.split('_').any(|word| word == "ema"))?;
    behind_average(rest).or(Some(rest))
}

impl Checkpoint {
    /// Whether a tensor is known to have no effect.
    pub(crate) fn is_inert(&self, name: &str) -> bool {
        self.averages.contains(name)
            // ema-pytorch's second copy of the plain weights.
            || name.starts_with("ema.online_model.") && self.has_name_starting("model.")
            || name.rsplit('.').next().is_some_and(|last| INERT.contains(&last))
            || self.shape(name).is_some_and(|shape| shape.contains(&0))
    }

    /// The names that may be a model's, in sorted order.
    pub(crate) fn live_names(&self) -> impl Iterator<Item = &str> {
        self.names().filter(|name| !self.is_inert(name))
    }

    /// Finds the moving averages beside the plain weights. With `wanted`, each takes its weight's place.
    /// LDM leaves the dots out of their names.
    pub(crate) fn choose_averages(&mut self, wanted: Option<bool>) {
        let flat = |name: &str| name.replace('.', "");
        let averages: HashMap<String, &str> =
            self.names().filter_map(|name| Some((flat(behind_average(name)?), name))).collect();
        let twin = |plain: &str| {
            let average = [Some(plain), plain.split_once('.').map(|(_, rest)| rest)]
                .into_iter()
                .find_map(|name| averages.get(&flat(name?)))?;
            (self.shape(average) == self.shape(plain)).then(|| [plain.to_owned(), (*average).to_owned()])
        };
        let pairs: Vec<[String; 2]> = self
            .names()
            .filter(|name| !averages.is_empty() && behind_average(name).is_none())
            .filter_map(twin)
            .collect();
        match wanted {
            None if !pairs.is_empty() => self.notes.push("the weights are the plain ones, as diffusers takes them; the option `ema` takes the file's moving averages".into()),
            _ => self.wants_averages = wanted,
        }
        for [plain, average] in pairs {
            if wanted == Some(true) {
                self.tensors.extend(self.tensors.get(&average).cloned().map(|entry| (plain, entry)));
            }
            self.averages.insert(average);
        }
    }
}
