//! Puts a model together from what `MODEL` and `--weights` give.

use std::collections::BTreeSet;
use std::path::Path;

use diffc_ir::{Graph, SeededWeights};
use serde_json::json;

use super::settings::SAMPLE_SIZE;
use super::tensors::Tensors;
use super::{Model, Stage, Values, can_paint, family, fit, scheduler, sizes};
use crate::error::{Error, Result};
use crate::source::{self, Checkpoint, Config, Description, Family, Source};
use crate::{Options, Report, Weights};

/// A model whose stages are built, and not yet checked against its files.
struct Draft {
    architecture: &'static str,
    reason: String,
    stages: Vec<Stage>,
    config: Option<(Family, Config)>,
    /// The tensors of `MODEL`, and whether the config was read off them.
    own: Option<(Tensors, bool)>,
    /// The tensors of `--weights`.
    given: Option<Tensors>,
    assumptions: Vec<String>,
}

pub(super) fn load(path: &Path, options: &Options) -> Result<Model> {
    let Source { graphs, description, checkpoint: own } = source::open(path, options)?;
    let (given, beside) = match &options.weights {
        Weights::File(path) => source::open_weights(path).map(|(file, beside)| (Some(file), beside))?,
        _ => Default::default(),
    };
    let Description { model: config, scheduler, is_latent } = description.or(beside);
    let mut draft = match graphs {
        Some(graphs) => Draft::of_graphs(graphs, given, options)?,
        None => Draft::of_architecture(config, own, given, options)?,
    };
    let unused = draft.check_and_choose_stages(&options.stages)?;
    let Draft { architecture, reason, stages, config, own, given, mut assumptions } = draft;

    let own = own.map(|(tensors, _)| tensors);
    assumptions.extend(own.iter().chain(&given).flat_map(|tensors| tensors.file.notes.clone()));
    let tensors = given.or(own);
    if tensors.as_ref().is_some_and(|tensors| tensors.naming.reads_moving_averages()) {
        assumptions
            .push("the weights are the ExponentialMovingAverage copies, which DDPM samples with".into());
    }
    let paints = !is_latent && stages.iter().any(|stage| can_paint(&stage.graphs[0]));
    let scheduler =
        paints.then(|| scheduler.unwrap_or_else(|| scheduler::assumed(options.prediction, &mut assumptions)));
    Ok(Model {
        architecture,
        reason,
        description: config.map(|(family, config)| Description::to_json(family, &config, scheduler.as_ref())),
        stages,
        sampling: scheduler.map(|config| scheduler::sampling(config, options.prediction)).transpose()?,
        report: Report { assumptions, unused },
        values: match (&options.weights, tensors) {
            (&Weights::Random(seed), _) => Values::Seeded(SeededWeights(seed)),
            (_, Some(tensors)) if tensors.file.has_values() => Values::File(Box::new(tensors)),
            (_, listing) => Values::None { why: listing.and_then(|listing| listing.file.absent) },
        },
    })
}

impl Draft {
    fn new(architecture: &'static str, reason: String) -> Self {
        Self {
            architecture,
            reason,
            stages: Vec::new(),
            config: None,
            own: None,
            given: None,
            assumptions: Vec::new(),
        }
    }

    fn of_graphs(graphs: Vec<Graph>, given: Option<Checkpoint>, options: &Options) -> Result<Self> {
        sizes::check_fixed(&graphs, &options.sizes)?;
        // A graph from `--dump-ir` has diffusers' names, whatever the names of its weights.
        let named = |file: Checkpoint| {
            let is_literal =
                graphs.iter().flat_map(Graph::source_tensors).all(|(name, _)| file.shape(name).is_some());
            let family = if is_literal { None } else { family::recognise(&file)? };
            Tensors::new(file, family)
        };
        let given = given.map(named).transpose()?;
        let stages = graphs.into_iter().map(|graph| Stage { graphs: vec![graph], modules: &[] }).collect();
        Ok(Self { stages, given, ..Self::new("graph", "the file is in the IR's text form".into()) })
    }

