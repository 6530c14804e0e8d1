//! Puts a model together from what `MODEL` and the options give.

use std::path::{Path, PathBuf};

use diffc_ir::Graph;

use super::component::{self, Component};
use super::families::{self, graph};
use super::given::{self, Description, Given};
use super::inversion::Inversion;
use super::networks::conditional::controlnet;
use super::parts::{Found, GraphWeights, Parts};
use super::recipe::Painting;
use super::{Choices, Model, Request, Stage, defaults, inversion, lora, naming, preview};
use crate::{Failure, Report, Result, Weights};

const MOST_TOKENS: usize = 1500;

pub(super) fn load(path: &Path, mut request: Request<'_>) -> Result<Model> {
    // A graph reads the tensors of the part that it replaces, so that part is opened with the model.
    let mut graphs = Vec::new();
    request
        .replacements
        .retain(|&(key, path)| given::graphs_in(path).map(|own| graphs.push((key, own))).is_none());
    refuse_for_encoder_graphs(&graphs, &request)?;
    let mut given = given::open_model(path, &request, !graphs.is_empty())?;
    let controlnets = request.controlnets.take().unwrap_or_else(|| controlnets_in(path, &given));
    let lacks_controlnet = controlnets.is_empty() && given.lists_controlnet;
    let weights = match request.weights {
        Weights::File(path) => Some(given::open_weights(path, &given, request.reading)?),
        _ => None,
    };
    request.choices.controlnets = controlnets.len();
    request.choices.inversions = inversion::read_all(request.embeddings, request.reading.downloads)?;
    let inversion_notes: Vec<String> = request.choices.inversions.iter().map(Inversion::note).collect();
    let mut model = match given.graphs.take() {
        Some(own) => {
            let replaced =
                request.replacements.iter().map(|&(key, _)| key).chain(graphs.iter().map(|&(key, _)| key));
            if let Some(key) = replaced.chain(request.preview.map(|_| "preview")).next() {
                let message = format!("a graph has no parts to replace; leave out the option `{key}`");
                return Err(Failure::options(message).with_setting(key));
            }
            // A graph has its own embedding of the timestep.
            request.choices.timestep_divisor = None;
            of_graphs(own, given, weights, &request)?
        }
        None => of_parts(gather(given, weights, graphs, &request)?, &controlnets, &mut request)?,
    };
    refuse_untaken(&request.choices)?;
    model.report.notes = lora::merge(&mut model, &request)?;
    let adapter_notes = lora::attach(&mut model, &request)?;
    model.report.notes.extend(adapter_notes.into_iter().chain(inversion_notes));
    if lacks_controlnet {
        let note =
            "the pipeline's ControlNet is left out; to paint with it, give it as the option `controlnet`";
        model.report.notes.push(note.into());
    }
    defaults::apply(&mut model, request.defaults)?;
    Ok(model)
}

/// The folders in which diffusers has saved a pipeline's ControlNets: `controlnet`, `controlnet_1` and so on.
fn controlnets_in(path: &Path, given: &Given) -> Vec<PathBuf> {
    let name = |number: usize| if number == 0 { "controlnet".into() } else { format!("controlnet_{number}") };
    let folders = (0..).map(|number| path.join(name(number)));
    folders.take_while(|folder| given.description.pipeline.is_some() && folder.is_dir()).collect()
}

/// Fails on an option that changes a text encoder's layers, since a graph's are fixed in its text.
fn refuse_for_encoder_graphs(graphs: &[(&str, Vec<Graph>)], request: &Request<'_>) -> Result<()> {
    let has_graph = graphs.iter().any(|(key, _)| families::is_text_encoder(key));
    for (option, is_given) in
        [("clip_skip", request.choices.clip_skip.is_some()), ("embedding", !request.embeddings.is_empty())]
    {
        if has_graph && is_given {
            let message = format!(
                "the option `{option}` cannot change a text encoder that is a graph; leave it out, and edit the graph"
            );
            return Err(Failure::options(message).with_setting(option));
        }
    }
    Ok(())
}

