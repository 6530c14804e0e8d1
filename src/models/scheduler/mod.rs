//! Reads a scheduler config as each of diffusers' schedulers would read it.

mod betas;
mod flow;
mod markers;
mod mends;
mod schedule;

use std::collections::BTreeMap;

use diffc_runtime::Sampler;
use diffc_runtime::internal::recipe::{Process, Sampling};
use diffc_runtime::internal::{self as format, Offer, SAMPLERS};
use serde_json::Value;

pub(super) use self::flow::{Flow, Time, assumed_flow};
pub(super) use self::markers::{follow_markers, stated_prediction};
pub(super) use self::mends::Mends;
use super::recipe::Sampled;
use crate::source::{CLASS_KEY, Config};
use crate::{Prediction, Result};

const DEFAULT_STEPS: u32 = 20;

/// The classes whose settings describe the same noising process. Flow matching and EDM do not.
const CLASSES: [&str; 20] = [
    "DDPMScheduler",
    "DDIMScheduler",
    "DDPMParallelScheduler",
    "DDIMParallelScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSDEScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LCMScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "RePaintScheduler",
    "SASolverScheduler",
    "TCDScheduler",
    "UniPCMultistepScheduler",
];

/// Keys that only some schedulers read. As in diffusers, they have no effect on the others.
const SAMPLERS_KEYS: &[&str] = &[
    "algorithm_type",
    "clip_sample",
    "clip_sample_range",
    "corrector_order",
    "disable_corrector",
    "eta",
    "euler_at_final",
    "final_sigmas_type",
    "flow_shift",
    "interpolation_type",
    "lambda_min_clipped",
    "lower_order_final",
    "noise_sampler_seed",
    "original_inference_steps",
    "predict_x0",
    "predictor_order",
    "rescale_betas_zero_snr",
    "set_alpha_to_one",
    "shift_terminal",
    "sigma_max",
    "sigma_min",
    "skip_prk_steps",
    "solver_order",
    "solver_p",
    "solver_type",
    "steps_offset",
    "tau_func",
    "tensor_format",
    "time_shift_type",
    "timestep_scaling",
    "timestep_spacing",
    "timestep_type",
    "use_beta_sigmas",
    "use_dynamic_shifting",
    "use_exponential_sigmas",
    "use_flow_sigmas",
    "use_karras_sigmas",
    "use_lu_lambdas",
    "variance_type",
];

/// The sampler that a config's class stands for, if diffc has it.
fn sampler_of_class(class: &str, config: &Config) -> Result<Option<Sampler>> {
    let sampler = match class {
        "DDPMScheduler" | "DDPMParallelScheduler" => Sampler::Ddpm,
        "DDIMScheduler" | "DDIMParallelScheduler" => Sampler::Ddim,
        "PNDMScheduler" => Sampler::Pndm,
        "EulerDiscreteScheduler" | "" => Sampler::Euler,
        "EulerAncestralDiscreteScheduler" => Sampler::EulerAncestral,
        "DPMSolverMultistepScheduler" if config.peek("algorithm_type", Value::Null)? == "sde-dpmsolver++" => {
            Sampler::DpmPlusPlus2mSde
        }
        "DPMSolverMultistepScheduler" if schedule::flag(config, "use_karras_sigmas")? => {
            Sampler::DpmPlusPlus2mKarras
        }
        "DPMSolverMultistepScheduler" => Sampler::DpmPlusPlus2m,
        "UniPCMultistepScheduler" => Sampler::UniPc,
        "DEISMultistepScheduler" => Sampler::Deis,
        "HeunDiscreteScheduler" => Sampler::Heun,
        "LMSDiscreteScheduler" => Sampler::Lms,
        "LCMScheduler" => Sampler::Lcm,
        "TCDScheduler" => Sampler::Tcd,
        _ => return Ok(None),
    };
    Ok(Some(sampler))
}

