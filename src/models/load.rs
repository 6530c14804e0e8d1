//! Puts a model together from what `MODEL` and the options give.

use std::path::Path;
use std::rc::Rc;

use diffc_ir::Graph;

use super::component::{self, Component};
use super::networks::Networks;
use super::parts::{Found, Parts};
use super::stage::Instance;
use super::tensors::Tensors;
use super::{Model, Stage, can_paint, family, scheduler, sizes};
use crate::error::{Error, Result};
use crate::source::{self, Description, Part, Source};
use crate::{Options, Report, Weights};

pub(super) fn load(path: &Path, options: &Options) -> Result<Model> {
    let mut source = source::open(path, options)?;
    let weights = match &options.weights {
        Weights::File(path) => Some(source::open_weights(path, &source, options)?),
        _ => None,
    };
    if let Some(graphs) = source.graphs.take() {
        return of_graphs(graphs, source, weights, options);
    }
    // --stage may ask for the autoencoder of a file whose denoiser is foreign.
    source
        .checkpoint
        .iter()
        .filter(|_| options.stages.is_empty())
        .try_for_each(source::Checkpoint::check_is_a_model)?;
    let mut parts = Parts::of(source)?;
    if let Some(file) = parts.file.as_ref().filter(|_| parts.found.is_empty()) {
        return Err(family::unknown(file));
    }
    weights.map_or(Ok(()), |weights| parts.add_weights(weights))?;
    parts.replace(options)?;
    of_parts(parts, options)
}

fn of_parts(mut parts: Parts, options: &Options) -> Result<Model> {
    let mut assumptions = std::mem::take(&mut parts.notes);
    let networks = Networks::read(&mut parts, options, &mut assumptions)?;
    networks.check_fit()?;
    let stages = networks.stages(&mut parts, options, &mut assumptions)?;
    let reason = reason(&parts, &networks);
    let configs =
        parts.found.iter().filter_map(|(&part, found)| Some((part, found.config.clone()?))).collect();
    let mut description = Description { parts: configs, pipeline: parts.pipeline, ..Description::default() };
    // It may be assumed from the UNet's file, and counts only if the stages paint.
    let mut about_scheduler = Vec::new();
    let mut scheduler = match (parts.scheduler, &networks.conditional, parts.found.get(&Part::Unet)) {
        (Some(config), ..) => config,
        (None, Some((_, lineage)), Some(unet)) => {
            scheduler::published(unet, *lineage, options.prediction, &mut about_scheduler)?
        }
        (None, ..) => scheduler::assumed(options.prediction, &mut about_scheduler),
    };
    if let Some(unet) = parts.found.get(&Part::Unet) {
        scheduler::follow_markers(&mut scheduler, unet, options.prediction, &mut about_scheduler)?;
    }

    let components = parts.found.into_iter().zip(stages.into_values());
    let components =
        components.map(|((part, found), stages)| Component { name: part.key().into(), found, stages });
    let mut model = settle(networks.class(), reason, components.collect(), assumptions, options)?;
    if networks.conditional.is_some() || !networks.text.is_empty() {
        model.cannot_paint = networks.obstacle(&model.stages.iter().map(Stage::name).collect::<Vec<_>>());
    }
    let pipeline = networks.pipeline(description.pipeline.clone())?.filter(|_| model.cannot_paint.is_none());
    if pipeline.is_some() || !parts.is_latent && model.paints_pixels() {
        let mut sampling =
            scheduler::sampling(&scheduler, options.prediction, pipeline.is_some(), &mut about_scheduler)?;
        if let Some(pipeline) = pipeline {
            (sampling.text, sampling.latents, model.tables) =
                (Some(pipeline.text), Some(pipeline.latents), pipeline.tables);
        }
        if options.prediction.is_some() {
            scheduler.set("prediction_type", serde_json::json!(sampling.prediction));
        }
        (model.sampling, description.scheduler) = (Some(sampling), Some(scheduler));
        model.report.assumptions.append(&mut about_scheduler);
    }
    model.vocabularies = networks.text.into_iter().map(|clip| (clip.part, clip.vocabulary)).collect();
    model.description = Some(description.to_json());
    Ok(model)
}

