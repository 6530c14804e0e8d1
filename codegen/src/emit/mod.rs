//! This module turns optimised graphs into an artifact's files.
//!
//! Each stage gets a folder. `lower` makes a plan for each of its instances and variants, and meanwhile
//! collects the shaders and the weights that those plans use. A stage `net` at one size gives:
//!
//! ```text
//! net/plan-64x64.hardware.json     net/conv3x3_8_to_1x64x64x8_bias.hardware.wgsl
//! net/plan-64x64.software.json     net/conv3x3_8_to_1x64x64x8_bias.software.wgsl
//! net/manifest.json                net/stage-000-<sha256>.bin
//! net/shaders-<sha256>.json
//! ```

mod adapters;
mod bounded;
mod encoding;
mod json;
mod lower;
mod memory;
mod minify;
mod pack;
mod platform;
mod ports;
mod rules;
mod shaders;
pub mod shards;
mod sharing;
mod storage;
mod variants;
pub mod web;

use diffc_ir::{DType, Graph, Op};
use diffc_runtime::internal::{
    self as format, ARTIFACT_FORMAT, ARTIFACT_VERSION, INDEX_FILE, StageSize, text_sha256,
};

pub(crate) use self::bounded::Bounded;
pub use self::json::to_json_text;
use self::pack::Pack;
pub use self::platform::{Adapter, Platform};
use self::shaders::Shaders;
use crate::adapters::Adapting;
use crate::{Folder, Program, Result, Settings, Stage};

/// Writes a stage's folder: a plan for each instance and variant, their shaders, and one pack. The stage's
/// graphs have been through the passes. The pack follows those graphs as they are without side branches, so that adapters
/// leave its shards as they were.
pub(crate) fn write_stage(
    folder: &dyn Folder,
    stage: &Stage,
    unbranched: &[Graph],
    adapting: &Adapting<'_>,
    platform: &Platform,
    settings: Settings<'_>,
) -> Result<format::Stage> {
    let name = stage.name();
    let storage = settings.storage;
    let mut pack = Pack::new(name, settings.shard_bytes());
    // What only a gated plan reads, as a ControlNet's weights are, has shards of its own that other pictures do not fetch.
    let is_gated = |graph: &Graph| graph.gates().iter().any(Option::is_some);
    let (optional, usual): (Vec<&Graph>, Vec<&Graph>) =
        unbranched.iter().partition(|graph| is_gated(graph) && !is_gated(&unbranched[0]));
    usual.iter().for_each(|graph| pack.add_all(graph));
    let first_shards = (!optional.is_empty()).then(|| pack.end_shard());
    optional.iter().for_each(|graph| pack.add_all(graph));
    let mut shaders = Shaders::new(name, settings.shard_bytes());
    let mut sizes = Vec::new();
    for instance in &stage.instances {
        let graph = &instance.graph;
        let variants = variants::write(folder, stage, instance, platform, storage, &mut pack, &mut shaders)?;
        sizes.push(StageSize {
            picture: instance.picture,
            guided: instance.is_guided,
            inputs: ports::inputs(instance),
            outputs: ports::outputs(graph),
            variants,
        });
    }
    shaders.write_files(folder)?;

    let manifest = pack.write(folder, stage.weights.as_deref())?;
    for shard in manifest.all_shards() {
        if let Some(file) = &shard.file {
            folder.record_file(&format!("{name}/{file}"));
        }
    }
    let manifest_file = format!("{name}/manifest.json");
    let manifest_text = to_json_text(&manifest)?;
    folder.write_file(&manifest_file, manifest_text.as_bytes())?;
    Ok(format::Stage {
        name: name.into(),
        internal: stage.is_internal,
        tensors: stage.tensors,
        parameters: stage.parameters,
        inferred: stage.inferred,
        pack: manifest_file,
        pack_sha256: Some(text_sha256(manifest_text.as_bytes())),
        first_shards,
        adapters: adapters::write(folder, name, adapting, &pack, settings.shard_bytes())?,
        sizes,
    })
}

/// Writes the program's other files, the browser's files, and `artifact.json`, which makes the folder an
/// artifact.
pub(crate) fn write_index(
    folder: &dyn Folder,
    program: &Program,
    stages: Vec<format::Stage>,
    platform: &Platform,
    storage: DType,
) -> Result<()> {
    let precision = match storage {
        DType::F32 => "f32",
        DType::F16 => "f16",
        DType::I8 => "int8",
        DType::Blocks(_) => "int4",
    };
    let index = format::Index {
        format: ARTIFACT_FORMAT.into(),
        version: ARTIFACT_VERSION,
        compiler: concat!("diffc ", env!("CARGO_PKG_VERSION")).into(),
        architecture: program.architecture.clone(),
        target: platform.target.into(),
        precision: precision.into(),
        assumptions: program.assumptions.clone(),
        unused: program.unused.clone(),
        stages,
        recipe: program.recipe.clone(),
        cannot_paint: program.cannot_paint.clone(),
    };
    for (file, contents) in &program.files {
        folder.write_file(file, contents)?;
    }
    let mut graphs = program.stages.iter().map(|stage| &stage.instances[0].graph);
    let has_tables = graphs.any(|graph| graph.values().any(|value| graph[value].op == Op::Lookup));
    web::write(folder, &index, has_tables)?;
    folder.write_file(INDEX_FILE, to_json_text(&index)?.as_bytes())
}
