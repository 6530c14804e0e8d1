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
use crate::{Result, Target};

/// One layer's activations, over every step of every picture.
#[derive(Default)]
pub(super) struct Activations {
    /// The largest magnitude in each input channel.
    pub(super) largest: Vec<f32>,
    /// Each input channel's mean square, summed over the runs.
    pub(super) power: Vec<f64>,
    /// Each output channel's mean square, summed over the runs and over the channels.
    pub(super) output_power: f64,
    pub(super) runs: usize,
}

pub(crate) struct Statistics {
    /// The layer of each probed node.
    nodes: Vec<String>,
    layers: BTreeMap<String, Activations>,
}

/// Paints the pictures and measures the denoiser's layers. The model is compiled with probes into `scratch`, and
/// `open` puts that artifact on the device.
pub(crate) fn calibrate(
    mut model: Model,
    pictures: &[Settings],
    target: Target,
    settings: diffc_codegen::Settings<'_>,
    dump_folder: Option<&Path>,
    scratch: Scratch,
    open: impl FnOnce(&Path) -> Result<diffc_runtime::Model>,
) -> Result<Statistics> {
    for picture in pictures {
        model.check(picture)?;
    }
    let platform = build::platform(target)?;
    platform.admit(&model.program())?;
    let mut statistics = add_probes(&mut model)?;
    let artifact = scratch.path().join("probed");
    let destination = Destination::new(&artifact, Contents::Artifact)?;
    Build::start(&model.program(), &model.inputs, destination, dump_folder)?.finish(&platform, settings)?;

    let mut painter = open(&artifact)?;
    let bar = ProgressBar::new(pictures.len() as u64)
        .with_style(bar_style("picture {pos}/{len}"))
        .with_message("calibrating");
    for picture in bar.wrap_iter(pictures.iter()) {
        Tools(&mut painter).generate_probed(picture, &mut |outputs| {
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
        // Every instance has the same layers, so the list from the last one serves for all.
        nodes.clear();
        let old = &instance.graph;
        instance.graph = old.rewrite(|new, value, node| {
            let Some(layer) = Layer::of(old, value) else { return new.add(node) };
            let input = node.args[0];
            let output = new.add(node)?;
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
            let activations = self.layers.entry(layer.clone()).or_default();
            let (_, output_power) = read_probe(&outputs[&format!("after_{number}")]);
            activations.output_power += output_power.iter().map(|&power| f64::from(power)).sum::<f64>();
            // A layer's second node has the same input as its first, so that input is counted once.
            let is_second_node = number > 0 && self.nodes[number - 1] == *layer;
            if !is_second_node {
                activations.record_input(&outputs[&format!("before_{number}")]);
            }
        }
    }

    pub(super) fn of(&self, layer: &str) -> &Activations {
        &self.layers[layer]
    }
}

impl Activations {
    fn record_input(&mut self, probe: &Tensor) {
        let (largest, power) = read_probe(probe);
        self.largest.resize(largest.len(), 0.0);
        self.power.resize(power.len(), 0.0);
        for (so_far, &seen) in self.largest.iter_mut().zip(largest) {
            *so_far = so_far.max(seen);
        }
        for (sum, &seen) in self.power.iter_mut().zip(power) {
            *sum += f64::from(seen);
        }
        self.runs += 1;
    }
}

/// Splits a probe's output into each channel's largest magnitude and each channel's mean square.
fn read_probe(probe: &Tensor) -> (&[f32], &[f32]) {
    let data = probe.data();
    data.split_at(data.len() / 2)
}
