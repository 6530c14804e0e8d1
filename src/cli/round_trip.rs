//! A picture through an autoencoder and back: the decoding of its posterior's mean.

use std::time::Duration;

use diffc_runtime::internal::{
    Artifact, DECODER, ENCODER, LATENT_PARAMETERS, LATENT_SAMPLE, MAX_SIDE, SAMPLE, interleave,
};
use diffc_runtime::{Model, Tensor};
use image::DynamicImage;
use indicatif::ProgressBar;

use super::picture_file;
use crate::{Error, Result, Size};

/// The size and pixels of the result.
pub(super) fn run(
    artifact: &Artifact,
    model: &mut Model,
    image: &DynamicImage,
    wanted: Option<Size>,
) -> Result<(Size, Vec<u8>)> {
    let chosen = picture_file::choose_size(artifact.stage(ENCODER)?, image, wanted)?;
    let shape = chosen.inputs.iter().find(|port| port.name == SAMPLE).map(|port| &port.shape[..]);
    const LONGEST: usize = MAX_SIDE as usize;
    let Some(&[1, channels @ 1..=4, height @ 1..=LONGEST, width @ 1..=LONGEST]) = shape else {
        return Err(not_a_picture());
    };

    let image = picture_file::resized(image, Size { width: width as u32, height: height as u32 }, "picture");
    let sample = Tensor::new([1, channels, height, width], planes(&image, channels))?;

    let mut run = |stage: &'static str, input: &str, tensor: Tensor, result: &str| {
        let spinner = ProgressBar::new_spinner().with_message(stage);
        spinner.enable_steady_tick(Duration::from_millis(120));
        let outputs = model.run(stage, &[(input.into(), tensor)].into());
        spinner.finish_and_clear();
        outputs?.remove(result).filter(|tensor| tensor.shape().len() == 4).ok_or_else(not_a_picture)
    };
    let parameters = run(ENCODER, SAMPLE, sample, LATENT_PARAMETERS)?;
    let (shape, values) = (parameters.shape(), parameters.data());
    let mean = Tensor::new([1, shape[1] / 2, shape[2], shape[3]], values[..values.len() / 2].to_vec())?;
    let picture = run(DECODER, LATENT_SAMPLE, mean, SAMPLE)?;
    let &[1, channels @ 1..=4, height, width] = picture.shape() else { return Err(not_a_picture()) };
    Ok((Size { width: width as u32, height: height as u32 }, interleave(picture.data(), channels)))
}

/// One plane for each channel, in [−1, 1]. As in diffusers, alpha is dropped unless it is a channel.
fn planes(image: &DynamicImage, channels: usize) -> Vec<f32> {
    let pixels = match channels {
        1 => image.to_luma32f().into_raw(),
        2 => image.to_luma_alpha32f().into_raw(),
        3 => image.to_rgb32f().into_raw(),
        _ => image.to_rgba32f().into_raw(),
    };
    (0..channels)
        .flat_map(|channel| pixels[channel..].iter().step_by(channels))
        .map(|value| 2.0 * value - 1.0)
        .collect()
}

fn not_a_picture() -> Error {
    Error::Options("a round trip needs an autoencoder that takes and gives 1 to 4 channels; `diffc run` can run this one's stages".into())
}
