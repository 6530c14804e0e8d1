//! From a program to its artifact on disk. The back end writes the files, and this module gives it a
//! platform and a folder that appears whole or not at all.

use std::path::{Path, PathBuf};

use diffc_codegen::{Adapter, Platform, Program, Settings};
use diffc_runtime::internal::Gpu;

use crate::dump::IrDump;
use crate::files::{Destination, Inputs, SharedPacks, Staging};
use crate::{Result, Target};

/// The platform that a target stands for. The native one opens this machine's adapter.
pub(crate) fn platform(target: Target) -> Result<Platform> {
    if target == Target::Portable {
        return Ok(Platform::portable());
    }
    let gpu = Gpu::open(true)?;
    let merges_equal_loads = gpu.merges_equal_loads();
    Ok(Platform::native(Adapter { kind: gpu.kind, capabilities: gpu.capabilities, merges_equal_loads }))
}

/// A compile whose outputs have been checked.
pub(crate) struct Build<'a> {
    program: &'a Program,
    folder: Staging,
    dump: IrDump,
}

impl<'a> Build<'a> {
    /// No output may replace one of `inputs`. With `dump_folder`, the graphs are written there after each pass.
    pub(crate) fn start(
        program: &'a Program,
        inputs: &[PathBuf],
        destination: Destination,
        dump_folder: Option<&Path>,
    ) -> Result<Self> {
        let dump = IrDump::new(dump_folder, program, inputs, &destination)?;
        let folder = destination.stage(&Inputs::of_files(inputs))?;
        Ok(Self { program, folder, dump })
    }

    /// Takes whole packs from other artifacts where it can, in place of writing them again.
    pub(crate) fn sharing(mut self, packs: SharedPacks) -> Self {
        self.folder.share(packs);
        self
    }

    /// The platform must have [admitted](Platform::admit) the program.
    pub(crate) fn finish(self, platform: &Platform, settings: Settings<'_>) -> Result<()> {
        let Self { program, folder, mut dump } = self;
        let outcome =
            diffc_codegen::compile(program, platform, settings, &folder, |instance, pass, graph| {
                dump.record(instance, pass, graph);
            });
        dump.check()?;
        outcome?;
        folder.publish()
    }
}
