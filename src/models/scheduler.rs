//! Reads a scheduler config as diffusers' `DDPMScheduler` and `DDIMScheduler` read it.

use diffc_runtime::Sampler;
use diffc_runtime::internal::{self as format, Sampling, Spacing, Variance};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::source::Config;
use crate::{Prediction, Result};

const DEFAULT_STEPS: u32 = 20;
const MAX_TRAINING_STEPS: usize = 100_000;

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

/// Keys that a config saved by another scheduler has, and that neither sampler takes in diffusers.
const OTHER_SCHEDULERS_KEYS: &[&str] = &[
    "algorithm_type",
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
    "shift_terminal",
    "sigma_max",
    "sigma_min",
    "skip_prk_steps",
    "solver_order",
    "solver_p",
    "solver_type",
    "tau_func",
    "tensor_format",
    "time_shift_type",
    "timestep_scaling",
    "timestep_type",
    "use_beta_sigmas",
    "use_dynamic_shifting",
    "use_exponential_sigmas",
    "use_flow_sigmas",
    "use_karras_sigmas",
    "use_lu_lambdas",
];

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum BetaSchedule {
    Linear,
    ScaledLinear,
    SquaredcosCapV2,
    Sigmoid,
}

/// The config of a model that has none.
pub(super) fn assumed(prediction: Option<Prediction>, assumptions: &mut Vec<String>) -> Config {
    assumptions.push(
        "the scheduler is DDPMScheduler's default: 1000 linear betas from 0.0001 to 0.02, clipping, and fixed_small \
         variance; a scheduler_config.json beside the file, or a description's \"scheduler\", sets it"
            .into(),
    );
    if prediction.is_none() {
        assumptions.push("the model predicts epsilon; --prediction sets it".into());
    }
    let settings = [
        ("num_train_timesteps", json!(1000)),
        ("beta_schedule", json!("linear")),
        ("beta_start", json!(0.0001)),
        ("beta_end", json!(0.02)),
        ("clip_sample", json!(true)),
        ("variance_type", json!("fixed_small")),
        (
            "prediction_type",
            json!(if prediction == Some(Prediction::V) { "v_prediction" } else { "epsilon" }),
        ),
    ];
    Config::new(
        "the default scheduler",
        settings.into_iter().map(|(key, value)| (key.into(), value)).collect(),
    )
}

pub(super) fn sampling(mut config: Config, prediction: Option<Prediction>) -> Result<Sampling> {
    config.require("_class_name", &CLASSES.map(Value::from))?;
    config.require("thresholding", &[false.into()])?;
    config.ignore(&["dynamic_thresholding_ratio", "sample_max_value"]);
    config.ignore(OTHER_SCHEDULERS_KEYS);

    let stated = config.take("prediction_type", format::Prediction::Epsilon)?;
    let clip_range: f32 = config.take("clip_sample_range", 1.0)?;
    if !(clip_range.is_finite() && clip_range > 0.0) {
        return Err(config.invalid("\"clip_sample_range\" must be positive"));
    }
    let alphas_cumprod = alphas_cumprod(&mut config)?;
    let sampling = Sampling {
        default_sampler: Sampler::Ddim.to_string(),
        default_steps: DEFAULT_STEPS.min(alphas_cumprod.len() as u32),
        prediction: match prediction {
            None => stated,
            Some(Prediction::Epsilon) => format::Prediction::Epsilon,
            Some(Prediction::V) => format::Prediction::VPrediction,
        },
        spacing: config.take("timestep_spacing", Spacing::Leading)?,
        steps_offset: config.take("steps_offset", 0)?,
        clip: config.take("clip_sample", true)?.then_some(clip_range),
        variance: config.take::<Option<_>>("variance_type", None)?.unwrap_or(Variance::FixedSmall),
        set_alpha_to_one: config.take("set_alpha_to_one", true)?,
        alphas_cumprod,
    };
    config.finish()?;
    Ok(sampling)
}

fn alphas_cumprod(config: &mut Config) -> Result<Vec<f32>> {
    let count: usize = config.take("num_train_timesteps", 1000)?;
    if !(2..=MAX_TRAINING_STEPS).contains(&count) {
        return Err(config.invalid(&format!("\"num_train_timesteps\" must be 2 to {MAX_TRAINING_STEPS}")));
    }
    let (start, end): (f64, f64) = (config.take("beta_start", 0.0001)?, config.take("beta_end", 0.02)?);
    let schedule = config.take("beta_schedule", BetaSchedule::Linear)?;
    let beta = |index: usize| {
        let between = |first: f64, last: f64| first + (last - first) * index as f64 / (count - 1) as f64;
        let cosine = |index: usize| {
            ((index as f64 / count as f64 + 0.008) / 1.008 * std::f64::consts::FRAC_PI_2).cos().powi(2)
        };
        (match schedule {
            BetaSchedule::Linear => between(start, end),
            BetaSchedule::ScaledLinear => between(start.sqrt(), end.sqrt()).powi(2),
            BetaSchedule::SquaredcosCapV2 => (1.0 - cosine(index + 1) / cosine(index)).min(0.999),
            BetaSchedule::Sigmoid => start + (end - start) / (1.0 + (-between(-6.0, 6.0)).exp()),
        }) as f32
    };
    let betas: Vec<f32> =
        config.take("trained_betas", None)?.unwrap_or_else(|| (0..count).map(beta).collect());
    if betas.len() != count || !betas.iter().all(|beta| (0.0..=1.0).contains(beta)) {
        return Err(config.invalid(&format!(
            "\"trained_betas\", or \"beta_start\" and \"beta_end\", must give {count} betas from 0 to 1"
        )));
    }

    // PyTorch rounds each factor to f32, and keeps the running product in f64.
    let products = betas.iter().scan(1.0, |product, beta| {
        *product *= f64::from(1.0 - beta);
        Some(*product as f32)
    });
    let mut alphas: Vec<f32> = products.collect();
    if config.take("rescale_betas_zero_snr", false)? {
        let (first, last) = (alphas[0].sqrt(), alphas[count - 1].sqrt());
        if first == last {
            return Err(config.invalid("\"rescale_betas_zero_snr\" needs betas that are not zero"));
        }
        alphas
            .iter_mut()
            .for_each(|alpha| *alpha = ((alpha.sqrt() - last) * (first / (first - last))).powi(2));
    }
    Ok(alphas)
}
