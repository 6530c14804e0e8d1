//! Which of Stable Diffusion's parts a single file holds.

use std::rc::Rc;

use super::{TEXT_ENCODER, TEXT_ENCODER_2};
use crate::models::naming::STANDARD_PREFIXES;
use crate::models::networks::autoencoder::{self, VAE};
use crate::models::networks::unet2d::UNET;
use crate::models::networks::{clip, conditional};
use crate::models::tensors::Tensors;
use crate::source::Checkpoint;
use crate::{Failure, Result};

pub(super) fn parts_of(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    let mut unet = None;
    if conditional::has_transformers(file) {
        unet = Tensors::find(file, &conditional::NETWORK)?;
    }
    let mut parts = text_encoders(file, unet.as_ref())?;
    parts.extend(unet.map(|unet| (UNET, unet)));
    parts.extend(Tensors::find(file, &autoencoder::NETWORK)?.map(|vae| (VAE, vae)));
    Ok(parts)
}

/// SDXL's second encoder is the one with a projection. Where both have one, it is the wider.
fn text_encoders(file: &Rc<Checkpoint>, unet: Option<&Tensors>) -> Result<Vec<(&'static str, Tensors)>> {
    let has_projection = |encoder: &Tensors| encoder.has_tensor("text_projection.weight");
    let mut encoders = clip::find_all(file);
    let is_standard = |encoder: &Tensors| STANDARD_PREFIXES.contains(&encoder.naming.prefix());
    if encoders.iter().any(is_standard) {
        encoders.retain(is_standard);
    }
    // Merges of SDXL with an earlier model keep that one's encoder, and the reverse.
    let is_xl = unet.is_some_and(|unet| unet.has("add_embedding"));
    let is_own = |encoder: &Tensors| encoder.naming.prefix().starts_with("conditioner.") == is_xl;
    if unet.is_some() && encoders.iter().any(is_own) {
        encoders.retain(is_own);
    }
    encoders.sort_by_key(|encoder| (has_projection(encoder), encoder.shape("final_layer_norm.weight")));

    let keys: &[&str] = match &encoders[..] {
        [_, _, _, ..] => {
            return Err(Failure::model(format!(
                "{:?} holds {} text encoders, and no model has more than two; remove the spare ones",
                file.path,
                encoders.len()
            )));
        }
        [only] if has_projection(only) && is_second_encoder(only, unet) => &[TEXT_ENCODER_2],
        _ => &[TEXT_ENCODER, TEXT_ENCODER_2],
    };
    Ok(keys.iter().copied().zip(encoders).collect())
}

/// Whether a file's only text encoder, which has a projection, is SDXL's second.
fn is_second_encoder(encoder: &Tensors, unet: Option<&Tensors>) -> bool {
    if let Some(unet) = unet {
        return unet.has("add_embedding");
    }
    // OpenCLIP's files have a projection whether or not it is used, so there only the place tells.
    encoder.naming.scheme() != clip::OPEN_CLIP || encoder.naming.prefix().contains("embedders.1.")
}
