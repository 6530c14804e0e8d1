//! Turns an encoder's mean and log variance into the latents that a denoiser works on, and FLUX.2's back.

use diffc_ir::{Graph, Op, Pointwise, TypeError, Value, Weight};

use super::{LATENTS, POSTERIOR_NOISE, TOKENS, UNPATCH};
use crate::models::networks::blocks::Builder;

/// diffusers and LDM clamp the log variance to this range before they use it.
const LOG_VARIANCE_RANGE: (f32, f32) = (-30.0, 20.0);

/// A denoiser's latents are `(z − shift) · scale`. Each field has one number, or one for each channel.
pub(crate) struct Scaling {
    pub(crate) shift: Vec<f32>,
    pub(crate) scale: Vec<f32>,
}

pub(super) enum Normalisation {
    Affine(Scaling),
    /// FLUX.2 turns each square of `patch` elements a side into channels. With `eps`, it then applies a batch norm's
    /// running statistics.
    Patches {
        patch: usize,
        eps: Option<f32>,
    },
}

/// Adds the output `latents`, which is `z` normalised.
pub(super) fn add_output(
    b: &mut Builder,
    mut z: Value,
    normalisation: &Normalisation,
) -> Result<(), TypeError> {
    let terms = match normalisation {
        Normalisation::Affine(Scaling { shift, scale }) => {
            let negated: Vec<f32> = shift.iter().map(|shift| -shift).collect();
            Some((b.constant(&negated)?, b.constant(scale)?))
        }
        &Normalisation::Patches { patch, eps } => {
            z = b.pixel_unshuffle("patches", z, patch)?;
            eps.map(|eps| batch_norm_terms(b, b.channels(z), eps)).transpose()?
        }
    };
    if let Some((offset, factor)) = terms {
        z = b.pointwise("latents.centred", Pointwise::Add, &[z, offset])?;
        z = b.pointwise(LATENTS, Pointwise::Mul, &[z, factor])?;
    }
    b.graph.add_output(LATENTS, z);
    Ok(())
}

/// The graph that undoes the batch norm and the patches, for so many latent channels, and rows and columns of patches.
pub(super) fn unpatch(
    [channels, rows, columns]: [usize; 3],
    patch: usize,
    eps: Option<f32>,
) -> Result<Graph, TypeError> {
    let width = channels * patch * patch;
    let mut b = Builder::new(UNPATCH);
    let tokens = b.input(TOKENS, &[1, rows * columns, width])?;
    let z = b.op("planes", Op::Transpose { perm: vec![0, 2, 1] }, &[tokens])?;
    let mut z = b.reshape("patches", z, &[1, width, rows, columns])?;
    if let Some(eps) = eps {
        let (offset, factor) = batch_norm_terms(&mut b, width, eps)?;
        z = b.pointwise("patches.scaled", Pointwise::Div, &[z, factor])?;
        z = b.pointwise("patches.shifted", Pointwise::Sub, &[z, offset])?;
    }
    let z = b.pixel_shuffle(LATENTS, z, patch)?;
    b.graph.add_output(LATENTS, z);
    Ok(b.graph)
}

/// The offset and then the factor that a batch norm's running statistics apply to each channel.
fn batch_norm_terms(b: &mut Builder, channels: usize, eps: f32) -> Result<(Value, Value), TypeError> {
    let statistic = |name: &str| {
        Weight::Source { name: name.into(), shape: vec![channels] }.reshape(&[1, channels, 1, 1])
    };
    let offset = b.graph.add_weight(Weight::Scale(Box::new(statistic("bn.running_mean")), -1.0))?;
    let variance = b.graph.add_weight(statistic("bn.running_var"))?;
    let eps = b.constant(&[eps])?;
    let variance = b.pointwise("bn.variance", Pointwise::Add, &[variance, eps])?;
    let factor = b.pointwise("bn.factor", Pointwise::Rsqrt, &[variance])?;
    Ok((offset, factor))
}

/// Draws a sample as `mean + exp(log variance / 2) · noise`.
pub(super) fn draw(b: &mut Builder, parameters: Value) -> Result<Value, TypeError> {
    let len = b.graph.shape(parameters)[1] / 2;
    let mean = b.op("posterior.mean", Op::Slice { axis: 1, start: 0, len }, &[parameters])?;
    let mut x = b.op("posterior.log_variance", Op::Slice { axis: 1, start: len, len }, &[parameters])?;
    let shape = b.graph.shape(mean).to_vec();
    let input = Op::Input { name: POSTERIOR_NOISE.into(), shape, fixed: false, optional: true };
    let noise = b.op(POSTERIOR_NOISE, input, &[])?;
    for (function, value) in [
        (Pointwise::Max, LOG_VARIANCE_RANGE.0),
        (Pointwise::Min, LOG_VARIANCE_RANGE.1),
        (Pointwise::Mul, 0.5),
    ] {
        let constant = b.constant(&[value])?;
        x = b.pointwise("posterior.log_deviation", function, &[x, constant])?;
    }
    x = b.pointwise("posterior.deviation", Pointwise::Exp, &[x])?;
    x = b.pointwise("posterior.offset", Pointwise::Mul, &[x, noise])?;
    b.pointwise("posterior.sample", Pointwise::Add, &[x, mean])
}
