//! Stable Diffusion's scheduler config, for the models that come without one, and what such a model predicts.

use diffc_ir::Weights;
use serde_json::{Value, json};

use super::Lineage;
use crate::models::networks::unet2d::UNET;
use crate::models::parts::{Found, Parts};
use crate::models::scheduler::{assumed, follow_markers, stated_prediction};
use crate::source::Config;
use crate::{Prediction, Result};

/// Among SD 2's published checkpoints, this bias deviates by more than the bound only in those that
/// predict v. ComfyUI tells them apart in the same way.
const TELLTALE: &str = "up_blocks.3.attentions.2.transformer_blocks.0.norm1.bias";
const TELLTALE_DEVIATION: f32 = 0.09;

/// The model's scheduler config or else the published one, brought into line with the UNet's files.
pub(super) fn config(
    parts: &Parts,
    lineage: Lineage,
    prediction: Option<Prediction>,
    assumptions: &mut Vec<String>,
) -> Result<Config> {
    let unet = &parts.found[UNET];
    let mut config = match &parts.scheduler {
        Some(config) => config.clone(),
        None => published(unet, lineage, prediction, assumptions)?,
    };
    follow_markers(&mut config, unet, prediction, assumptions)?;
    Ok(config)
}

fn published(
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
            let predicted = if is_v { "v" } else { "epsilon" };
            assumptions.push(format!("the model predicts {predicted}, {why}; the option `prediction` sets it"));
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
    Ok(assumed(settings, is_v))
}

/// The option decides, else the UNet's files, else the scheduler's config, else a guess.
pub(super) fn predicts_v(
    scheduler: Option<&Config>,
    unet: &Found,
    lineage: Lineage,
    prediction: Option<Prediction>,
) -> Result<bool> {
    if let Some(prediction) = prediction {
        return Ok(prediction == Prediction::V);
    }
    if let Some(config) = scheduler
        && stated_prediction(unet)?.is_none()
    {
        return Ok(config.peek("prediction_type", Value::Null)? == "v_prediction");
    }
    let (is_v, _) = guess_prediction(unet, lineage)?;
    Ok(is_v)
}

/// Whether the model predicts v, and the grounds.
fn guess_prediction(unet: &Found, lineage: Lineage) -> Result<(bool, &'static str)> {
    if let Some((name, why)) = stated_prediction(unet)? {
        return Ok((name == "v_prediction", why));
    }
    if lineage != Lineage::Sd2 {
        return Ok((false, "as most of its family do"));
    }
    let telling = unet.values_or_listing().filter(|tensors| {
        let takes_four_channels = tensors.extent("conv_in.weight", 1).is_ok_and(|channels| channels == 4);
        takes_four_channels && tensors.file.has_values() && tensors.shape(TELLTALE).is_some()
    });
    let Some(tensors) = telling else {
        return Ok((false, "as SD 2 does at 512x512 (at 768x768 it predicts v)"));
    };
    let bias = tensors.read(TELLTALE, &[])?;
    let mean = bias.iter().sum::<f32>() / bias.len() as f32;
    let variance = bias.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / bias.len() as f32;
    let why = "by a guess from its weights (SD 2 predicts epsilon at 512x512, and v at 768x768)";
    Ok((variance.sqrt() > TELLTALE_DEVIATION, why))
}
