//! What training leaves in a checkpoint beside the weights: moving averages, and an optimiser's state.

use std::collections::HashMap;

use super::Checkpoint;

/// A tensor whose name ends in one of these segments has no effect on a result. An input's scale matters only
/// where the product itself is computed in fp8, which diffc never does.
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

/// If a name is a moving average's, this gives the name without its prefix, such as `model_ema.` or
/// `ema.ema_model.`
fn behind_average(name: &str) -> Option<&str> {
    let (first, rest) = name.split_once('.')?;
    if !first.split('_').any(|word| word == "ema") {
        return None;
    }
    Some(behind_average(rest).unwrap_or(rest))
}

/// LDM leaves the dots out of the names of moving averages, so names are compared without them.
fn without_dots(name: &str) -> String {
    name.replace('.', "")
}

impl Checkpoint {
    /// Whether a tensor is known to have no effect.
    pub(crate) fn is_inert(&self, name: &str) -> bool {
        self.averages.contains(name)
            // ema-pytorch saves a second copy of the plain weights.
            || name.starts_with("ema.online_model.") && self.has_name_starting("model.")
            || name.rsplit('.').next().is_some_and(|last| INERT.contains(&last))
            || self.shape(name).is_some_and(|shape| shape.contains(&0))
    }

    /// The names that may be a model's, in sorted order.
    pub(crate) fn live_names(&self) -> impl Iterator<Item = &str> {
        self.names().filter(|name| !self.is_inert(name))
    }

    /// Finds the moving averages beside the plain weights. If they are `wanted`, each takes its weight's place.
    pub(crate) fn choose_averages(&mut self, wanted: Option<bool>) {
        let pairs = self.weights_with_averages();
        // Real-ESRGAN paints with the averages that its training saves under this name.
        let is_upscaler = pairs.iter().any(|(_, average)| average.starts_with("params_ema."));
        let wanted = wanted.or(is_upscaler.then_some(true));
        if wanted.is_none() && !pairs.is_empty() {
            let note = "the weights are the plain ones, as diffusers takes them; the option `ema` takes the \
                        file's moving averages";
            self.notes.push(note.into());
        } else {
            self.wants_averages = wanted;
        }
        for (plain, average) in pairs {
            if wanted == Some(true)
                && let Some(entry) = self.tensors.get(&average).cloned()
            {
                self.tensors.insert(plain, entry);
            }
            self.averages.insert(average);
        }
    }

    /// The name of each plain weight that has a moving average of the same shape, and the name of that average.
    fn weights_with_averages(&self) -> Vec<(String, String)> {
        let mut averages = HashMap::new();
        for name in self.names() {
            if let Some(rest) = behind_average(name) {
                averages.insert(without_dots(rest), name);
            }
        }
        let mut pairs = Vec::new();
        if averages.is_empty() {
            return pairs;
        }
        for plain in self.names().filter(|name| behind_average(name).is_none()) {
            let mut average = averages.get(&without_dots(plain));
            // The average's prefix may stand in place of the plain name's first segment, such as `model.`
            if average.is_none()
                && let Some((_, rest)) = plain.split_once('.')
            {
                average = averages.get(&without_dots(rest));
            }
            if let Some(&average) = average
                && self.shape(average) == self.shape(plain)
            {
                pairs.push((plain.to_owned(), average.to_owned()));
            }
        }
        pairs
    }
}