    fn of_architecture(
        config: Option<Config>,
        own: Option<Checkpoint>,
        given: Option<Checkpoint>,
        options: &Options,
    ) -> Result<Self> {
        let named = own.as_ref().map(family::recognise).transpose()?.flatten();
        let config = config.map(|config| Family::of(&config).map(|family| (family, config))).transpose()?;
        // A config of another family only happens to lie beside the file.
        let config = config.filter(|(family, _)| named.is_none_or(|named| named == *family));
        let Some(family) = named.or(config.as_ref().map(|(family, _)| *family)) else {
            return Self::of_unimplemented(
                own.ok_or_else(|| Error::Internal("a source has neither a config nor tensors".into()))?,
            );
        };
        let read = |file: Option<Checkpoint>| file.map(|file| Tensors::new(file, Some(family))).transpose();
        let (own, given, mut assumptions) = (read(own)?, read(given)?, Vec::new());

        let is_inferred = config.is_none();
        let (mut config, reason) = match (config, &own) {
            (Some((_, config)), _) => {
                let reason = format!("{} says so", config.origin());
                (config, reason)
            }
            (None, Some(own)) => {
                let reason = format!("the tensors are that architecture's, under {}", own.naming.describe());
                (family::infer(family, own, &mut assumptions)?, reason)
            }
            (None, None) => return Err(Error::Internal("a family was told from no tensors".into())),
        };
        let architecture = family::architecture(family, &mut config, own.as_ref().or(given.as_ref()))?;
        let input_shapes = own.as_ref().map_or(&[][..], |own| &own.file.input_shapes);
        let sizes = sizes::choose(&*architecture, options, input_shapes, &mut assumptions)?;
        config.set(
            SAMPLE_SIZE,
            if sizes[0].width == sizes[0].height {
                json!(sizes[0].width)
            } else {
                json!([sizes[0].height, sizes[0].width])
            },
        );
        Ok(Self {
            stages: architecture.stages(&sizes)?,
            config: Some((family, config)),
            own: own.map(|tensors| (tensors, is_inferred)),
            given,
            assumptions,
            ..Self::new(architecture.class(), reason)
        })
    }

    /// A model with no stages, which only `inspect` takes.
    fn of_unimplemented(file: Checkpoint) -> Result<Self> {
        let class = family::unimplemented(&file).ok_or_else(|| family::unknown(&file))?;
        let reason = format!(
            "its {} tensors come closest to {class}, which diffc does not implement",
            file.names().len()
        );
        Ok(Self { own: Some((Tensors::new(file, None)?, true)), ..Self::new(class, reason) })
    }

    /// Returns the tensors that nothing reads. Those of a stage that is left out are not among them.
    fn check_and_choose_stages(&mut self, wanted: &[String]) -> Result<Vec<String>> {
        let own = self.own.as_ref().map(|(tensors, _)| tensors);
        let files: Vec<(&Tensors, Vec<String>)> =
            own.into_iter().chain(&self.given).map(|file| (file, fit::unused(&self.stages, file))).collect();
        if !self.stages.is_empty() {
            keep_stages(&mut self.stages, wanted)?;
        }

        let refuse = |file: &Tensors, what: &str, misfits: String| {
            Error::Weights(format!(
                "{:?} does not fit {what} {misfits}. Check that the weights are whole, and belong to it",
                file.file.path
            ))
        };
        let what = self
            .config
            .as_ref()
            .map_or("the graph".into(), |(_, config)| format!("the model of {}", config.origin()));
        if let Some((own, is_inferred)) = &self.own
            && let Some(misfits) = fit::misfits(&self.stages, own, None)
        {
            return Err(if *is_inferred {
                own.not_whole(&format!("differs from it {misfits}"))
            } else {
                refuse(own, &what, misfits)
            });
        }
        if let Some(given) = &self.given
            && let Some(misfits) = fit::misfits(&self.stages, given, own)
        {
            return Err(refuse(
                given,
                &own.map_or(what, |listing| format!("the listing {:?}", listing.file.path)),
                misfits,
            ));
        }
        files.iter().try_for_each(|(file, unused)| {
            fit::check_leftovers(&self.stages, file, unused, self.architecture)
        })?;
        Ok(files.into_iter().flat_map(|(_, unused)| unused).collect::<BTreeSet<_>>().into_iter().collect())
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
