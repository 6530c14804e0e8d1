//! From a model's graphs to its artifact.

use crate::dump::IrDump;
use crate::emit::{self, Platform};
use crate::files::{Destination, Inputs, Staging};
use crate::models::Model;
use crate::{Options, Result};

/// Fails if the model is past a limit of the platform. Callers ask before they spend any work on it.
pub(crate) fn admit(model: &Model, platform: &Platform) -> Result<()> {
    for instance in model.stages.iter().flat_map(|stage| &stage.instances) {
        platform.admit(&instance.graph)?;
    }
    Ok(())
}

/// A compile whose outputs have been checked.
pub(crate) struct Build<'a> {
    model: &'a Model,
    options: &'a Options,
    folder: Staging,
    dump: IrDump,
}

impl<'a> Build<'a> {
    pub(crate) fn start(model: &'a Model, destination: Destination, options: &'a Options) -> Result<Self> {
        let inputs = Inputs::of_files(&model.inputs);
        let dump = IrDump::new(options.dump_ir.as_deref(), model, &destination)?;
        Ok(Self { model, options, folder: destination.stage(&inputs)?, dump })
    }

    /// The model must have been [admitted](admit) to the platform.
    pub(crate) fn finish(self, platform: &Platform) -> Result<()> {
        let Self { model, options, folder, mut dump } = self;
        let mut stages = Vec::new();
        for stage in &model.stages {
            let passes =
                diffc_passes::Options { weights: stage.weights(), ..options.passes(platform.limits) };
            let mut instances = Vec::new();
            for mut instance in stage.instances.iter().cloned() {
                dump.start(&instance);
                instance.graph =
                    diffc_passes::optimize(instance.graph, passes, |pass, graph| dump.record(pass, graph))?;
                dump.check()?;
                instances.push(instance);
            }
            stages.push(emit::stage(&folder, model, stage, &instances, platform, options)?);
        }
        emit::index(&folder, model, stages, options)?;
        folder.publish()
    }
}
