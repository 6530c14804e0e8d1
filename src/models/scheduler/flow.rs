//! Reads the config of diffusers' scheduler for flow matching.

use diffc_runtime::internal::recipe::{Process, Shift};
use serde_json::Value;

use crate::Result;
use crate::source::{CLASS_KEY, Config, Problem};

const CLASS: &str = "FlowMatchEulerDiscreteScheduler";

/// A config for a model that comes without one.
pub(crate) fn assumed_flow(mut settings: Value) -> Config {
    settings[CLASS_KEY] = CLASS.into();
    Config::new("the default scheduler", settings.as_object().cloned().unwrap_or_default())
}

/// The process of a model whose denoiser takes σ as its time. `shifts` are those that the model's pipeline gives the
/// scheduler, which follows them only if its shifting is dynamic.
pub(crate) fn flow(
    mut config: Config,
    mut shifts: Vec<Shift>,
    assumptions: &mut Vec<String>,
) -> Result<Process> {
    config.require(CLASS_KEY, &[CLASS.into()])?;
    config.require("num_train_timesteps", &[1000.into()])?;
    config.require("time_shift_type", &["exponential".into()])?;
    config.require("shift_terminal", &[Value::Null, 0.into(), 0.0.into()])?;
    for key in [
        "invert_sigmas",
        "use_karras_sigmas",
        "use_exponential_sigmas",
        "use_beta_sigmas",
        "stochastic_sampling",
    ] {
        config.require(key, &[false.into(), Value::Null])?;
    }
    // Only a pipeline reads these, to work out its shifts.
    config.ignore(&["base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len"]);
    if !config.take("use_dynamic_shifting", false)? {
        shifts.clear();
    }
    let shift = config.take("shift", 1.0)?;
    if shift <= 0.0 {
        return Err(config.refuse(Problem { key: "shift", words: "must be above 0".into(), limit: None }));
    }
    config.finish_as_diffusers(assumptions)?;
    Ok(Process::Flow { training_steps: 1000, shift, shifts, takes_sigma: true })
}
