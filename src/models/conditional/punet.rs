//! Where sharktank's SDXL UNet, "punet", departs from diffusers'. Both departures are kept in the
//! config, under keys of diffc's own, so that a description holds them.

use diffc_ir::{Op, Pointwise, Value};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::models::blocks::{Builder, Built};
use crate::source::Config;
use crate::{Error, Result};

/// `freq_shift` for the timestep alone. SDXL's time ids keep the config's.
pub(super) const TIMESTEP_SHIFT: &str = "timestep_freq_shift";
pub(super) const ENTRY: &str = "guided_entry";

pub(in crate::models) fn set_divisor(
    config: &mut Config,
    divisor: Option<u32>,
    is_punet: bool,
    assumptions: &mut Vec<String>,
) -> Result<()> {
    match divisor {
        Some(divisor @ (159 | 160)) => config.set(TIMESTEP_SHIFT, (160 - divisor).into()),
        Some(other) => {
            return Err(Error::Options(format!("the timestep divisor is 159 or 160, not {other}")));
        }
        None if is_punet => {
            config.set(TIMESTEP_SHIFT, 1.into());
            assumptions.push(
                "the timestep embedding divides by half its width less one (159 in SDXL), as in sharktank, whose spelling \
                 this is; --timestep-divisor 160 gives diffusers'"
                    .into(),
            );
        }
        None => {}
    }
    Ok(())
}

/// An entry point that takes the conditioning without the prompt and then with it, and gives the
/// guided prediction.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::models) struct Entry {
    pub(super) batch: usize,
    pub(super) tokens: usize,
    pub(in crate::models) pooled_width: usize,
}

impl Entry {
    /// That of a module with six inputs: sample, timestep, context, pooled text, time ids and guidance.
    pub(in crate::models) fn of(inputs: &[Vec<usize>]) -> Option<Self> {
        match inputs.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
            [&[batch, _, _, _], [] | [1], &[both, tokens, _], &[_, pooled_width], [_, _], [] | [1]]
                if both / 2 == batch =>
            {
                Some(Self { batch, tokens, pooled_width })
            }
            _ => None,
        }
    }

    /// In a pipeline, the sampler does the guiding.
    pub(in crate::models) fn settle(entry: Option<Self>, config: &mut Config, is_in_pipeline: bool) {
        if is_in_pipeline {
            config.ignore(&[ENTRY]);
        } else if let Some(entry) = entry {
            config.set(ENTRY, json!(entry));
        }
    }

    /// `u + g · (c − u)`, where `both` is u and then c.
    pub(super) fn guide(self, b: &mut Builder, both: Value, guidance: Value) -> Built {
        let mut half = |name: &str, start| b.op(name, Op::Slice { axis: 0, start, len: self.batch }, &[both]);
        let (without, with) = (half("unconditional", 0)?, half("conditional", self.batch)?);
        let guidance = b.op("guidance", Op::Reshape { shape: vec![1; 4] }, &[guidance])?;
        let negated = b.affine(without, -1.0, 0.0)?;
        let pull = b.add("guidance.direction", negated, with)?;
        let pull = b.pointwise("guidance.pull", Pointwise::Mul, &[pull, guidance])?;
        b.add("guided", pull, without)
    }
}
