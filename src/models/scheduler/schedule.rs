//! One sampler's settings. A key that the config lacks has that sampler's class's default, and a key
//! that the class does not take has no effect.

use diffc_runtime::Sampler;
use diffc_runtime::internal::{Schedule, Sigmas, Solver, Spacing, Variance};
use serde_json::Value;

use crate::Result;
use crate::source::Config;

/// A switch that is off unless it is set.
pub(super) fn flag(config: &Config, key: &str) -> Result<bool> {
    Ok(config.peek(key, None)?.unwrap_or(false))
}

/// A word that must be one of `allowed`, of which the first is the default.
fn word(config: &Config, key: &str, allowed: &[&str]) -> Result<String> {
    config.clone().require(key, &allowed.iter().map(|&word| word.into()).collect::<Vec<_>>())?;
    config.peek(key, allowed[0].into())
}

fn positive(config: &Config, key: &str) -> Result<Option<f64>> {
    match config.peek::<Option<f64>>(key, None)? {
        Some(value) if value <= 0.0 || !(value as f32).is_finite() => {
            Err(config.invalid(&format!("{key:?} must be positive")))
        }
        value => Ok(value),
    }
}

pub(super) fn read(config: &Config, sampler: Sampler) -> Result<Schedule> {
    use Sampler::{Ddim, Ddpm, DpmPlusPlus2m, DpmPlusPlus2mKarras, Euler, EulerAncestral, Lcm, Pndm};
    let is_solver = matches!(sampler, DpmPlusPlus2m | DpmPlusPlus2mKarras);
    let works_in_sigmas = is_solver || matches!(sampler, Euler | EulerAncestral);
    let clips = matches!(sampler, Ddpm | Ddim | Lcm) && config.peek("clip_sample", sampler != Lcm)?;
    let mut schedule = Schedule {
        spacing: config
            .peek("timestep_spacing", if works_in_sigmas { Spacing::Linspace } else { Spacing::Leading })?,
        steps_offset: config.peek("steps_offset", 0)?,
        zero_snr: sampler != Pndm && flag(config, "rescale_betas_zero_snr")?,
        clip: clips.then_some(positive(config, "clip_sample_range")?.unwrap_or(1.0) as f32),
        variance: config.peek::<Option<_>>("variance_type", None)?.unwrap_or(Variance::FixedSmall),
        set_alpha_to_one: config.peek("set_alpha_to_one", sampler != Pndm)?,
        skip_prk_steps: flag(config, "skip_prk_steps")?,
        sigmas: Sigmas::Trained,
        sigma_min: None,
        sigma_max: None,
        ends_at_zero: true,
        solver: Solver::default(),
        original_steps: config.peek("original_inference_steps", 50)?,
        timestep_scaling: config.peek("timestep_scaling", 10.0)?,
    };
    if sampler == Euler {
        word(config, "interpolation_type", &["linear"])?;
        word(config, "timestep_type", &["discrete"])?;
    }
    if sampler == Euler || is_solver {
        config.clone().require("use_beta_sigmas", &[false.into(), Value::Null])?;
        // Lu's λ are evenly spaced in log σ too.
        let is_lu = is_solver && flag(config, "use_lu_lambdas")?;
        if sampler == DpmPlusPlus2mKarras || flag(config, "use_karras_sigmas")? {
            schedule.sigmas = Sigmas::Karras;
        } else if is_lu || flag(config, "use_exponential_sigmas")? {
            schedule.sigmas = Sigmas::Exponential;
        }
        (schedule.sigma_min, schedule.sigma_max) =
            (positive(config, "sigma_min")?, positive(config, "sigma_max")?);
        schedule.ends_at_zero = word(config, "final_sigmas_type", &["zero", "sigma_min"])? == "zero";
        if is_solver {
            schedule.solver = solver(config, is_lu || schedule.sigmas == Sigmas::Karras)?;
        }
    }
    Ok(schedule)
}

/// diffusers reads the words of DEIS and UniPC as its own defaults.
fn solver(config: &Config, rounds_timesteps: bool) -> Result<Solver> {
    let mut checked = config.clone();
    checked.require("solver_order", &[2.into(), 1.into()])?;
    checked.require("use_flow_sigmas", &[false.into(), Value::Null])?;
    checked.require("lambda_min_clipped", &["-inf".into()])?;
    Ok(Solver {
        second_order: config.peek("solver_order", 2)? == 2,
        heun: word(config, "solver_type", &["midpoint", "heun", "logrho", "bh1", "bh2"])? == "heun",
        stochastic: word(config, "algorithm_type", &["dpmsolver++", "sde-dpmsolver++", "deis"])?
            .starts_with("sde"),
        lower_order_final: config.peek("lower_order_final", true)?,
        euler_at_final: flag(config, "euler_at_final")?,
        rounds_timesteps: rounds_timesteps
            && config.peek("beta_schedule", Value::Null)? != "squaredcos_cap_v2",
    })
}
