//! From optimised graphs to an artifact's files.

mod convert;
mod destination;
mod json;
mod lower;
mod memory;
mod pack;
mod platform;
mod shaders;
mod shards;

use diffc_ir::{Graph, Op, Value};
use diffc_runtime::internal::{
    self as format, ARTIFACT_FORMAT, ARTIFACT_VERSION, INDEX_FILE, Port, StageSize, Variant,
};

pub(crate) use self::convert::{to_safetensors, to_trellis_pack};
pub(crate) use self::destination::{Contents, Destination, Staging};
pub(crate) use self::json::to_text as to_json_text;
use self::pack::Pack;
pub(crate) use self::platform::Platform;
use self::shaders::Shaders;
use crate::models::{Model, Stage, size_suffix};
use crate::{Options, Result};

/// Writes a stage's folder: a plan for each graph and variant, their shaders, and one pack.
pub(crate) fn stage(
    folder: &Staging,
    model: &Model,
    stage: &Stage,
    graphs: &[Graph],
    platform: &Platform,
) -> Result<format::Stage> {
    let name = stage.name();
    let (mut pack, mut shaders) = (Pack::default(), Shaders::new(name));
    let mut sizes = Vec::new();
    for graph in graphs {
        let mut variants = Vec::new();
        for tuning in &platform.tunings {
            let (plan, needs) = lower::plan(graph, tuning, platform, &mut pack, &mut shaders)?;
            let file = format!("{name}/plan{}.{}.json", size_suffix(graph), tuning.name);
            folder.write(&file, json::to_text(&plan)?)?;
            variants.push(Variant { name: tuning.name.into(), tuned_for: tuning.kind, needs, plan: file });
        }
        let port = |(name, value): (&str, Value)| {
            let optional = matches!(graph[value].op, Op::Input { optional: true, .. });
            Port { name: name.into(), shape: graph.shape(value).to_vec(), optional }
        };
        sizes.push(StageSize {
            inputs: graph.inputs().map(port).collect(),
            outputs: graph.outputs().map(port).collect(),
            variants,
        });
    }
    for (file, source) in shaders.files() {
        folder.write(file, source)?;
    }

    let manifest = pack.write(folder, name, model.weights())?;
    let pack = format!("{name}/manifest.json");
    folder.write(&pack, json::to_text(&manifest)?)?;
    let (tensors, parameters) = stage.counts();
    Ok(format::Stage { name: name.into(), tensors, parameters, inferred: 0, pack, sizes })
}

/// Writes `artifact.json`, which makes the folder an artifact.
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
        sampling: model.sampling.clone(),
    };
    folder.write(INDEX_FILE, json::to_text(&index)?)
}
