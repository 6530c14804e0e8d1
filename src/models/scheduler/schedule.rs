//! Reads one sampler's settings as its class in diffusers would. A key that the config lacks has the class's
//! default, and a key that the class does not take has no effect.

use diffc_runtime::Sampler;
use diffc_runtime::internal::{Schedule, Sigmas, Solver, Spacing, Variance};
use serde_json::Value;

use super::betas::ZERO_SNR;
use crate::Result;
use crate::source::Config;

/// A switch that is off unless it is set.
pub(super) fn flag(config: &Config, key: &str) -> Result<bool> {
    Ok(config.peek(key, None)?.unwrap_or(false))
}

/// A word that must be one of `allowed`, of which the first is the default.
fn word(config: &Config, key: &str, allowed: &[&str]) -> Result<String> {
    let values: Vec<Value> = allowed.iter().map(|&word| word.into()).collect();
    config.clone().require(key, &values)?;
    config.peek(key, allowed[0].into())
}

fn positive(config: &Config, key: &str) -> Result<Option<f64>> {
    match config.peek::<Option<f64>>(key, None)? {
        Some(value) if value <= 0.0 || !(value as f32).is_finite() => {
            Err(config.invalid(&format!("{key:?} must be positive")).with_setting(key))
        }
        value => Ok(value),
    }
}

pub(super) fn read(config: &Config, sampler: Sampler) -> Result<Schedule> {
    use Sampler::*;
    let is_solver = matches!(sampler, DpmPlusPlus2m | DpmPlusPlus2mKarras | DpmPlusPlus2mSde);
    let has_sigmas = is_solver || matches!(sampler, Euler | UniPc | Deis | Heun | Lms);
    let works_in_sigmas = has_sigmas || sampler == EulerAncestral;
    let clips = matches!(sampler, Ddpm | Ddim | Lcm | Heun)
        && config.peek("clip_sample", matches!(sampler, Ddpm | Ddim))?;
    let default_spacing = if works_in_sigmas { Spacing::Linspace } else { Spacing::Leading };
    let spacing = config.peek("timestep_spacing", default_spacing)?;
    let steps_offset = config.peek("steps_offset", 0)?;
    let zero_snr = !matches!(sampler, Pndm | Deis | Heun | Lms) && flag(config, ZERO_SNR)?;
    let clip_range = positive(config, "clip_sample_range")?.unwrap_or(1.0);
    let mut schedule = Schedule {
        spacing,
        steps_offset,
        zero_snr,
        clip: if clips { Some(clip_range as f32) } else { None },
        variance: config.peek::<Option<_>>("variance_type", None)?.unwrap_or(Variance::FixedSmall),
        set_alpha_to_one: config.peek("set_alpha_to_one", sampler != Pndm)?,
        skip_prk_steps: flag(config, "skip_prk_steps")?,
        inpaints_without_prk: false,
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
    if !has_sigmas {
        return Ok(schedule);
    }

    // Lu's schedule spaces λ evenly, which spaces log σ evenly, as the exponential schedule does.
    let is_lu = is_solver && flag(config, "use_lu_lambdas")?;
    if sampler == DpmPlusPlus2mKarras || flag(config, "use_karras_sigmas")? {
        schedule.sigmas = Sigmas::Karras;
    } else if is_lu || flag(config, "use_exponential_sigmas")? {
        schedule.sigmas = Sigmas::Exponential;
    } else if flag(config, "use_beta_sigmas")? {
        schedule.sigmas = Sigmas::Beta;
    }
    if (sampler, schedule.sigmas) != (Lms, Sigmas::Karras) {
        schedule.sigma_min = positive(config, "sigma_min")?;
        schedule.sigma_max = positive(config, "sigma_max")?;
    }
    schedule.ends_at_zero = match sampler {
        Heun | Lms => true,
        Deis => false,
        _ => word(config, "final_sigmas_type", &["zero", "sigma_min"])? == "zero",
    };
    if is_solver {
        schedule.solver = solver(config, is_lu || schedule.sigmas == Sigmas::Karras)?;
        schedule.solver.stochastic |= sampler == DpmPlusPlus2mSde;
    } else if matches!(sampler, UniPc | Deis) {
        schedule.solver = polynomial_solver(config, sampler)?;
    }
    Ok(schedule)
}

/// Reads DPM-Solver's settings. A config of DEIS or UniPC has other values for `solver_type` and
/// `algorithm_type`, and diffusers replaces those with DPM-Solver's defaults.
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
        ..Solver::default()
    })
}

/// Reads the settings of UniPC or DEIS.
fn polynomial_solver(config: &Config, sampler: Sampler) -> Result<Solver> {
    let mut checked = config.clone();
    checked.require("solver_order", &[2.into(), 1.into(), 3.into()])?;
    checked.require("use_flow_sigmas", &[false.into(), Value::Null])?;
    if sampler == Sampler::UniPc {
        checked.require("predict_x0", &[true.into()])?;
        checked.require("solver_p", &[Value::Null])?;
    }
    let order: u32 = config.peek("solver_order", 2)?;
    Ok(Solver {
        second_order: order >= 2,
        third_order: order >= 3,
        bh1: config.peek("solver_type", Value::Null)? == "bh1",
        uncorrected: config.peek("disable_corrector", Vec::new())?,
        lower_order_final: config.peek("lower_order_final", true)?,
        ..Solver::default()
    })
}
