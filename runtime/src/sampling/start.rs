//! Where sampling starts: noise, or a picture with noise added, and what inpainting needs.
//!
//! Noise is drawn in the order of diffusers' pipelines: the picture's posterior sample, the first
//! noise, then the masked picture's posterior sample.

use super::request::Request;
use super::table::Level;
use super::{Job, Settings};
use crate::format::{ENCODER, INDEX_FILE, LATENTS, POSTERIOR_NOISE, SAMPLE, spell_size};
use crate::{Error, Progress, Tensor};

pub(super) struct Start {
    pub(super) state: Vec<f32>,
    /// The channels that an inpainting denoiser takes after the sample.
    pub(super) extra_channels: Vec<f32>,
    /// The plan's `edit` planes, where the original is blended back after each step.
    pub(super) edit: Option<Vec<f32>>,
}

/// Fails unless the picture and the mask have the size being painted.
pub(super) fn check_sizes(settings: &Settings, (width, height): (u32, u32)) -> Result<(), Error> {
    for (what, pixels, channels) in [("image", &settings.image, 3), ("mask", &settings.mask, 1)] {
        let needed = u64::from(width) * u64::from(height) * channels;
        if let Some(pixels) = pixels.as_ref().filter(|pixels| pixels.len() as u64 != needed) {
            return Err(Error::Request(format!(
                "the {what} has {} bytes, but at {} it needs {needed}; resize it, or set its size",
                pixels.len(),
                spell_size((width, height))
            )));
        }
    }
    Ok(())
}

pub(super) fn prepare(
    job: &mut Job<'_, '_>,
    request: &Request<'_>,
    settings: &Settings,
) -> Result<Start, Error> {
    let count = job.latent.iter().product();
    let from_noise =
        |noise: &[f32]| noise.iter().map(|value| value * request.table.first_deviation).collect();
    let Some(image) = &settings.image else {
        return Ok(Start {
            state: from_noise(&job.noise.draw(count)),
            extra_channels: Vec::new(),
            edit: None,
        });
    };

    let is_repainted: Option<Vec<bool>> =
        settings.mask.as_ref().map(|mask| mask.iter().map(|&byte| byte >= 128).collect());
    let starts_from_noise = is_repainted.is_some() && request.strength == Some(1.0);
    let original =
        if starts_from_noise && job.inpaints { Vec::new() } else { encode(job, image, |_| false)? };
    let noise = job.noise.draw(count);
    let Level { signal, noise: deviation } = request.table.steps[0].level;
    let state = if starts_from_noise {
        from_noise(&noise)
    } else {
        original.iter().zip(&noise).map(|(original, noise)| signal * original + deviation * noise).collect()
    };
    let Some(is_repainted) = is_repainted else {
        return Ok(Start { state, extra_channels: Vec::new(), edit: None });
    };

    // Each latent takes the mask at its first pixel, as nearest-neighbour sampling does.
    let ([_, channels, rows, columns], (width, height)) = (job.latent, job.picture);
    let pixel = |index: usize| {
        index / columns * height as usize / rows * width as usize + index % columns * width as usize / columns
    };
    let mask: Vec<f32> = (0..rows * columns).map(|index| is_repainted[pixel(index)].into()).collect();
    if job.inpaints {
        let masked = encode(job, image, |pixel| is_repainted[pixel])?;
        return Ok(Start { state, extra_channels: [mask, masked].concat(), edit: None });
    }
    // diffusers encodes the masked picture for these models too. Only its draw has any effect.
    job.noise.draw(count);
    let kept = mask.repeat(channels).iter().map(|value| 1.0 - value).collect();
    Ok(Start { state, extra_channels: Vec::new(), edit: Some([kept, original, noise].concat()) })
}

/// A sample of the posterior of a picture whose hidden pixels are grey.
fn encode(job: &mut Job<'_, '_>, rgb: &[u8], is_hidden: impl Fn(usize) -> bool) -> Result<Vec<f32>, Error> {
    let (area, (width, height)) = (rgb.len() / 3, job.picture);
    let value = |index: usize| match index % area {
        pixel if is_hidden(pixel) => 0.0,
        pixel => 2.0 * (f32::from(rgb[3 * pixel + index / area]) / 255.0) - 1.0,
    };
    let sample = Tensor::new([1, 3, height as usize, width as usize], (0..rgb.len()).map(value).collect())?;
    let noise = Tensor::new(job.latent, job.noise.draw(job.latent.iter().product()))?;
    let inputs = [(SAMPLE.into(), sample), (POSTERIOR_NOISE.into(), noise)].into();
    let latents = job.run(Progress::Encoding {}, ENCODER, inputs)?.remove(LATENTS);
    Ok(latents.ok_or_else(|| Error::damaged(INDEX_FILE, "has an encoder without latents"))?.data)
}
