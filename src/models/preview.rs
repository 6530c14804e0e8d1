//! Gives a model of any family a stage for sharp previews: a tiny autoencoder's decoder, which takes the sampler's own
//! state.

use diffc_runtime::internal::recipe::{Action, Sample};

use super::component::Component;
use super::networks::autoencoder::{self, Autoencoder, LATENTS, PICTURE};
use super::networks::blocks::{Builder, Built};
use super::networks::patches::{Order, PATCH};
use super::parts::Parts;
use super::{Model, Request, Stage};
use crate::{Failure, Result, Size};

/// The key of its part, and the name of its stage.
const PREVIEW: &str = "preview";

pub(super) fn add(model: &mut Model, parts: &mut Parts, request: &Request<'_>) -> Result<()> {
    let Some(path) = request.preview else { return Ok(()) };
    let refusal = |problem: String| Err(Failure::options(problem).with_setting(PREVIEW));
    let (Some(sample), Some(denoiser)) = (model.samples().next().cloned(), model.denoiser()) else {
        let other = if request.stages.is_empty() { "" } else { ", or the option `stage`" };
        return refusal(format!(
            "the stages paint no picture in steps to preview; leave out the option `preview`{other}"
        ));
    };
    let mut assumptions = Vec::new();
    parts.add_on(PREVIEW, path, &autoencoder::NETWORK, request.reading)?;
    let vae = Autoencoder::read_part(parts, PREVIEW, Vec::new(), &mut assumptions)?;
    if !vae.is_tiny() || !vae.decodes() {
        return refusal(format!(
            "{path:?} has no tiny decoder; give the option `preview` one, such as TAESD's"
        ));
    }
    let state = denoiser.output(&sample.ports.prediction).unwrap_or_default();
    let channels = match (sample.preview.channels_last, state) {
        (true, &[_, _, width]) => width / (PATCH * PATCH),
        (_, &[_, channels, ..]) => channels,
        _ => 0,
    };
    if vae.latent_channels != channels {
        return refusal(format!(
            "the tiny autoencoder {path:?} is for another family of model: it takes {} latent channels, but this model \
             has {channels}; give the option `preview` the model's own",
            vae.latent_channels
        ));
    }

    let stage = Stage::build(&["decoder"], &denoiser.sizes(), |size| {
        let mut b = Builder::new(PREVIEW);
        let latents = latents(&mut b, &sample, channels, size)?;
        let latents = vae.unscale(&mut b, latents)?;
        let picture = vae.decode_latents(&mut b, latents)?;
        b.graph.add_output(PICTURE, picture);
        Ok(b.graph)
    })?;
    let stages = vec![Stage { traits: vae.traits(), ..stage }];
    let mut component = Component { name: PREVIEW.into(), found: &parts.found[PREVIEW], stages };
    component.settle(&[], request.weights, &mut assumptions).map_err(|failure| failure.with_part(PREVIEW))?;
    model.stages.append(&mut component.stages);
    model.report.assumptions.append(&mut assumptions);
    for conditional in model.recipe.iter_mut().flat_map(|recipe| &mut recipe.actions) {
        if let Action::Sample(sample) = &mut conditional.action {
            sample.preview.stage = Some(PREVIEW.into());
        }
    }
    Ok(())
}

/// Adds the input that takes the state, and gives that as planes. A state of tokens has a patch in each.
fn latents(b: &mut Builder, sample: &Sample, channels: usize, size: Size) -> Built {
    let side = |pixels: u32| (pixels / sample.preview.pixels_per_element) as usize;
    let (rows, columns) = (side(size.height), side(size.width));
    if !sample.preview.channels_last {
        return b.input(LATENTS, &[1, channels, rows, columns]);
    }
    let tokens = b.input(LATENTS, &[1, rows * columns, channels * PATCH * PATCH])?;
    b.unpack(tokens, [1, channels, rows * PATCH, columns * PATCH], Order::ChannelRowColumn)
}
