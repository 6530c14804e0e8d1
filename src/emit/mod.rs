//! From optimised graphs to an artifact's files.

mod convert;
mod json;
mod lower;
mod memory;
mod pack;
mod platform;
mod ports;
mod rules;
mod shaders;
mod shards;
mod sharing;
mod storage;
pub(crate) mod web;

use std::collections::VecDeque;

use diffc_runtime::internal::legacy::DENOISER;
use diffc_runtime::internal::{
    self as format, ARTIFACT_FORMAT, ARTIFACT_VERSION, INDEX_FILE, StageSize, Variant,
};

pub(crate) use self::convert::{safetensors_header, to_safetensors, to_trellis_pack};
pub(crate) use self::json::to_text as to_json_text;
use self::lower::Role;
use self::pack::Pack;
pub(crate) use self::platform::Platform;
use self::shaders::Shaders;
use crate::files::Staging;
use crate::models::{Instance, Model, Stage};
use crate::{Options, Precision, Result};

/// Writes a stage's folder: a plan for each instance and variant, their shaders, and one pack.
pub(crate) fn stage(
    folder: &Staging,
    model: &Model,
    stage: &Stage,
    instances: &[Instance],
    platform: &Platform,
    options: &Options,
) -> Result<format::Stage> {
    let name = stage.name();
    let (mut pack, mut shaders) = (Pack::default(), Shaders::new(name));
    let mut sizes = Vec::new();
    let role = Role {
        samples: name == DENOISER && model.sampling.is_some(),
        narrows: name == DENOISER && options.precision != Precision::F32,
    };
    for instance in instances {
        let mut variants = Vec::new();
        let mut tunings = VecDeque::from(platform.variants(&instance.graph));
        while let Some(tuning) = tunings.pop_front() {
            let (plan, needs) =
                lower::plan(&instance.graph, role, &tuning, platform, &mut pack, &mut shaders)?;
            let file = format!("{name}/plan{}.{}.json", instance.suffix(), tuning.name());
            folder.write(&file, json::to_text(&plan)?)?;
            // Where memory is short, the loader falls back on the pack's own layout.
            if !plan.derived.is_empty() && tuning.has_lean_twin {
                tunings.push_back(tuning.lean());
            }
            variants.push(Variant { name: tuning.name(), tuned_for: tuning.kind, needs, plan: file });
        }
        sizes.push(StageSize {
            picture: instance.picture.map(|size| (size.width, size.height)),
            guided: false,
            inputs: ports::inputs(instance),
            outputs: ports::outputs(&instance.graph),
            variants,
        });
    }
    for (file, source) in shaders.files() {
        folder.write(file, source)?;
    }

    let manifest = pack.write(folder, name, stage.weights())?;
    for shard in &manifest.shards {
        if let (Some(file), Some(sha256)) = (&shard.file, &shard.sha256) {
            folder.add_to_list(&format!("{name}/{file}"), sha256);
        }
    }
    let pack = format!("{name}/manifest.json");
    folder.write(&pack, json::to_text(&manifest)?)?;
    let (tensors, parameters) = stage.counts();
    Ok(format::Stage {
        name: name.into(),
        internal: false,
        tensors,
        parameters,
        inferred: stage.inferred,
        pack,
        sizes,
    })
}

/// Writes the tokenizers' tables, the browser's files, and `artifact.json`, which makes the folder an artifact.
pub(crate) fn index(
    folder: &Staging,
    model: &Model,
    stages: Vec<format::Stage>,
    options: &Options,
) -> Result<()> {
    let index = format::Index {
        format: ARTIFACT_FORMAT.into(),
        version: ARTIFACT_VERSION,
        compiler: concat!("diffc ", env!("CARGO_PKG_VERSION")).into(),
        architecture: model.architecture.into(),
        target: options.target.name().into(),
        precision: options.precision.name().into(),
        assumptions: model.report.assumptions.clone(),
        unused: model.report.unused.clone(),
        stages,
        recipe: None,
        cannot_paint: model.cannot_paint.clone(),
    };
    let index =
        format::legacy::upgrade(format::legacy::Index { shared: index, sampling: model.sampling.clone() });
    model.tables.iter().try_for_each(|(file, table)| folder.write(file, table))?;
    web::write(folder, &index)?;
    folder.write(INDEX_FILE, json::to_text(&index)?)
}
