//! What a UNet's own file says about its schedule. That outweighs a config which only lies beside it.

use serde_json::Value;

use crate::models::parts::Found;
use crate::source::Config;
use crate::{Error, Prediction, Result};

/// Keys of a file's metadata: the model specification's, a plain one, and kohya's.
const PREDICTION_KEYS: [&str; 3] = ["modelspec.prediction_type", "prediction_type", "ss_v_parameterization"];
/// Tensors that mark a schedule which diffc does not implement.
const EDM_MARKERS: [&str; 2] = ["edm_mean", "edm_vpred.sigma_max"];

pub(super) fn has_marker(unet: &Found, name: &str) -> bool {
    unet.own.iter().chain(&unet.given).any(|tensors| tensors.file.has(name))
}

/// Whether the file says that it predicts v, and how it says so.
pub(super) fn stated_prediction(unet: &Found) -> Result<Option<(bool, &'static str)>> {
    let Some(file) = unet.tensors().map(|tensors| &tensors.file) else { return Ok(None) };
    let stated = PREDICTION_KEYS.iter().find_map(|key| file.metadata.get(*key));
    let is_v = match stated.map(|word| word.trim().to_lowercase().replace('-', "_")).as_deref() {
        _ if has_marker(unet, "v_pred") => return Ok(Some((true, "since its file has a v_pred tensor"))),
        None => return Ok(None),
        Some("v" | "v_pred" | "v_prediction" | "true") => true,
        Some("epsilon" | "eps" | "e" | "false") => false,
        Some(other) => {
            return Err(Error::Model(format!(
                "{:?} says that it predicts {other:?}, and only epsilon and v are implemented; --prediction overrides it",
                file.path
            )));
        }
    };
    Ok(Some((is_v, "as its file's metadata says")))
}

/// Brings a scheduler's config into line with the UNet's file.
pub(in crate::models) fn follow_markers(
    config: Option<&mut Config>,
    unet: &Found,
    prediction: Option<Prediction>,
    assumptions: &mut Vec<String>,
) -> Result<()> {
    if let Some(marker) = EDM_MARKERS.iter().find(|marker| has_marker(unet, marker)) {
        return Err(Error::Model(format!(
            "the UNet's file has {marker:?}, so it needs an EDM schedule, which diffc does not implement"
        )));
    }
    let Some(config) = config else { return Ok(()) };
    if let Some((is_v, why)) = if prediction.is_none() { stated_prediction(unet)? } else { None }
        && is_v != (config.peek("prediction_type", Value::Null)? == "v_prediction")
    {
        let name = if is_v { "v_prediction" } else { "epsilon" };
        assumptions.push(format!(
            "the prediction is {name}, {why}, whatever {} says; --prediction sets it",
            config.origin()
        ));
        config.set("prediction_type", name.into());
    }
    if has_marker(unet, "ztsnr") && !config.peek("rescale_betas_zero_snr", false)? {
        assumptions.push(
            "the betas are rescaled to zero terminal SNR, since the UNet's file has a ztsnr tensor".into(),
        );
        config.set("rescale_betas_zero_snr", true.into());
    }
    Ok(())
}
