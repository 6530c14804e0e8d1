//! Reads a scheduler config as each of diffusers' schedulers would read it.

mod assumed;
mod betas;
mod markers;
mod schedule;

use std::collections::BTreeMap;

use diffc_runtime::Sampler;
use diffc_runtime::internal::legacy::Sampling;
use diffc_runtime::internal::{self as format, Offer, SAMPLERS};
use serde_json::Value;

pub(super) use self::assumed::{assumed, predicts_v, published};
pub(super) use self::markers::follow_markers;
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
fn own_sampler(class: &str, config: &Config) -> Result<Option<Sampler>> {
    Ok(Some(match class {
        "DDPMScheduler" | "DDPMParallelScheduler" => Sampler::Ddpm,
        "DDIMScheduler" | "DDIMParallelScheduler" => Sampler::Ddim,
        "PNDMScheduler" => Sampler::Pndm,
        "EulerDiscreteScheduler" | "" => Sampler::Euler,
        "EulerAncestralDiscreteScheduler" => Sampler::EulerAncestral,
        "DPMSolverMultistepScheduler" if schedule::flag(config, "use_karras_sigmas")? => {
            Sampler::DpmPlusPlus2mKarras
        }
        "DPMSolverMultistepScheduler" => Sampler::DpmPlusPlus2m,
        "LCMScheduler" => Sampler::Lcm,
        _ => return Ok(None),
    }))
}

/// The default sampler is the config's own for latents, and DDIM for pixels. A setting that it
/// cannot follow fails the compile. One that only another cannot follow is refused with that one.
pub(super) fn sampling(
    config: &Config,
    prediction: Option<Prediction>,
    is_latent: bool,
    assumptions: &mut Vec<String>,
) -> Result<Sampling> {
    let mut shared = config.clone();
    shared.require(CLASS_KEY, &CLASSES.map(Value::from))?;
    shared.require("thresholding", &[false.into()])?;
    shared.ignore(&["dynamic_thresholding_ratio", "sample_max_value"]);
    let stated = shared.take("prediction_type", format::Prediction::Epsilon)?;
    let alphas_cumprod = betas::alphas_cumprod(&mut shared)?;
    shared.ignore(SAMPLERS_KEYS);
    shared.finish()?;

    let class = config.peek(CLASS_KEY, String::new())?;
    let default = if is_latent { own_sampler(&class, config)? } else { Some(Sampler::Ddim) };
    schedule::read(config, default.unwrap_or(Sampler::Ddim))?;
    // What the artifact records must not name a path of this machine.
    let anonymous = config.called("the model's scheduler config");
    let offer = |sampler: Sampler| {
        let refusal = |error| Offer::Refusal(format!("{error}. Choose another --sampler than {sampler}"));
        (sampler.to_string(), schedule::read(&anonymous, sampler).map_or_else(refusal, Offer::Schedule))
    };
    let mut samplers: BTreeMap<String, Offer> = SAMPLERS.map(offer).into();
    if default.is_none() {
        let names = SAMPLERS.map(|sampler| sampler.to_string()).join(", ");
        let why = format!(
            "the model's own scheduler is {class}, which diffc does not implement; give --sampler one of: {names}"
        );
        assumptions.push(format!("every picture will name its sampler, since {why}"));
        samplers.insert(class.clone(), Offer::Refusal(why));
    }
    Ok(Sampling {
        default_sampler: default.map_or(class, |sampler| sampler.to_string()),
        default_steps: DEFAULT_STEPS.min(alphas_cumprod.len() as u32),
        prediction: match prediction {
            None => stated,
            Some(Prediction::Epsilon) => format::Prediction::Epsilon,
            Some(Prediction::V) => format::Prediction::VPrediction,
        },
        alphas_cumprod,
        samplers,
        text: None,
        latents: None,
    })
}
