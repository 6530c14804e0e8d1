//! Real-ESRGAN's two networks, `RRDBNet` and `SRVGGNetCompact`. Their names and settings are BasicSR's.

mod config;
mod naming;

use diffc_codegen::Traits;
use diffc_ir::{Graph, Op, Pointwise, TypeError, Value, Weight};

pub(crate) use self::config::infer;
use super::Network;
use super::blocks::{Builder, Built, parameter};
use super::unet2d::{PREDICTION, SAMPLE};
use crate::Size;

const DENSE: &str = "RRDBNet";
const COMPACT: &str = "SRVGGNetCompact";

pub(crate) const NETWORK: Network = Network {
    classes: &[DENSE, COMPACT],
    model_types: &[],
    telltale_key: Some("num_feat"),
    telltale_tensor: "conv_first.weight",
    find: naming::find,
};

/// The key of its part, and the name of its stage.
pub(crate) const UPSCALER: &str = "upscaler";

pub(crate) const TRAITS: Traits = Traits {
    fits_f16: true,
    has_large_activations: true,
    runs_every_step: false,
    is_sensitive: true,
    kept_wide: &[],
};

pub(crate) const MODULES: [&str; 8] =
    ["conv_first", "body", "conv_body", "conv_up1", "conv_up2", "conv_up3", "conv_hr", "conv_last"];

/// Both the slope of `RRDBNet`'s leaky ReLU, and the share that it adds of each residual.
const FIFTH: f32 = 0.2;

pub(crate) struct Upscaler {
    in_channels: usize,
    out_channels: usize,
    width: usize,
    /// Its blocks, or its convolutions between the first and the last.
    depth: usize,
    scale: usize,
    /// Only an `RRDBNet` has these.
    dense: Option<Dense>,
}

#[derive(Clone, Copy)]
struct Dense {
    growth: usize,
    /// How many times it doubles a side. Where that is more than its scale, it first packs squares of pixels.
    doublings: usize,
}

impl Upscaler {
    pub(crate) fn class(&self) -> &'static str {
        if self.dense.is_some() { DENSE } else { COMPACT }
    }

    /// What a picture's sides must be multiples of.
    pub(crate) fn factor(&self) -> usize {
        self.dense.map_or(1, |dense| (1 << dense.doublings) / self.scale)
    }

    /// It takes and gives values from 0 to 1.
    pub(crate) fn build(&self, size: Size) -> Result<Graph, TypeError> {
        let mut b = Builder::new(UPSCALER);
        let picture = b.input(SAMPLE, &[1, self.in_channels, size.height as usize, size.width as usize])?;
        let result = match self.dense {
            Some(dense) => self.densely(&mut b, picture, dense)?,
            None => self.compactly(&mut b, picture)?,
        };
        b.graph.add_output(PREDICTION, result);
        Ok(b.graph)
    }

    fn densely(&self, b: &mut Builder, mut x: Value, Dense { growth, doublings }: Dense) -> Built {
        if self.factor() > 1 {
            x = b.pixel_unshuffle("packed", x, self.factor())?;
        }
        let first = b.conv("conv_first", x, self.width, 3)?;
        x = first;
        for block in 0..self.depth {
            let mut h = x;
            for unit in 1..=3 {
                h = dense_unit(b, &format!("body.{block}.rdb{unit}"), h, growth)?;
            }
            h = b.affine(h, FIFTH, 0.0)?;
            x = b.add(format!("body.{block}"), h, x)?;
        }
        x = b.conv("conv_body", x, self.width, 3)?;
        x = b.add("features", x, first)?;
        for number in 1..=doublings {
            x = b.op(format!("doubled.{number}"), Op::Upsample { factors: vec![1, 1, 2, 2] }, &[x])?;
            x = leaky_conv(b, &format!("conv_up{number}"), x, self.width)?;
        }
        x = leaky_conv(b, "conv_hr", x, self.width)?;
        b.conv("conv_last", x, self.out_channels, 3)
    }

    fn compactly(&self, b: &mut Builder, picture: Value) -> Built {
        let mut x = picture;
        for layer in 0..=self.depth {
            x = b.conv(&format!("body.{}", 2 * layer), x, self.width, 3)?;
            let name = format!("body.{}", 2 * layer + 1);
            let slopes = b
                .graph
                .add_weight(parameter(&name, "weight", &[self.width]).reshape(&[1, self.width, 1, 1]))?;
            x = b.pointwise(name, Pointwise::Prelu, &[x, slopes])?;
        }
        x = b.conv(&format!("body.{}", 2 * self.depth + 2), x, self.out_channels * self.scale.pow(2), 3)?;
        x = b.pixel_shuffle("detail", x, self.scale)?;
        let enlarged =
            b.op("enlarged", Op::Upsample { factors: vec![1, 1, self.scale, self.scale] }, &[picture])?;
        b.add("sum", x, enlarged)
    }
}

fn leaky_conv(b: &mut Builder, name: &str, x: Value, width: usize) -> Built {
    let x = b.conv(name, x, width, 3)?;
    let slope = b.constant(&[FIFTH])?;
    b.pointwise(format!("{name}.leaky"), Pointwise::Prelu, &[x, slope])
}

/// Five convolutions, each of which reads the input and the results of all before it.
fn dense_unit(b: &mut Builder, name: &str, x: Value, growth: usize) -> Built {
    let mut parts = vec![x];
    let mut joined = x;
    for number in 1..=4 {
        parts.push(leaky_conv(b, &format!("{name}.conv{number}"), joined, growth)?);
        joined = b.op(format!("{name}.joined.{number}"), Op::Concat { axis: 1 }, &parts)?;
    }
    // The last has no binding left for a factor, so that goes into its weights.
    let last = format!("{name}.conv5");
    let shape = [b.channels(x), b.channels(joined), 3, 3];
    let weight = b.graph.add_weight(Weight::Scale(parameter(&last, "weight", &shape).into(), FIFTH))?;
    let bias = b.graph.add_weight(Weight::Scale(parameter(&last, "bias", &shape[..1]).into(), FIFTH))?;
    let h = b.op(last, Op::Conv2d { stride: 1, pad: [1; 4] }, &[joined, weight, bias])?;
    b.add(name, h, x)
}
