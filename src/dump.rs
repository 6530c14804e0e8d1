//! `--dump-ir`: the graph as built and after each pass, in files that compile as models.

use std::fs;
use std::path::{Path, PathBuf};

use diffc_codegen::{Instance, Program};
use diffc_ir::Graph;

use crate::error::{Failure, IoContext, Result};
use crate::files::{Destination, Inputs, Place, Scratch};

#[derive(Default)]
pub(crate) struct IrDump {
    /// Without a folder, nothing is written.
    folder: Option<PathBuf>,
    inputs: Inputs,
    /// How many files the current instance has so far.
    written: usize,
    failure: Option<Failure>,
}

/// Starts the names of an instance's files.
fn stem(instance: &Instance) -> String {
    format!("{}{}-", instance.graph.stage(), instance.suffix())
}

impl IrDump {
    /// Fails if a file that the dump could replace is read-only or an input.
    pub(crate) fn new(
        folder: Option<&Path>,
        program: &Program,
        inputs: &[PathBuf],
        artifact: &Destination,
    ) -> Result<Self> {
        let Some(folder) = folder else { return Ok(Self::default()) };
        if artifact.holds(folder) {
            return Err(Failure::output(format!(
                "{folder:?} is inside the output; give the option `dump_ir` a folder of its own"
            )));
        }
        fs::create_dir_all(folder).writing(folder)?;
        // Only a real write shows that the folder can be written to.
        Scratch::inside(folder)?;
        let inputs = Inputs::of_files(inputs);
        let stems: Vec<String> = program.stages.iter().flat_map(|stage| &stage.instances).map(stem).collect();
        for entry in folder.read_dir().reading(folder)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_numbered = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
            if name.ends_with(".ir")
                && stems.iter().any(|stem| name.strip_prefix(stem).is_some_and(is_numbered))
            {
                Place::new(&entry.path())?.apart_from(&inputs)?;
            }
        }
        Ok(Self { folder: Some(folder.into()), inputs, ..Self::default() })
    }

    /// Writes an instance's graph as it is after a pass. The pass `source` starts a new instance.
    pub(crate) fn record(&mut self, instance: &Instance, pass: &str, graph: &Graph) {
        let Some(folder) = &self.folder else { return };
        if self.failure.is_some() {
            return;
        }
        if pass == "source" {
            self.written = 0;
        }
        let path = folder.join(format!("{}{}-{pass}.ir", stem(instance), self.written));
        let write = || Place::new(&path)?.apart_from(&self.inputs)?.write(diffc_ir::print([graph]));
        self.failure = write().err();
        self.written += 1;
    }

    /// Fails if a file could not be written.
    pub(crate) fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
