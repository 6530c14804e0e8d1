//! Where sharktank's SDXL UNet, "punet", departs from diffusers'. Its timestep embedding divides by another
//! number, and its entry point does the guiding. Both are kept in the config, under keys of diffc's own, so
//! that a description holds them.

use diffc_codegen::Instance;
use diffc_ir::{Graph, Op, Pointwise, TypeError, Value};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::models::Stage;
use crate::models::networks::blocks::{Builder, Built};
use crate::models::networks::conditional::{
    CONTEXT, ConditionalUnet, Context, GUIDANCE_SCALE, TIMESTEP_SHIFT,
};
use crate::models::networks::settings::within;
use crate::models::networks::unet2d::{PREDICTION, SAMPLE, TIMESTEP, UNET, stage_of};
use crate::models::parts::Found;
use crate::source::Config;
use crate::{Failure, Result, Size};

const ENTRY_KEY: &str = "guided_entry";
const MAX_BATCH: usize = 64;

/// What a UNet's files show of sharktank.
pub(crate) struct Export {
    /// It is a quantised SDXL UNet with no config.
    is_punet: bool,
    /// It is no part of a pipeline, whose sampler would do the guiding.
    is_alone: bool,
    entry: Option<Entry>,
}

impl Export {
    pub(crate) fn of(unet: &Found, is_xl: bool, is_alone: bool) -> Self {
        let listing = unet.tensors.as_ref().filter(|_| is_alone);
        let entry = listing.and_then(|listing| Entry::of(&listing.file.module.input_shapes));
        Self { is_punet: is_xl && unet.config.is_none() && super::is_in(unet), is_alone, entry }
    }

    pub(crate) fn pooled_width(&self) -> Option<usize> {
        self.entry.map(|entry| entry.pooled_width)
    }

    /// Writes the departures into the UNet's config. Returns the config that the network reads, and the entry.
    pub(crate) fn settle(
        &self,
        config: &mut Config,
        divisor: Option<u32>,
        assumptions: &mut Vec<String>,
    ) -> Result<(Config, Option<Entry>)> {
        match divisor {
            Some(divisor @ (159 | 160)) => config.set(TIMESTEP_SHIFT, (160 - divisor).into()),
            Some(other) => {
                let message = format!("the timestep divisor is 159 or 160, not {other}");
                return Err(Failure::options(message).with_setting("timestep_divisor"));
            }
            None if self.is_punet => {
                config.set(TIMESTEP_SHIFT, 1.into());
                assumptions.push(
                    "the timestep embedding divides by half its width less one (159 in SDXL), as in sharktank, whose \
                     spelling this is; the option `timestep_divisor` 160 gives diffusers'"
                        .into(),
                );
            }
            None => {}
        }
        if !self.is_alone {
            config.ignore(&[ENTRY_KEY]);
        } else if let Some(entry) = self.entry {
            config.set(ENTRY_KEY, json!(entry));
        }

        let mut plain = config.clone();
        let entry: Option<Entry> = plain.take(ENTRY_KEY, None)?;
        if let Some(entry) = entry {
            within("batch", entry.batch, MAX_BATCH).map_err(|problem| plain.refuse(problem))?;
        }
        Ok((plain, entry))
    }
}

/// An entry point that takes the conditioning without the prompt and then with it, and gives the guided
/// prediction.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Entry {
    batch: usize,
    tokens: usize,
    pub(crate) pooled_width: usize,
}

impl Entry {
    /// The entry of a module with six inputs: sample, timestep, context, pooled text, time ids and guidance.
    fn of(inputs: &[Vec<usize>]) -> Option<Self> {
        match inputs.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
            [&[batch, _, _, _], [] | [1], &[both, tokens, _], &[_, pooled_width], [_, _], [] | [1]]
                if both / 2 == batch =>
            {
                Some(Self { batch, tokens, pooled_width })
            }
            _ => None,
        }
    }

    pub(crate) fn stage(self, unet: &ConditionalUnet, sizes: &[Size]) -> Result<Stage> {
        let mut instances = Vec::new();
        for &size in sizes {
            let instance = Instance::new(self.build(unet, size)?, Some((size.width, size.height)));
            // A sample of two items has the file names of a guided plan, as it has in every other UNet.
            instances.push(Instance { is_guided: self.batch == 2, ..instance });
        }
        Ok(stage_of(instances))
    }

    fn build(self, unet: &ConditionalUnet, size: Size) -> Result<Graph, TypeError> {
        let mut b = Builder::new(UNET);
        let sample = b.input(SAMPLE, &unet.sample_shape(size, self.batch))?;
        let sample = b.op("sample.twice", Op::Concat { axis: 0 }, &[sample, sample])?;
        let timestep = b.input(TIMESTEP, &[1])?;
        let states = b.fixed_input(CONTEXT, &[2 * self.batch, self.tokens, unet.context_width])?;
        let both = unet.predict(&mut b, sample, timestep, Context { states, length: None })?;
        let guidance = b.fixed_input(GUIDANCE_SCALE, &[1])?;
        let guided = self.guide(&mut b, both, guidance)?;
        b.graph.add_output(PREDICTION, guided);
        Ok(b.graph)
    }

    /// `u + g · (c − u)`, where `both` is u and then c.
    fn guide(self, b: &mut Builder, both: Value, guidance: Value) -> Built {
        let without = b.op("unconditional", Op::Slice { axis: 0, start: 0, len: self.batch }, &[both])?;
        let with = b.op("conditional", Op::Slice { axis: 0, start: self.batch, len: self.batch }, &[both])?;
        let guidance = b.op("guidance", Op::Reshape { shape: vec![1; 4] }, &[guidance])?;
        let negated = b.affine(without, -1.0, 0.0)?;
        let pull = b.add("guidance.direction", negated, with)?;
        let pull = b.pointwise("guidance.pull", Pointwise::Mul, &[pull, guidance])?;
        b.add("guided", pull, without)
    }
}