/// Why the model is taken for its architecture.
fn reason(parts: &Parts, networks: &Networks) -> String {
    let mut reasons: Vec<String> = Vec::new();
    for (part, found) in &parts.found {
        let whose =
            if parts.found.len() > 1 { format!("`{}`'s", part.key()) } else { "that architecture's".into() };
        reasons.extend(match (&found.own, &found.config) {
            (Some(own), _) if found.is_inferred => {
                Some(format!("the tensors are {whose}, under {}", own.naming.describe()))
            }
            (_, config) => config.as_ref().map(|config| format!("{} says so", config.origin())),
        });
    }
    reasons.extend(networks.conditional.as_ref().map(|(_, lineage)| format!("it is {}", lineage.describe())));
    reasons.join(";\n  and ")
}

fn of_graphs(
    graphs: Vec<Graph>,
    source: Source,
    weights: Option<Source>,
    options: &Options,
) -> Result<Model> {
    sizes::check_fixed(&graphs, &options.sizes)?;
    if let Some((part, _)) = options.replacements().next() {
        return Err(Error::Options(format!("a graph has no parts to replace; leave out {}", part.flag())));
    }
    let (mut scheduler, mut is_latent, mut file) =
        (source.description.scheduler, source.description.is_latent, None);
    if let Some(Source { description, checkpoint, .. }) = weights {
        (scheduler, is_latent) = (scheduler.or(description.scheduler), is_latent || description.is_latent);
        file = checkpoint.map(Rc::new);
    }
    let component = |graph: Graph| {
        let given = file.as_ref().map(|file| named_for(&graph, file).map(Rc::new)).transpose()?;
        let (name, picture) = (graph.stage().into(), sizes::picture_size(&graph));
        let stages = vec![Stage::new(vec![Instance::new(graph, picture)], [])];
        Ok(Component { name, found: Found { given, ..Found::new(None, None, None) }, stages })
    };
    let components = graphs.into_iter().map(component).collect::<Result<_>>()?;
    let mut model =
        settle("graph", "the file is in the IR's text form".into(), components, Vec::new(), options)?;
    if !is_latent && model.paints_pixels() {
        let assumptions = &mut model.report.assumptions;
        let scheduler = scheduler.unwrap_or_else(|| scheduler::assumed(options.prediction, assumptions));
        model.sampling = Some(scheduler::sampling(&scheduler, options.prediction, false, assumptions)?);
    }
    Ok(model)
}

/// A graph from `--dump-ir` has diffusers' names, whatever the names of its weights.
fn named_for(graph: &Graph, file: &Rc<source::Checkpoint>) -> Result<Tensors> {
    if graph.source_tensors().all(|(name, _)| file.has(name)) {
        return Tensors::new(file, None);
    }
    let parts = family::recognise(file)?.into_iter().rev();
    let own = parts.min_by_key(|(part, ..)| !graph.stage().starts_with(part.key()));
    own.map_or_else(|| Tensors::new(file, None), |(_, _, tensors)| Ok(tensors))
}

fn settle(
    architecture: &'static str,
    reason: String,
    components: Vec<Component>,
    mut assumptions: Vec<String>,
    options: &Options,
) -> Result<Model> {
    for note in components.iter().flat_map(Component::files).flat_map(|tensors| &tensors.file.notes) {
        if !assumptions.contains(note) {
            assumptions.push(note.clone());
        }
    }
    let files = || components.iter().filter_map(|own| own.found.tensors());
    let are_ddpms = files().any(|tensors| tensors.naming.reads_moving_averages());
    match options.ema {
        None if are_ddpms => assumptions.push("the weights are the ExponentialMovingAverage copies, which DDPM samples with; --no-ema takes the plain ones".into()),
        Some(true) if !are_ddpms && files().all(|tensors| tensors.file.averages.is_empty()) => {
            return Err(Error::Options("the model has no moving averages beside its weights; leave out --ema".into()));
        }
        _ => {}
    }
    let (stages, unused) = component::settle(components, options, &mut assumptions)?;
    Ok(Model::new(architecture, reason, stages, Report { assumptions, unused, notes: Vec::new() }))
}

impl Model {
    fn paints_pixels(&self) -> bool {
        self.stages.iter().any(|stage| can_paint(&stage.instances[0].graph))
    }
}
