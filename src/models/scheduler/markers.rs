//! What a UNet's own files say about its schedule. That outweighs the config of the pipeline that it is in.

use crate::models::parts::Found;
use crate::source::{self, Checkpoint, Config};
use crate::{Failure, Prediction, Result};

/// Keys of a file's metadata: the model specification's, a plain one, kohya's, and ComfyUI's older one.
const PREDICTION_KEYS: [&str; 4] =
    ["modelspec.prediction_type", "prediction_type", "ss_v_parameterization", "modelspec.predict_key"];
/// Tensors that mark a schedule which diffc does not implement.
const EDM_MARKERS: [&str; 2] = ["edm_mean", "edm_vpred.sigma_max"];
const ZERO_SNR: &str = "rescale_betas_zero_snr";

fn has_marker(unet: &Found, name: &str) -> bool {
    unet.files().any(|tensors| tensors.file.has(name))
}

/// What a checkpoint predicts, by LDM's YAML config of the same name.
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
    let mut words = stated.or(class).unwrap_or_default().split(|c: char| !c.is_alphanumeric());
    Ok(words.find(|word| !word.is_empty()).map(|word| word.trim_end_matches("Scaling").into()))
}

/// The `prediction_type` that the files state, and which does.
pub(crate) fn stated_prediction(unet: &Found) -> Result<Option<(&'static str, &'static str)>> {
    let file = unet.values_or_listing().map(|tensors| &tensors.file);
    let statements = [
        (has_marker(unet, "v_pred").then(|| "v".into()), "since its file has a v_pred tensor"),
        (
            file.and_then(|file| PREDICTION_KEYS.iter().find_map(|key| file.metadata.get(*key).cloned())),
            "as its file's metadata says",
        ),
        (file.map_or(Ok(None), |file| parameterization(file))?, "as the YAML beside its file says"),
        (
            unet.scheduler.as_ref().map_or(Ok(None), |own| own.peek("prediction_type", None))?,
            "as its own scheduler config says",
        ),
    ];
    let Some((word, why)) = statements.into_iter().find_map(|(word, why)| Some((word?, why))) else {
        return Ok(None);
    };
    let name = match &*word.trim().to_lowercase().replace('-', "_") {
        "v" | "v_pred" | "v_prediction" | "true" => "v_prediction",
        "epsilon" | "eps" | "e" | "false" => "epsilon",
        "sample" | "x0" => "sample",
        other => {
            return Err(Failure::model(format!(
                "the UNet predicts {other:?}, {why}, which diffc does not implement; the option `prediction` overrides it"
            )));
        }
    };
    Ok(Some((name, why)))
}

/// Brings a scheduler's config into line with the UNet's files.
pub(crate) fn follow_markers(
    config: &mut Config,
    unet: &Found,
    prediction: Option<Prediction>,
    assumptions: &mut Vec<String>,
) -> Result<()> {
    if let Some(marker) = EDM_MARKERS.iter().find(|marker| has_marker(unet, marker)) {
        return Err(Failure::model(format!(
            "the UNet's file has {marker:?}, so it needs an EDM schedule, which diffc does not implement"
        )));
    }
    if let Some((name, why)) = if prediction.is_none() { stated_prediction(unet)? } else { None }
        && name != config.peek("prediction_type", "epsilon".to_owned())?
    {
        assumptions.push(format!(
            "the UNet's prediction type is {name}, {why}, whatever {} says; the option `prediction` sets it",
            config.origin()
        ));
        config.set("prediction_type", name.into());
    }
    let is_zero_snr = has_marker(unet, "ztsnr")
        || unet.scheduler.as_ref().map_or(Ok(false), |own| own.peek(ZERO_SNR, false))?;
    if is_zero_snr && !config.peek(ZERO_SNR, false)? {
        assumptions.push(
            "the betas are rescaled to zero terminal SNR, as the UNet's ztsnr tensor or its own config says"
                .into(),
        );
        config.set(ZERO_SNR, true.into());
    }
    Ok(())
}
