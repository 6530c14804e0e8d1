//! diffc's back end. It takes a [`Program`], runs the passes on its graphs, and writes an artifact's
//! shaders, plans and packs into a [`Folder`].
//!
//! The crate knows no model. A stage's name only names its files, and everything that decides precision or
//! variants is in the stage's [`Traits`]. `kernels` writes the WGSL for one node. `emit` calls the kernels
//! for a whole graph, plans its memory, and writes the files.
//!
//! ```no_run
//! # fn example(text: &str, folder: &dyn diffc_codegen::Folder) -> Result<(), Box<dyn std::error::Error>> {
//! use diffc_codegen::{Instance, Platform, Program, Settings, Stage};
//!
//! let graph = diffc_ir::parse(text)?.remove(0);
//! let stage = Stage::new(vec![Instance::new(graph, None)]);
//! let program = Program::new("graph", vec![stage]);
//! let platform = Platform::portable();
//! platform.admit(&program)?;
//! diffc_codegen::compile(&program, &platform, Settings::default(), folder, |_, _, _| {})?;
//! # Ok(())
//! # }
//! ```
//!
//! This crate is a part of the compiler, and its Rust API changes with it.

mod adapters;
mod emit;
mod error;
#[cfg(test)]
mod kernel_tests;
mod kernels;
mod program;

use std::path::Path;

use diffc_ir::{BlockFormat, DType, Graph, Weight};
use diffc_runtime::internal::{MAX_SHARD_BYTES, Manifest};

use self::adapters::Adapting;
pub use self::adapters::{Changes, StageAdapters};
pub use self::emit::{Adapter, Platform, shards, to_json_text, web};
use self::error::Result;
pub use self::error::{Error, Limit};
pub use self::kernels::{Choice, Features, Shape, Tuning, Winners};
pub use self::program::{Instance, Program, Stage, Traits};

/// The choices of a compile that are not the platform's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings<'a> {
    /// How float matrices are stored. With f32, every activation is f32 too.
    pub storage: DType,
    /// The optional passes to leave out.
    pub skip_passes: &'a [String],
    /// The most bytes in any file. Without it, only shards have a limit.
    pub file_bytes: Option<u64>,
}

impl<'a> Settings<'a> {
    /// The most bytes in a shard, and in a bundle of shaders.
    fn shard_bytes(self) -> u64 {
        self.file_bytes.unwrap_or(MAX_SHARD_BYTES).min(MAX_SHARD_BYTES)
    }

    /// What the passes do, for weights whose values are not known.
    pub fn passes(self, platform: &Platform) -> diffc_passes::Options<'a> {
        diffc_passes::Options {
            skip: self.skip_passes,
            storage: self.storage,
            weights: None,
            kept_wide: &[],
            branches: None,
            limits: platform.limits,
        }
    }
}

/// The folder that an artifact is written into. A file's name is relative to it, with at most one `/`.
pub trait Folder {
    /// Where the folder is while it is written. Shards are too large to hold, so they are streamed there.
    fn path(&self) -> &Path;

    /// Writes a whole file, and makes its subfolder if that is missing.
    fn write_file(&self, file: &str, contents: &[u8]) -> Result<(), Error>;

    /// Takes note of a file that was streamed into [`Self::path`].
    fn record_file(&self, file: &str);

    /// Puts the shards of an earlier compile into a stage's subfolder, if it has any with the same values in the
    /// same places, and gives their manifest. `layout` stands for everything about them but the source's values.
    fn adopt_pack(&self, _stage: &str, _layout: &str) -> Result<Option<Manifest>, Error> {
        Ok(None)
    }
}

/// Writes a program's artifact. The platform must have [admitted](Platform::admit) the program.
///
/// `observe` is shown each instance's graph as it arrives, under the name `source`, and then after each pass.
pub fn compile(
    program: &Program,
    platform: &Platform,
    settings: Settings<'_>,
    folder: &dyn Folder,
    mut observe: impl FnMut(&Instance, &str, &Graph),
) -> Result<(), Error> {
    let folder = &emit::Bounded::new(folder, settings.file_bytes);
    let mut written = Vec::new();
    for stage in &program.stages {
        let adapting = Adapting::new(stage, settings.storage);
        let branch = |matrix: &Weight, shape: &[usize]| adapting.branch(matrix, shape);
        let mut passes = diffc_passes::Options {
            weights: stage.weights.as_deref(),
            kept_wide: stage.traits.kept_wide,
            ..settings.passes(platform)
        };
        if stage.traits.is_sensitive && matches!(passes.storage, DType::Blocks(_)) {
            passes.storage = DType::Blocks(BlockFormat::Q8_0);
        }
        let mut optimised = stage.clone();
        let mut unbranched = Vec::new();
        for (source, instance) in stage.instances.iter().zip(&mut optimised.instances) {
            observe(source, "source", &source.graph);
            let branches = (!stage.adapters.is_empty()).then_some(&branch as diffc_passes::Branches<'_>);
            let options = diffc_passes::Options { branches, ..passes };
            instance.graph = diffc_passes::optimize(source.graph.clone(), options, |pass, graph| {
                observe(source, pass, graph);
            })?;
            unbranched.push(match adapting.has_branches() {
                true => diffc_passes::optimize(source.graph.clone(), passes, |_, _| {})?,
                false => instance.graph.clone(),
            });
        }
        written.push(emit::write_stage(folder, &optimised, &unbranched, &adapting, platform, settings)?);
    }
    emit::write_index(folder, program, written, platform, settings.storage)?;
    folder.check_list()
}