/// Fails on an option that the model's family had no use for.
fn refuse_untaken(choices: &Choices) -> Result<()> {
    for (option, part, is_left) in [
        ("timestep_divisor", "a conditional UNet", choices.timestep_divisor.is_some()),
        ("clip_skip", "a text encoder of CLIP's", choices.clip_skip.is_some()),
        ("embedding", "a text encoder of CLIP's", !choices.inversions.is_empty()),
        ("controlnet", "the UNet of SD 1, SD 2 or SDXL", choices.controlnets > 0),
        ("reference", "FLUX.2's transformer", !choices.reference_sizes.is_empty()),
        ("max_references", "FLUX.2's transformer", choices.max_references.is_some_and(|most| most > 0)),
    ] {
        if is_left {
            let message =
                format!("the option `{option}` is for {part}, which this model lacks; leave it out");
            return Err(Failure::options(message).with_setting(option));
        }
    }
    Ok(())
}

fn gather(
    given: Given,
    weights: Option<Given>,
    graphs: Vec<(&'static str, Vec<Graph>)>,
    request: &Request<'_>,
) -> Result<Parts> {
    // A user who names stages may want the autoencoder of a file whose denoiser is foreign.
    if let Some(file) = &given.file
        && request.stages.is_empty()
    {
        given::refuse_foreign(file)?;
    }
    let mut parts = Parts::of(given)?;
    if let Some(file) = &parts.file
        && parts.found.is_empty()
    {
        return Err(families::unknown(file));
    }
    let has_own_values =
        parts.found.values().all(|found| found.tensors.as_ref().is_some_and(|own| own.file.has_values()));
    let are_for_graphs = has_own_values && !graphs.is_empty();
    for (option, graphs) in graphs {
        parts.add_graphs(option, graphs)?;
    }
    match weights {
        Some(weights) if are_for_graphs => parts.add_weights_to_graphs(&GraphWeights::of(weights))?,
        Some(weights) => parts.add_weights(weights)?,
        None => {}
    }
    for &(key, path) in &request.replacements {
        parts.replace(key, path, request.reading)?;
    }
    parts.replace_tokenizers(request.tokenizers, request.reading)?;
    Ok(parts)
}

fn of_parts(mut parts: Parts, controlnets: &[PathBuf], request: &mut Request<'_>) -> Result<Model> {
    if let Some(max_tokens) = request.choices.max_tokens.filter(|tokens| !(1..=MOST_TOKENS).contains(tokens))
    {
        let message = format!("the option `max_tokens` must be 1 to {MOST_TOKENS}, not {max_tokens}");
        return Err(Failure::options(message).with_setting("max_tokens").with_limit(MOST_TOKENS as u64));
    }
    let mut assumptions = std::mem::take(&mut parts.notes);
    assumptions.extend(parts.file.as_deref().and_then(given::note_on_spares));
    let family = families::choose(&parts)?;
    let possible_parts = families::possible_parts(&parts);
    if controlnets.len() > controlnet::KEYS.len() {
        let most = controlnet::KEYS.len();
        let message = format!("a model takes at most {most} ControlNets; give the option `controlnet` fewer");
        return Err(Failure::options(message).with_setting("controlnet").with_limit(most as u64));
    }
    for (key, path) in controlnet::KEYS.into_iter().zip(controlnets) {
        parts.add_on(key, path, &controlnet::NETWORK, request.reading)?;
    }
    let pipeline = (family.read)(&mut parts, &mut request.choices, &mut assumptions)?;

    let mut components = Vec::new();
    for (key, mut stages) in pipeline.stages()? {
        let found = &parts.found[key];
        graph::replace(key, &mut stages, &found.graphs)?;
        for (name, found) in &found.graph_values {
            let stages = stages.extract_if(.., |stage| stage.name() == name).collect();
            components.push(Component { name: key.into(), found, stages });
        }
        components.push(Component { name: key.into(), found, stages });
    }
    let (stages, unused) = component::settle(components, request, &mut assumptions)?;
    let mut painting = pipeline.painting(&parts, &stages, &request.choices, &mut assumptions)?;
    if let Some(name) = painting.missing_stage(&stages) {
        painting = Painting::without_stage(name);
    }

    let mut description = Description { pipeline: parts.pipeline.clone(), ..Description::default() };
    for (&key, found) in parts.found.iter().filter(|(key, _)| !controlnet::KEYS.contains(key)) {
        description.parts.extend(found.config.clone().map(|config| (key, config)));
    }
    if let Painting::Possible(method) = &painting {
        description.scheduler = method.scheduler.clone();
    }
    let mut reasons = reasons(&parts);
    reasons.extend(pipeline.reason());
    let report = Report { assumptions, unused, notes: Vec::new() };
    let mut model = Model::new(pipeline.architecture(), reasons.join(";\n  and "), stages, painting, report);
    preview::add(&mut model, &mut parts, request)?;
    let has_graphs = parts.found.values().any(|found| !found.graphs.is_empty());
    Ok(Model {
        description: (!has_graphs).then(|| description.to_json()),
        possible_parts,
        vocabularies: parts.vocabularies,
        ..model
    })
}

/// Why each part is taken for its network.
fn reasons(parts: &Parts) -> Vec<String> {
    let mut reasons = Vec::new();
    for (key, found) in &parts.found {
        if let Some(tensors) = found.tensors.as_ref().filter(|_| found.is_inferred) {
            let whose =
                if parts.found.len() > 1 { format!("`{key}`'s") } else { "that architecture's".into() };
            reasons.push(format!("the tensors are {whose}, under {}", naming::describe(&*tensors.naming)));
        } else if let Some(config) = &found.config {
            reasons.push(format!("{} says so", config.origin()));
        }
    }
    reasons
}

fn of_graphs(
    graphs: Vec<Graph>,
    given: Given,
    weights: Option<Given>,
    request: &Request<'_>,
) -> Result<Model> {
    graph::check_sizes(&graphs, &request.choices.sizes)?;
    // A graph has no parts, but its scheduler comes from where a model's does.
    let mut parts = Parts::of(given)?;
    parts.replace_tokenizers(request.tokenizers, request.reading)?;
    let mut values = GraphWeights::default();
    if let Some(mut weights) = weights {
        parts.scheduler = parts.scheduler.or(weights.description.scheduler.take());
        parts.surroundings.is_latent |= weights.description.surroundings.is_latent;
        values = GraphWeights::of(weights);
    }

    let files = graphs.iter().map(|graph| values.for_graph(graph)).collect::<Result<Vec<Found>>>()?;
    let mut components = Vec::new();
    for (graph, found) in graphs.into_iter().zip(&files) {
        components.push(Component { name: graph.stage().into(), found, stages: vec![graph::stage(graph)?] });
    }
    let mut assumptions = Vec::new();
    let (stages, unused) = component::settle(components, request, &mut assumptions)?;
    let painting = graph::painting(&parts, &stages, &request.choices, &mut assumptions)?;
    let report = Report { assumptions, unused, notes: Vec::new() };
    Ok(Model::new("graph", "the file is in the IR's text form".into(), stages, painting, report))
}

impl Model {
    fn new(
        architecture: &'static str,
        reason: String,
        stages: Vec<Stage>,
        painting: Painting,
        report: Report,
    ) -> Self {
        let mut model = Self {
            architecture,
            reason,
            description: None,
            stages,
            recipe: None,
            cannot_paint: None,
            tables: Default::default(),
            vocabularies: Default::default(),
            possible_parts: families::all_parts().collect(),
            report,
            inputs: Vec::new(),
        };
        match painting {
            Painting::Possible(method) => {
                model.recipe = Some(method.recipe);
                model.tables = method.tables;
                model.stages.extend(method.glue);
            }
            Painting::Impossible(why) => model.cannot_paint = why,
        }
        model
    }
}