/// A scheduler config for a model that comes without one.
pub(super) fn assumed(mut settings: Value, predicts_v: bool) -> Config {
    settings["prediction_type"] = if predicts_v { "v_prediction" } else { "epsilon" }.into();
    Config::new("the default scheduler", settings.as_object().cloned().unwrap_or_default())
}

/// How a diffusion model samples, without guidance. If `prediction` is given, it is also written into the config.
///
/// The default sampler is the config's own for latents, and DDIM for pixels. A setting that only some samplers
/// cannot follow is refused with those.
pub(super) fn diffusion(
    config: &mut Config,
    prediction: Option<Prediction>,
    sampled: Sampled,
    mends: Mends,
    assumptions: &mut Vec<String>,
) -> Result<Sampling> {
    let (stated, alphas_cumprod) = read_shared_settings(config.clone(), assumptions)?;

    let class = config.peek(CLASS_KEY, String::new())?;
    let default = match sampled {
        Sampled::Latents => sampler_of_class(&class, config)?,
        Sampled::Pixels => Some(Sampler::Ddim),
    };
    // The schedule is read here only so that a setting which cannot be followed is an error. The samplers with
    // more settings than diffc has still leave the model to the others.
    let checked = default.filter(|sampler| !matches!(sampler, Sampler::UniPc | Sampler::Deis));
    schedule::read(config, checked.unwrap_or(Sampler::Ddim))?;

    let mut samplers = offers(config);
    mends.apply(&mut samplers, default, assumptions);
    if default.is_none() {
        let names = SAMPLERS.map(|sampler| sampler.to_string()).join(", ");
        let why = format!(
            "the model's own scheduler is {class}, which diffc does not implement; give the option `sampler` one of: {names}"
        );
        samplers.insert(class.clone(), Offer::Refusal(why));
    }

    let chosen = prediction.map(|prediction| match prediction {
        Prediction::Epsilon => format::Prediction::Epsilon,
        Prediction::V => format::Prediction::VPrediction,
        Prediction::Sample => format::Prediction::Sample,
    });
    if let Some(chosen) = chosen {
        config.set("prediction_type", serde_json::json!(chosen));
    }
    let default_sampler = match default {
        Some(sampler) => sampler.to_string(),
        None => class,
    };
    Ok(Sampling {
        default_sampler,
        default_steps: DEFAULT_STEPS.min(alphas_cumprod.len() as u32),
        guides: false,
        guidance_offset: 0.0,
        process: Process::Diffusion { prediction: chosen.unwrap_or(stated), alphas_cumprod, samplers },
    })
}

/// Reads what every sampler shares, which is the prediction type and `alphas_cumprod`.
fn read_shared_settings(
    mut config: Config,
    assumptions: &mut Vec<String>,
) -> Result<(format::Prediction, Vec<f32>)> {
    config.clone().require(CLASS_KEY, &CLASSES.map(Value::from))?;
    config.require("thresholding", &[false.into()])?;
    config.ignore(&["dynamic_thresholding_ratio", "sample_max_value"]);
    let prediction = config.take("prediction_type", format::Prediction::Epsilon)?;
    let alphas_cumprod = betas::alphas_cumprod(&mut config)?;
    config.ignore(SAMPLERS_KEYS);
    config.finish_as_diffusers(assumptions)?;
    Ok((prediction, alphas_cumprod))
}

/// Each sampler's schedule, or the reason why the sampler cannot follow the config.
fn offers(config: &Config) -> BTreeMap<String, Offer> {
    // A refusal is stored in the artifact, so it must not name the config's path.
    let anonymous = config.called("the model's scheduler config");
    let mut offers = BTreeMap::new();
    for sampler in SAMPLERS {
        let offer = match schedule::read(&anonymous, sampler) {
            Ok(schedule) => Offer::Schedule(schedule),
            Err(failure) => {
                Offer::Refusal(format!("{failure}. Choose another option `sampler` than {sampler}"))
            }
        };
        offers.insert(sampler.to_string(), offer);
    }
    offers
}
