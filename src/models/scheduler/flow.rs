//! Reads the config of diffusers' scheduler for flow matching.

use diffc_runtime::internal::recipe::{Process, Shift};
use serde_json::Value;

use crate::models::networks::patches::Grid;
use crate::source::{CLASS_KEY, Config, Problem};
use crate::{Result, Size};

const CLASS: &str = "FlowMatchEulerDiscreteScheduler";
const TRAINING_STEPS: u32 = 1000;

/// A config for a model that comes without one.
pub(crate) fn assumed_flow(mut settings: Value) -> Config {
    settings[CLASS_KEY] = CLASS.into();
    Config::new("the default scheduler", settings.as_object().cloned().unwrap_or_default())
}

/// What a denoiser takes as its time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Time {
    /// 1000 · σ
    Timestep,
    Sigma,
    /// 1 − σ. Its prediction is the slope in that.
    Reversed,
}

/// How a pipeline uses the scheduler.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    pub(crate) time: Time,
    /// Whether it leaves the levels of noise to the scheduler, whose last step starts at the last trained timestep.
    pub(crate) ends_at_last_timestep: bool,
}

impl Flow {
    pub(crate) fn new(time: Time) -> Self {
        Self { time, ends_at_last_timestep: false }
    }

    /// The process of a pipeline whose dynamic shift is the config's: its logarithm is a line in the number of tokens.
    pub(crate) fn process(
        self,
        config: Config,
        grid: Grid,
        sizes: &[Size],
        assumptions: &mut Vec<String>,
    ) -> Result<Process> {
        let least: f64 = config.peek("base_shift", 0.5)?;
        let fewest_tokens: f64 = config.peek("base_image_seq_len", 256.0)?;
        let slope = (config.peek("max_shift", 1.15)? - least)
            / (config.peek("max_image_seq_len", 4096.0)? - fewest_tokens);
        if !slope.is_finite() {
            let words = "must differ from `base_image_seq_len`".into();
            return Err(config.refuse(Problem { key: "max_image_seq_len", words, limit: None }));
        }
        let mut shifts = Vec::new();
        for &size in sizes {
            let (rows, columns) = grid.of(size);
            let base = least + slope * ((rows * columns) as f64 - fewest_tokens);
            shifts.push(Shift { size: (size.width, size.height), base, per_step: 0.0 });
        }
        self.with_shifts(config, shifts, assumptions)
    }

    /// The process of a pipeline with `shifts` of its own. The scheduler follows them only if its shifting is dynamic.
    pub(crate) fn with_shifts(
        self,
        mut config: Config,
        mut shifts: Vec<Shift>,
        assumptions: &mut Vec<String>,
    ) -> Result<Process> {
        config.require(CLASS_KEY, &[CLASS.into()])?;
        config.require("num_train_timesteps", &[TRAINING_STEPS.into()])?;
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
        let shift = config.take("shift", 1.0)?;
        if shift <= 0.0 {
            return Err(config.refuse(Problem {
                key: "shift",
                words: "must be above 0".into(),
                limit: None,
            }));
        }
        let mut last = 1.0 / f64::from(TRAINING_STEPS);
        if !config.take("use_dynamic_shifting", false)? {
            shifts.clear();
            // The scheduler has shifted its trained timesteps, and shifts those of a run again.
            last = shift * last / (1.0 + (shift - 1.0) * last);
        }
        config.finish_as_diffusers(assumptions)?;
        Ok(Process::Flow {
            training_steps: TRAINING_STEPS,
            shift,
            shifts,
            last: self.ends_at_last_timestep.then_some(last),
            takes_sigma: self.time != Time::Timestep,
            is_reversed: self.time == Time::Reversed,
        })
    }
}
