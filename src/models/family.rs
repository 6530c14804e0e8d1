//! Which architecture a file holds. Structure tells, never width.

use super::Architecture;
use super::autoencoder::{self, Autoencoder};
use super::naming::Naming;
use super::tensors::{OTHER_ARCHITECTURES, Tensors};
use super::unet2d::{self, Unet};
use crate::error::{Error, Result};
use crate::source::{Checkpoint, Config, Family};

/// Architectures that diffc tells apart and does not compile, each with segments that one of its names has.
const UNIMPLEMENTED: [(&str, &[&str]); 3] = [
    ("UNet2DConditionModel", &["down_blocks", "transformer_blocks"]),
    ("UNet2DConditionModel", &["input_blocks", "transformer_blocks"]),
    ("CLIPTextModel", &["token_embedding"]),
];

pub(super) fn unimplemented(file: &Checkpoint) -> Option<&'static str> {
    let has = |wanted: &[&str]| {
        file.names().any(|name| wanted.iter().all(|segment| name.split('.').any(|own| own == *segment)))
    };
    UNIMPLEMENTED.into_iter().find(|(_, segments)| has(segments)).map(|(class, _)| class)
}

/// The family that a file's names are of. A file with both is a latent model's, of whose parts
/// only the autoencoder works alone.
pub(super) fn recognise(file: &Checkpoint) -> Result<Option<Family>> {
    if Naming::find(file, Family::Autoencoder)?.is_some() {
        return Ok(Some(Family::Autoencoder));
    }
    Ok((unimplemented(file).is_none() && Naming::find(file, Family::Unet)?.is_some()).then_some(Family::Unet))
}

pub(super) fn unknown(file: &Checkpoint) -> Error {
    Error::Model(format!(
        "{:?} is of no architecture that diffc knows: none of its {} tensors has a name from one. It comes closest to neither \
         UNet2DModel (\"conv_in.weight\" is missing) nor AutoencoderKL (\"encoder.conv_in.weight\" and \
         \"decoder.conv_in.weight\" are). {OTHER_ARCHITECTURES}",
        file.path,
        file.names().len()
    ))
}

pub(super) fn infer(family: Family, tensors: &Tensors, assumptions: &mut Vec<String>) -> Result<Config> {
    match family {
        Family::Unet => unet2d::infer(tensors, assumptions),
        Family::Autoencoder => autoencoder::infer(tensors, assumptions),
    }
}

/// `config` gains what only the tensors can say.
pub(super) fn architecture(
    family: Family,
    config: &mut Config,
    tensors: Option<&Tensors>,
) -> Result<Box<dyn Architecture>> {
    Ok(match family {
        Family::Unet => Box::new(Unet::from_config(config.clone())?),
        Family::Autoencoder => {
            tensors.into_iter().for_each(|tensors| autoencoder::keep_present_halves(config, tensors));
            Box::new(Autoencoder::from_config(config.clone())?)
        }
    })
}
