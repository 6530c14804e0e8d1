//! Lets a short trial on the device choose among variants, since features alone do not say which is fastest.
//!
//! For example, many GPUs that have f16 multiply it no faster than f32. There `hardware-half` loses its trial,
//! and goes behind `hardware`.

mod memory;
mod race;

use std::collections::HashMap;
use std::path::PathBuf;

pub use memory::is_trial_record;
use sha2::{Digest, Sha256};

use crate::Error;
use crate::artifact::Artifact;
use crate::format::{INDEX_FILE, TALLY_BYTES, Trial, Variant, hex};
use crate::gpu::Gpu;

/// Far more than any trial takes. They keep a damaged one from filling or hanging the device.
const MAX_BYTES: u64 = 64 << 20;
const MAX_WORKGROUPS: u64 = 65_535;

/// What a trial says of the variants that have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    /// It is the plainest that works, or clearly faster than those that are plainer.
    Fast,
    /// It works, but a plainer one is about as fast.
    Slow,
    /// The driver rejects it, or its result is wrong.
    Broken,
}

/// A trial, with the text of its shader.
struct Entrant<'a> {
    trial: &'a Trial,
    source: String,
}

/// Frees this many bytes of device memory within the budget, and says whether it could.
pub(crate) type MakeRoom<'a> = &'a mut dyn FnMut(u64) -> Result<bool, Error>;

/// The verdicts that a model has reached.
#[derive(Default)]
pub(crate) struct Trials {
    /// One verdict for each entrant, by the [`key`] of them all.
    known: HashMap<String, Vec<Verdict>>,
    /// Where verdicts are kept for later processes.
    pub(crate) folder: Option<PathBuf>,
}

impl Trials {
    /// The variants without those that are broken, and with the slow ones last. At least one is left.
    pub(crate) fn rank<'a>(
        &mut self,
        gpu: &Gpu,
        artifact: &Artifact,
        variants: Vec<&'a Variant>,
        make_room: MakeRoom<'_>,
    ) -> Result<Vec<&'a Variant>, Error> {
        let mut trials: Vec<&Trial> = Vec::new();
        for trial in variants.iter().filter_map(|variant| variant.trial.as_ref()) {
            if trials.iter().all(|earlier| earlier.shader != trial.shader) {
                trials.push(trial);
            }
        }
        if trials.len() < 2 || variants[0].trial.is_none() {
            return Ok(variants);
        }

        let verdicts = self.verdicts(gpu, artifact, &trials, make_room)?;
        let verdict_of = |variant: &Variant| {
            let own = variant.trial.as_ref()?;
            Some(verdicts[trials.iter().position(|trial| trial.shader == own.shader)?])
        };
        let mut ranked = variants.clone();
        ranked.retain(|variant| verdict_of(variant) != Some(Verdict::Broken));
        ranked.sort_by_key(|variant| verdict_of(variant) == Some(Verdict::Slow));
        if ranked.is_empty() {
            // The plainest variant is the one that would run if there were no trials.
            ranked.extend(variants.last());
        }
        Ok(ranked)
    }

    fn verdicts(
        &mut self,
        gpu: &Gpu,
        artifact: &Artifact,
        trials: &[&Trial],
        make_room: MakeRoom<'_>,
    ) -> Result<Vec<Verdict>, Error> {
        let mut entrants = Vec::new();
        for &trial in trials {
            if !is_possible(trial) {
                return Err(Error::damaged(INDEX_FILE, "lists a trial of an impossible size"));
            }
            let source = artifact.shaders(&[&trial.shader], &trial.bundles)?.concat();
            entrants.push(Entrant { trial, source });
        }
        let key = key(gpu, &entrants);
        if let Some(verdicts) = self.known.get(&key) {
            return Ok(verdicts.clone());
        }

        let file = self.folder.as_ref().map(|folder| folder.join(&key));
        let saved = file.as_deref().and_then(memory::read).filter(|saved| saved.len() == entrants.len());
        let verdicts = match saved {
            Some(verdicts) => verdicts,
            None if !make_room(memory_for(trials))? => {
                // Only the plainest is known to work without a trial.
                let mut verdicts = vec![Verdict::Slow; trials.len() - 1];
                verdicts.push(Verdict::Fast);
                return Ok(verdicts);
            }
            None => {
                let verdicts = race::run(gpu, &entrants)?;
                // Where nothing works, the fault may be the device's, and may pass.
                if let Some(file) = file.filter(|_| verdicts.contains(&Verdict::Fast)) {
                    memory::write(&file, &verdicts);
                }
                verdicts
            }
        };
        self.known.insert(key, verdicts.clone());
        Ok(verdicts)
    }
}

/// The most that a race holds: each trial's buffers, and a copy of its result.
fn memory_for(trials: &[&Trial]) -> u64 {
    let mut bytes = TALLY_BYTES;
    for trial in trials {
        let sizes = trial.buffers.iter().chain(trial.buffers.last()).map(|buffer| buffer.bytes);
        bytes += sizes.sum::<u64>() + TALLY_BYTES;
    }
    bytes
}

fn is_possible(trial: &Trial) -> bool {
    let mut bytes = 0u64;
    for buffer in &trial.buffers {
        if buffer.bytes == 0 || !buffer.bytes.is_multiple_of(4) {
            return false;
        }
        bytes = bytes.saturating_add(buffer.bytes);
    }
    let workgroups = trial.workgroups.iter().fold(1u64, |count, &side| count.saturating_mul(side.into()));
    (1..=MAX_BYTES).contains(&bytes) && (1..=MAX_WORKGROUPS).contains(&workgroups)
}

/// A hash of all that the verdicts depend on. It has no file's name, so artifacts share their verdicts.
fn key(gpu: &Gpu, entrants: &[Entrant<'_>]) -> String {
    let mut hasher = Sha256::new();
    hasher.update(format!("{:?}", (&gpu.description, gpu.device.adapter_info().driver, gpu.trusts_shaders)));
    for Entrant { trial, source } in entrants {
        hasher.update(format!("{:?}", (source, trial.workgroups, &trial.buffers, trial.expected)));
    }
    hex(&hasher.finalize()[..16])
}
