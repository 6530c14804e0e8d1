//! What a UNet's own files say about its schedule. That outweighs the config of the pipeline that it is in.

use super::betas::ZERO_SNR;
use crate::models::parts::Found;
use crate::source::{self, Checkpoint, Config};
use crate::{Failure, Prediction, Result};

/// The keys under which a file's metadata may state the prediction type. They are the model specification's key,
/// a plain one, kohya's, and ComfyUI's older one.
const PREDICTION_KEYS: [&str; 4] =
    ["modelspec.prediction_type", "prediction_type", "ss_v_parameterization", "modelspec.predict_key"];
/// Tensors that mark a schedule which diffc does not implement.
const EDM_MARKERS: [&str; 2] = ["edm_mean", "edm_vpred.sigma_max"];

fn has_marker(unet: &Found, name: &str) -> bool {
    unet.files().any(|tensors| tensors.file.has(name))
}

/// What a checkpoint predicts, according to the YAML config that has the same name and lies beside it.
fn parameterization(file: &Checkpoint) -> Result<Option<String>> {
    let yaml = file.path.with_extension("yaml");
    if !file.has_values() || !yaml.is_file() {
        return Ok(None);
    }
    let text = source::read_text(&yaml)?;
    let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
    let stated = lines.iter().find_map(|line| line.strip_prefix("parameterization:"));
    // SGM's config has no such key, and names a class such as `VScaling`.
    let class = lines.iter().find_map(|line| Some(line.split_once("denoiser_scaling.")?.1));
    let value = stated.or(class).unwrap_or_default();
    let first_word = value.split(|c: char| !c.is_alphanumeric()).find(|word| !word.is_empty());
    Ok(first_word.map(|word| word.trim_end_matches("Scaling").into()))
}

/// Every statement of the prediction type in a UNet's files, most trusted first. Each is the word that the file
/// uses, and words that say where it was found.
fn statements(unet: &Found) -> Result<Vec<(String, &'static str)>> {
    let mut statements = Vec::new();
    if has_marker(unet, "v_pred") {
        statements.push(("v".into(), "since its file has a v_pred tensor"));
    }
    if let Some(tensors) = unet.values_or_listing() {
        if let Some(word) = PREDICTION_KEYS.iter().find_map(|key| tensors.file.metadata.get(*key)) {
            statements.push((word.clone(), "as its file's metadata says"));
        }
        if let Some(word) = parameterization(&tensors.file)? {
            statements.push((word, "as the YAML beside its file says"));
        }
    }
    if let Some(scheduler) = &unet.scheduler
        && let Some(word) = scheduler.peek("prediction_type", None)?
    {
        statements.push((word, "as its own scheduler config says"));
    }
    Ok(statements)
}

/// The `prediction_type` that a UNet's files state, and words that say where they state it.
pub(crate) fn stated_prediction(unet: &Found) -> Result<Option<(&'static str, &'static str)>> {
    let Some((word, why)) = statements(unet)?.into_iter().next() else { return Ok(None) };
    let word = word.trim().to_lowercase().replace('-', "_");
    let name = match word.as_str() {
        "v" | "v_pred" | "v_prediction" | "true" => "v_prediction",
        "epsilon" | "eps" | "e" | "false" => "epsilon",
        "sample" | "x0" => "sample",
        other => {
            let message = format!(
                "the UNet predicts {other:?}, {why}, which diffc does not implement; the option `prediction` overrides it"
            );
            return Err(Failure::model(message).with_setting("prediction_type"));
        }
    };
    Ok(Some((name, why)))
}

/// Whether a UNet's files say that it was trained with zero terminal SNR.
fn states_zero_snr(unet: &Found) -> Result<bool> {
    if has_marker(unet, "ztsnr") {
        return Ok(true);
    }
    match &unet.scheduler {
        Some(scheduler) => scheduler.peek(ZERO_SNR, false),
        None => Ok(false),
    }
}

/// Brings a scheduler's config into line with the UNet's files.
pub(crate) fn follow_markers(
    config: &mut Config,
    unet: &Found,
    prediction: Option<Prediction>,
    assumptions: &mut Vec<String>,
) -> Result<()> {
    for marker in EDM_MARKERS {
        if has_marker(unet, marker) {
            let message = format!(
                "the UNet's file has {marker:?}, so it needs an EDM schedule, which diffc does not implement"
            );
            return Err(Failure::model(message).with_tensor(marker));
        }
    }
    if prediction.is_none()
        && let Some((name, why)) = stated_prediction(unet)?
        && name != config.peek("prediction_type", "epsilon".to_owned())?
    {
        assumptions.push(format!(
            "the UNet's prediction type is {name}, {why}, whatever {} says; the option `prediction` sets it",
            config.origin()
        ));
        config.set("prediction_type", name.into());
    }
    if states_zero_snr(unet)? && !config.peek(ZERO_SNR, false)? {
        assumptions.push(
            "the betas are rescaled to zero terminal SNR, as the UNet's ztsnr tensor or its own config says"
                .into(),
        );
        config.set(ZERO_SNR, true.into());
    }
    Ok(())
}
