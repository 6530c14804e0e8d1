//! The scheduler configs of models that come without one.

use std::rc::Rc;

use diffc_ir::Weights;
use serde_json::{Value, json};

use super::markers::stated_prediction;
use crate::models::Lineage;
use crate::models::parts::Found;
use crate::models::tensors::Tensors;
use crate::source::Config;
use crate::{Prediction, Result};

/// In SD 2's published checkpoints this bias deviates more than the bound only in those that
/// predict v. ComfyUI tells them apart so.
const TELLTALE: &str = "up_blocks.3.attentions.2.transformer_blocks.0.norm1.bias";
const TELLTALE_DEVIATION: f32 = 0.09;

fn config(mut settings: Value, is_v: bool) -> Config {
    settings["prediction_type"] = if is_v { "v_prediction" } else { "epsilon" }.into();
    Config::new("the default scheduler", settings.as_object().cloned().unwrap_or_default())
}

/// The config of a model of pixels that has none.
pub(in crate::models) fn assumed(prediction: Option<Prediction>, assumptions: &mut Vec<String>) -> Config {
    assumptions.push(
        "the scheduler is DDPMScheduler's default: 1000 linear betas from 0.0001 to 0.02, clipping, and fixed_small \
         variance; a scheduler_config.json beside the file, or a description's \"scheduler\", sets it"
            .into(),
    );
    if prediction.is_none() {
        assumptions
            .push("the model predicts epsilon, unless its file says otherwise; --prediction sets it".into());
    }
    let settings = json!({
        "num_train_timesteps": 1000,
        "beta_schedule": "linear",
        "beta_start": 0.0001,
        "beta_end": 0.02,
        "clip_sample": true,
        "variance_type": "fixed_small",
    });
    config(settings, prediction == Some(Prediction::V))
}

/// Stable Diffusion's published config.
pub(in crate::models) fn published(
    unet: &Found,
    lineage: Lineage,
    prediction: Option<Prediction>,
    assumptions: &mut Vec<String>,
) -> Result<Config> {
    assumptions.push(
        "the scheduler is Stable Diffusion's: Euler, 1000 scaled_linear betas from 0.00085 to 0.012, leading spacing \
         and steps_offset 1; a scheduler_config.json beside the file, or a description's \"scheduler\", sets it"
            .into(),
    );
    let is_v = match prediction {
        Some(prediction) => prediction == Prediction::V,
        None => {
            let (is_v, why) = guess_prediction(unet, lineage)?;
            assumptions.push(format!(
                "the model predicts {}, {why}; --prediction sets it",
                if is_v { "v" } else { "epsilon" }
            ));
            is_v
        }
    };
    let settings = json!({
        "_class_name": "EulerDiscreteScheduler",
        "num_train_timesteps": 1000,
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "timestep_spacing": "leading",
        "steps_offset": 1,
        "clip_sample": false,
        "set_alpha_to_one": false,
        "skip_prk_steps": true,
    });
    Ok(config(settings, is_v))
}

/// What the flag says, else the UNet's files, else the scheduler's config, else a guess.
pub(in crate::models) fn predicts_v(
    scheduler: Option<&Config>,
    unet: &Found,
    lineage: Lineage,
    prediction: Option<Prediction>,
) -> Result<bool> {
    Ok(match (prediction, scheduler) {
        (Some(prediction), _) => prediction == Prediction::V,
        (None, Some(config)) if stated_prediction(unet)?.is_none() => {
            config.peek("prediction_type", Value::Null)? == "v_prediction"
        }
        (None, _) => guess_prediction(unet, lineage)?.0,
    })
}

/// Whether the model predicts v, and the grounds.
fn guess_prediction(unet: &Found, lineage: Lineage) -> Result<(bool, &'static str)> {
    match stated_prediction(unet)? {
        Some((name, why)) => return Ok((name == "v_prediction", why)),
        None if lineage != Lineage::Sd2 => return Ok((false, "as most of its family do")),
        None => {}
    }
    let has_telltale = |tensors: &&Rc<Tensors>| {
        let takes_four = tensors.extent("conv_in.weight", 1).is_ok_and(|channels| channels == 4);
        takes_four && tensors.file.has_values() && tensors.shape(TELLTALE).is_some()
    };
    let Some(tensors) = unet.tensors().filter(has_telltale) else {
        return Ok((false, "as SD 2 does at 512x512 (at 768x768 it predicts v)"));
    };
    let bias = tensors.read(TELLTALE, &[])?;
    let mean = bias.iter().sum::<f32>() / bias.len() as f32;
    let variance = bias.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / bias.len() as f32;
    Ok((
        variance.sqrt() > TELLTALE_DEVIATION,
        "by a guess from its weights (SD 2 predicts epsilon at 512x512, and v at 768x768)",
    ))
}
