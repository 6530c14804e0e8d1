//! What each layer reads and gives, measured on the device while the model paints.

use std::collections::BTreeMap;
use std::path::Path;

use diffc_ir::{Node, Op};
use diffc_runtime::internal::Tools;
use diffc_runtime::{Settings, Tensor};
use indicatif::ProgressBar;

use crate::build::{self, Build};
use crate::files::{Contents, Destination, Scratch};
use crate::models::{Layer, Model};
use crate::progress::bar_style;
use crate::{Options, Result};

/// One layer's activations, over every step of every picture.
#[derive(Default)]
pub(super) struct Activations {
    /// For each input channel.
    pub(super) largest: Vec<f32>,
    /// Each input channel's mean square, summed over the runs.
    pub(super) power: Vec<f64>,
    /// Likewise, and summed over the output channels.
    pub(super) output_power: f64,
    pub(super) runs: usize,
}

pub(crate) struct Statistics {
    /// The layer of each probed node.
    nodes: Vec<String>,
    layers: BTreeMap<String, Activations>,
}

/// Paints the pictures, from an artifact that lies in `scratch` meanwhile and that `open` puts on the device.
pub(crate) fn calibrate(
    mut model: Model,
    pictures: &[Settings],
    options: &Options,
    scratch: Scratch,
    open: impl FnOnce(&Path) -> Result<diffc_runtime::Model>,
) -> Result<Statistics> {
    pictures.iter().try_for_each(|settings| model.check(settings))?;
    let platform = build::platform(options.target)?;
    platform.admit(&model.program())?;
    let mut statistics = add_probes(&mut model)?;
    let artifact = scratch.path().join("probed");
    let destination = Destination::new(&artifact, Contents::Artifact)?;
    Build::start(&model.program(), &model.inputs, destination, options.dump_ir.as_deref())?
        .finish(&platform, options.codegen())?;

    let mut painter = open(&artifact)?;
    let bar = ProgressBar::new(pictures.len() as u64)
        .with_style(bar_style("picture {pos}/{len}"))
        .with_message("calibrating");
    for settings in bar.wrap_iter(pictures.iter()) {
        Tools(&mut painter).generate_probed(settings, &mut |outputs| {
            statistics.record(&outputs);
            bar.tick();
        })?;
    }
    bar.finish_and_clear();
    Ok(statistics)
}

/// Gives the denoiser two more outputs for each layer's node: the magnitudes before and after it.
fn add_probes(model: &mut Model) -> Result<Statistics> {
    let mut nodes = Vec::new();
    let name = super::denoiser(model)?.name().to_owned();
    let denoisers = model.stages.iter_mut().filter(|stage| stage.name() == name);
    for instance in denoisers.flat_map(|stage| &mut stage.instances) {
        nodes.clear();
        let old = &instance.graph;
        instance.graph = old.rewrite(|new, value, node| {
            let Some(layer) = Layer::of(old, value) else { return new.add(node) };
            let (input, output) = (node.args[0], new.add(node)?);
            for (side, value) in [("before", input), ("after", output)] {
                let value = layer.channels_last(new, value)?;
                let probe = new.add(Node::new(format!("{}.{side}", layer.name), Op::Magnitudes, [value]))?;
                new.add_output(format!("{side}_{}", nodes.len()), probe);
            }
            nodes.push(layer.name.to_owned());
            Ok(output)
        })?;
    }
    Ok(Statistics { nodes, layers: BTreeMap::new() })
}

impl Statistics {
    /// Takes in one step's outputs.
    fn record(&mut self, outputs: &BTreeMap<String, Tensor>) {
        for (number, layer) in self.nodes.iter().enumerate() {
            let halves = |side: &str| {
                let data = outputs[&format!("{side}_{number}")].data();
                data.split_at(data.len() / 2)
            };
            let own = self.layers.entry(layer.clone()).or_default();
            own.output_power += halves("after").1.iter().map(|&power| f64::from(power)).sum::<f64>();
            // A layer's second node reads what its first did.
            if number > 0 && self.nodes[number - 1] == *layer {
                continue;
            }
            let (largest, power) = halves("before");
            own.largest.resize(largest.len(), 0.0);
            own.power.resize(power.len(), 0.0);
            own.largest.iter_mut().zip(largest).for_each(|(own, &seen)| *own = own.max(seen));
            own.power.iter_mut().zip(power).for_each(|(own, &seen)| *own += f64::from(seen));
            own.runs += 1;
        }
    }

    pub(super) fn of(&self, layer: &str) -> &Activations {
        &self.layers[layer]
    }
}
