//! From a source to graphs: one file per architecture, built from shared blocks.

mod blocks;
mod fit;
mod naming;
mod scheduler;
mod unet2d;

use std::collections::BTreeMap;
use std::path::Path;

use diffc_ir::{Graph, SeededWeights};
use diffc_passes::OPTIONAL_PASSES;
use diffc_runtime::internal::{DENOISER, PREDICTION, SAMPLE, Sampling, TIMESTEP};
use sha2::{Digest, Sha256};

use self::naming::Naming;
use crate::error::{Error, Result};
use crate::source::{self, Checkpoint, Source, Structure};
use crate::{Options, Report, Size, Weights};

/// A model ready for the passes, with weights that are known to fit it.
pub(crate) struct Model {
    pub(crate) architecture: &'static str,
    pub(crate) stages: Vec<Stage>,
    pub(crate) sampling: Option<Sampling>,
    pub(crate) report: Report,
    values: Values,
}

pub(crate) struct Stage {
    /// One for each size, and at least one.
    pub(crate) graphs: Vec<Graph>,
}

enum Values {
    None,
    Seeded(SeededWeights),
    Checkpoint(Checkpoint),
}

impl Model {
    pub(crate) fn load(model: &Path, options: &Options) -> Result<Self> {
        if let Some(name) = options.skip_passes.iter().find(|name| !OPTIONAL_PASSES.contains(&name.as_str()))
        {
            return Err(Error::Options(format!(
                "{name:?} is not a pass that can be left out; those are: {}",
                OPTIONAL_PASSES.join(", ")
            )));
        }
        let Source { structure, checkpoint: own } = source::open(model, options)?;
        let given =
            if let Weights::File(path) = &options.weights { Some(source::open_weights(path)?) } else { None };
        let checkpoint = given.as_ref().or(own.as_ref());

        let mut assumptions = Vec::new();
        let (architecture, mut stages, scheduler, unused) = match structure {
            Structure::Described(description) => {
                let config = match (description.unet, own.as_ref()) {
                    (Some(config), _) => config,
                    (None, Some(own)) => unet2d::infer(own, &mut assumptions)?,
                    (None, None) => {
                        return Err(Error::Internal("a source has neither a config nor a checkpoint".into()));
                    }
                };
                let (unet, naming) = (unet2d::Unet::from_config(config)?, Naming::of(checkpoint));
                let graphs = unet
                    .sizes(&options.sizes, &mut assumptions)?
                    .into_iter()
                    .map(|size| unet.build(size, &naming));
                let stages = vec![Stage { graphs: graphs.collect::<Result<_>>()? }];
                let unused = fit::unused_tensors(&stages, checkpoint)?;
                unet2d::check_leftovers(&unused, &naming)?;
                (unet2d::CLASS, stages, description.scheduler, unused)
            }
            Structure::Graphs(graphs) => {
                check_fixed_size(&graphs, &options.sizes)?;
                let stages: Vec<Stage> =
                    graphs.into_iter().map(|graph| Stage { graphs: vec![graph] }).collect();
                let unused = fit::unused_tensors(&stages, checkpoint)?;
                ("graph", stages, None, unused)
            }
        };
        keep_stages(&mut stages, &options.stages)?;

        let paints = stages.iter().any(|stage| can_paint(&stage.graphs[0]));
        let sampling = paints
            .then(|| scheduler::sampling(scheduler, options.prediction, &mut assumptions))
            .transpose()?;
        let values = match (&options.weights, given.or(own)) {
            (&Weights::Random(seed), _) => Values::Seeded(SeededWeights(seed)),
            (_, Some(checkpoint)) => Values::Checkpoint(checkpoint),
            (_, None) => Values::None,
        };
        Ok(Self { architecture, stages, sampling, report: Report { assumptions, unused }, values })
    }

    pub(crate) fn weights(&self) -> Option<&dyn diffc_ir::Weights> {
        match &self.values {
            Values::None => None,
            Values::Seeded(weights) => Some(weights),
            Values::Checkpoint(checkpoint) => Some(checkpoint),
        }
    }

    /// Whether the model reads tensors that it has no values for.
    pub(crate) fn lacks_weights(&self) -> bool {
        self.weights().is_none()
            && self.stages.iter().any(|stage| stage.graphs[0].source_tensors().next().is_some())
    }

    /// Feeds a hash everything about the model that its artifact depends on.
    pub(crate) fn hash_into(&self, hasher: &mut Sha256) {
        hasher.update(diffc_ir::print(self.stages.iter().flat_map(|stage| &stage.graphs)));
        hasher.update(format!("{:?}", (self.architecture, &self.sampling, &self.report)));
        match &self.values {
            Values::None => {}
            Values::Seeded(weights) => hasher.update(format!("{weights:?}")),
            Values::Checkpoint(checkpoint) => checkpoint.hash_into(hasher),
        }
    }
}

impl Stage {
    pub(crate) fn name(&self) -> &str {
        self.graphs[0].stage()
    }

    /// How many of the source's tensors the stage reads, and how many parameters they hold.
    pub(crate) fn counts(&self) -> (u64, u64) {
        let tensors: BTreeMap<&str, &[usize]> = self.graphs[0].source_tensors().collect();
        (tensors.len() as u64, tensors.values().map(|shape| shape.iter().product::<usize>() as u64).sum())
    }
}

/// Whether the graph is a denoiser of pictures that needs no other input.
pub(crate) fn can_paint(graph: &Graph) -> bool {
    let varying = graph.inputs().filter(|&(_, value)| !graph.is_invariant(value));
    let inputs: BTreeMap<&str, &[usize]> = varying.map(|(name, value)| (name, graph.shape(value))).collect();
    let prediction =
        graph.outputs().find(|&(name, _)| name == PREDICTION).map(|(_, value)| graph.shape(value));
    graph.stage() == DENOISER
        && graph.inputs().count() == 2
        && matches!(inputs.get(TIMESTEP), Some([1]))
        && matches!(prediction, Some([1, 1..=4, _, _]))
        && prediction == inputs.get(SAMPLE).copied()
}

pub(crate) fn picture_size(graph: &Graph) -> Option<Size> {
    match graph.shape(graph.inputs().find(|&(name, _)| name == SAMPLE)?.1) {
        &[_, _, height, width] => Some(Size { width: width as u32, height: height as u32 }),
        _ => None,
    }
}

/// What tells the files of one size from another's: `-32x32`, or nothing for a graph without a size.
pub(crate) fn size_suffix(graph: &Graph) -> String {
    picture_size(graph).map(|size| format!("-{size}")).unwrap_or_default()
}

fn check_fixed_size(graphs: &[Graph], sizes: &[Size]) -> Result<()> {
    match sizes.iter().find(|&&size| graphs.iter().all(|graph| picture_size(graph) != Some(size))) {
        Some(size) => Err(Error::Options(format!(
            "a graph's shapes are fixed in its text, and they are not {size}; leave out --size"
        ))),
        None => Ok(()),
    }
}

fn keep_stages(stages: &mut Vec<Stage>, wanted: &[String]) -> Result<()> {
    let names: Vec<&str> = stages.iter().map(Stage::name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(Error::Options(format!(
            "the model has no stage {unknown:?}; it has: {}",
            names.join(", ")
        )));
    }
    stages.retain(|stage| wanted.is_empty() || wanted.iter().any(|name| name == stage.name()));
    Ok(())
}
