//! From a model's graphs to its artifact.

use crate::dump::IrDump;
use crate::emit::{self, Destination, Platform};
use crate::models::Model;
use crate::{Options, Result};

pub(crate) fn build(
    model: &Model,
    platform: &Platform,
    destination: Destination,
    options: &Options,
) -> Result<()> {
    let mut dump = IrDump::new(options.dump_ir.as_deref());
    let folder = destination.stage()?;
    model
        .stages
        .iter()
        .flat_map(|stage| &stage.instances)
        .try_for_each(|instance| platform.admit(&instance.graph))?;

    let mut stages = Vec::new();
    for stage in &model.stages {
        let passes = diffc_passes::Options { weights: stage.weights(), ..options.passes(platform.limits) };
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
