//! The made-up family's denoiser: one block of attention over the context's tokens and the picture's patches.

use diffc_codegen::{Instance, Traits};
use diffc_ir::{Graph, Op, Pointwise, TypeError};

use crate::models::Stage;
use crate::models::networks::Network;
use crate::models::networks::blocks::Builder;
use crate::models::networks::settings::{MAX_CHANNELS, divides, sample_size, within};
use crate::models::sizes::Sizing;
use crate::source::{CLASS_KEY, Config};
use crate::{Result, Size};

pub(super) const NETWORK: Network = Network {
    classes: &["ToyTransformer"],
    model_types: &[],
    telltale_key: Some("toy_width"),
    telltale_tensor: "patches_in.weight",
    // Its files have its own names, which are what a file is read by when no naming is found.
    find: |_| Ok(None),
};

pub(super) const TRANSFORMER: &str = "transformer";
pub(super) const STATE: &str = "patches";
pub(super) const TIME: &str = "level";
pub(super) const CONTEXT: &str = "context";
pub(super) const PREDICTION: &str = "velocity";

/// The side of a patch, in pixels.
pub(super) const PATCH: usize = 2;
const HEADS: usize = 2;

pub(super) struct Transformer {
    pub(super) width: usize,
    size: Option<Size>,
}

impl Sizing for Transformer {
    fn factor(&self) -> u32 {
        PATCH as u32
    }

    fn stated_size(&self) -> Option<Size> {
        self.size
    }

    fn usual_side(&self) -> u32 {
        16
    }

    fn pixels_per_element(&self, _channels: usize) -> Option<u32> {
        None
    }
}

impl Transformer {
    pub(super) fn from_config(mut config: Config) -> Result<Self> {
        let width = config.take("toy_width", 16)?;
        let size = sample_size(&mut config)?;
        config.ignore(&[CLASS_KEY]);
        config.finish()?;
        within("toy_width", width, MAX_CHANNELS).map_err(|problem| config.refuse(problem))?;
        divides("toy_width", HEADS, width).map_err(|problem| config.refuse(problem))?;
        Ok(Self { width, size })
    }

    /// Each size at batch 1, and at batch 2 for guidance.
    pub(super) fn stage(&self, sizes: &[Size], context_tokens: usize) -> Result<Stage> {
        let mut instances = Vec::new();
        for &size in sizes {
            for batch in [1, 2] {
                let instance = Instance::new(self.build(size, batch, context_tokens)?, Some((size.width, size.height)));
                instances.push(Instance { is_guided: batch == 2, ..instance });
            }
        }
        let traits = Traits { fits_f16: true, runs_every_step: true, ..Traits::default() };
        Ok(Stage { traits, ..Stage::new(instances, []) })
    }

    fn build(&self, size: Size, batch: usize, context_tokens: usize) -> Result<Graph, TypeError> {
        let tokens = size.width as usize / PATCH * (size.height as usize / PATCH);
        let channels = 3 * PATCH * PATCH;
        let mut b = Builder::new(TRANSFORMER);
        let patches = b.input(STATE, &[batch, tokens, channels])?;
        let time = b.input(TIME, &[1])?;
        let context = b.fixed_input(CONTEXT, &[batch, context_tokens, self.width])?;

        let time = b.op("time", Op::TimestepEmbedding { width: self.width, cos_first: true, shift: 0.0 }, &[time])?;
        let time = b.op("time.token", Op::Reshape { shape: vec![1, 1, self.width] }, &[time])?;
        let x = b.linear("patches_in", patches, self.width)?;
        let x = b.add("timed", x, time)?;

        let all = b.op("all", Op::Concat { axis: 1 }, &[context, x])?;
        let queries = b.linear("to_q", x, self.width)?;
        let keys = b.linear("to_k", all, self.width)?;
        let values = b.linear("to_v", all, self.width)?;
        let attended = b.attend("attention", &[queries, keys, values], HEADS, false)?;
        let x = b.add("mixed", attended, x)?;
        let x = b.pointwise("activation", Pointwise::Gelu, &[x])?;
        let velocity = b.linear("patches_out", x, channels)?;
        b.graph.add_output(PREDICTION, velocity);
        Ok(b.graph)
    }
}
