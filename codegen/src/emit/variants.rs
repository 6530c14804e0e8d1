//! This module writes the plans of one instance, and lists them as variants in order of preference.

use std::collections::VecDeque;

use diffc_ir::DType;
use diffc_runtime::internal::{AdapterKind, Trial, TrialBuffer, Variant, text_sha256};

use super::lower::{self, Lowered, Role};
use super::pack::Pack;
use super::shaders::Shaders;
use super::{Platform, sharing, to_json_text};
use crate::kernels::{self, Tuning};
use crate::{Folder, Instance, Result, Stage};

/// Writes a plan for each of the platform's tunings and their twins. Their weights are added to `pack`, and
/// their shaders to `shaders`.
pub(super) fn write(
    folder: &dyn Folder,
    stage: &Stage,
    instance: &Instance,
    platform: &Platform,
    storage: DType,
    pack: &mut Pack,
    shaders: &mut Shaders,
) -> Result<Vec<Variant>> {
    let traits = stage.traits.at(storage);
    let role =
        Role { sampler: stage.sampler.as_ref(), is_guided: instance.is_guided, narrows: traits.fits_f16 };
    let mut tunings = VecDeque::from(platform.variants(&instance.graph, traits));
    let has_trials = tunings.iter().any(Tuning::takes_halves);
    let mut variants = Vec::new();
    let mut wide_twin = None;
    while let Some(tuning) = tunings.pop_front().or_else(|| wide_twin.take()) {
        let Lowered { mut plan, needs, may_overflow } =
            lower::plan(&instance.graph, role, &tuning, platform, pack, shaders)?;
        let file = format!("{}/plan{}.{}.json", stage.name(), instance.suffix(), tuning.name());
        plan.bundles = shaders.write_bundles(folder, &plan.pipelines)?;
        let manifest = pack.draft();
        plan.runs = plan.cut_into_runs(&manifest);
        let streamed_memory = plan.streamed_bytes(&manifest);
        if streamed_memory.is_none() {
            plan.runs.clear();
        }
        let text = to_json_text(&plan)?;
        folder.write_file(&file, text.as_bytes())?;

        let is_for_gpu = tuning.kind == AdapterKind::Hardware;
        // Derived weights take more memory than the pack, so the loader gets a variant without them too.
        if tuning.has_twin && !plan.derived.is_empty() {
            tunings.push_back(tuning.lean());
        }
        // A run that overflows is repeated in a variant that cannot. That is rare, so one serves every adapter.
        if tuning.has_twin && is_for_gpu && may_overflow {
            wide_twin = Some(tuning.wide());
        }
        let is_timed = has_trials && is_for_gpu && tuning.least_narrowed_bytes.is_some();
        variants.push(Variant {
            name: tuning.name(),
            tuned_for: tuning.kind,
            needs,
            plan: file,
            plan_sha256: Some(text_sha256(text.as_bytes())),
            memory: Some(plan.peak_bytes(&manifest)),
            streamed_memory,
            former_names: tuning.former_names(),
            may_overflow,
            trial: if is_timed { Some(trial(folder, &tuning, shaders)?) } else { None },
        });
    }
    Ok(variants)
}

/// A variant's trial, whose shader is added to `shaders`.
fn trial(folder: &dyn Folder, tuning: &Tuning, shaders: &mut Shaders) -> Result<Trial> {
    let trial = kernels::trial(tuning);
    let mut buffers = Vec::new();
    for (binding, fill) in trial.launch.bindings.iter().zip(trial.fills) {
        buffers.push(TrialBuffer { bytes: binding.bytes, fill });
    }
    let (texts, _) = sharing::share(&[trial.launch.kernel], tuning.kind);
    let shader = shaders.add(&texts[0], tuning)?.file;
    let bundles = shaders.write_bundles(folder, std::slice::from_ref(&shader))?;
    Ok(Trial { shader, bundles, workgroups: trial.launch.workgroups, buffers, expected: trial.expected })
}
