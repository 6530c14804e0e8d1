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
    /// FLUX.2 turns each square of `patch` elements a side into channels, and then applies a batch norm's
    /// running statistics.
    Batch {
        patch: usize,
        eps: f32,
    },
}

/// Adds the output `latents`, which is a normalised sample of the distribution that `parameters` describe.
pub(super) fn add_output(
    b: &mut Builder,
    parameters: Value,
    normalisation: &Normalisation,
) -> Result<(), TypeError> {
    let mut z = draw(b, parameters)?;
    let (offset, factor) = match normalisation {
        Normalisation::Affine(Scaling { shift, scale }) => {
            let negated: Vec<f32> = shift.iter().map(|shift| -shift).collect();
            let offset = b.constant(&negated)?;
            let factor = b.constant(scale)?;
            (offset, factor)
        }
        &Normalisation::Batch { patch, eps } => {
            z = patchify(b, z, patch)?;
            let channels = b.graph.shape(z)[1];
            batch_norm_terms(b, channels, eps)?
        }
    };
    z = b.pointwise("latents.centred", Pointwise::Add, &[z, offset])?;
    z = b.pointwise(LATENTS, Pointwise::Mul, &[z, factor])?;
    b.graph.add_output(LATENTS, z);
    Ok(())
}

/// The graph that undoes the batch norm and the patches, for so many latent channels, and rows and columns of patches.
pub(super) fn unpatch(
    [channels, rows, columns]: [usize; 3],
    patch: usize,
    eps: f32,
) -> Result<Graph, TypeError> {
    let width = channels * patch * patch;
    let mut b = Builder::new(UNPATCH);
    let tokens = b.input(TOKENS, &[1, rows * columns, width])?;
    let z = b.op("planes", Op::Transpose { perm: vec![0, 2, 1] }, &[tokens])?;
    let z = b.reshape("patches", z, &[1, width, rows, columns])?;
    let (offset, factor) = batch_norm_terms(&mut b, width, eps)?;
    let z = b.pointwise("patches.scaled", Pointwise::Div, &[z, factor])?;
    let z = b.pointwise("patches.shifted", Pointwise::Sub, &[z, offset])?;
    let z = b.reshape("patches.split", z, &[channels, patch, patch, rows, columns])?;
    let z = b.op("patches.spread", Op::Transpose { perm: vec![0, 3, 1, 4, 2] }, &[z])?;
    let z = b.reshape(LATENTS, z, &[1, channels, rows * patch, columns * patch])?;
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
fn draw(b: &mut Builder, parameters: Value) -> Result<Value, TypeError> {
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

/// Channel `c` at `(dy, dx)` in its patch becomes channel `(c · patch + dy) · patch + dx`.
fn patchify(b: &mut Builder, z: Value, patch: usize) -> Result<Value, TypeError> {
    let shape = b.graph.shape(z);
    let batch = shape[0];
    let channels = shape[1];
    let rows = shape[2] / patch;
    let columns = shape[3] / patch;
    let split = Op::Reshape { shape: vec![batch, channels, rows, patch, columns, patch] };
    let z = b.op("patches.split", split, &[z])?;
    let z = b.op("patches.gathered", Op::Transpose { perm: vec![0, 1, 3, 5, 2, 4] }, &[z])?;
    b.op("patches", Op::Reshape { shape: vec![batch, channels * patch * patch, rows, columns] }, &[z])
}
