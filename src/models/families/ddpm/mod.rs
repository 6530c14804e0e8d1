//! DDPM and its kin: one UNet that denoises pixels, with no prompt.

use std::rc::Rc;

use diffc_ir::Graph;
use diffc_runtime::internal::recipe::Preview;
use serde_json::json;

use super::{Family, Part, Pipeline};
use crate::models::networks::unet2d::{self, PREDICTION, SAMPLE, TIMESTEP, UNET, Unet};
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder, Sampled};
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage, scheduler, sizes};
use crate::source::{Checkpoint, Config};
use crate::{Prediction, Result, Size};

pub(super) const FAMILY: Family = Family {
    parts: &[Part::new(UNET, &unet2d::NETWORK)],
    denoiser: Some(UNET),
    pipelines: &["DDPMPipeline", "DDIMPipeline", "PNDMPipeline"],
    inert_keys: &[],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    Ok(Vec::from_iter(Tensors::find(file, &unet2d::NETWORK)?.map(|tensors| (UNET, tensors))))
}

struct Ddpm {
    unet: Unet,
    sizes: Vec<Size>,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let unet = Unet::from_config(parts.config(UNET, assumptions, unet2d::infer)?.clone(), assumptions)?;
    parts.note_inferred(assumptions);
    let sizes = sizes::choose(parts, UNET, &unet, &choices.sizes, None, assumptions)?;
    Ok(Box::new(Ddpm { unet, sizes }))
}

impl Pipeline for Ddpm {
    fn architecture(&self) -> &'static str {
        unet2d::NETWORK.class()
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        Ok(vec![(UNET, vec![self.unet.stage(&self.sizes)?])])
    }

    fn painting(
        &self,
        parts: &Parts,
        stages: &[Stage],
        choices: &Choices,
        assumptions: &mut Vec<String>,
    ) -> Result<Painting> {
        paint_pixels(parts, stages, choices, assumptions)
    }
}

/// How a stage that denoises pixels paints, if there is one among the stages.
pub(super) fn paint_pixels(
    parts: &Parts,
    stages: &[Stage],
    choices: &Choices,
    assumptions: &mut Vec<String>,
) -> Result<Painting> {
    if parts.surroundings.is_latent {
        return Ok(Painting::impossible("its UNet is one part of a larger pipeline, and denoises latents"));
    }
    let Some(denoiser) = stages.iter().find(|stage| denoises_pixels(&stage.instances[0].graph)) else {
        return Ok(Painting::Impossible(None));
    };
    let mut config = match &parts.scheduler {
        Some(config) => config.clone(),
        None => assumed_scheduler(choices.prediction, assumptions),
    };
    if let Some(unet) = parts.found.get(UNET) {
        scheduler::follow_markers(&mut config, unet, choices.prediction, assumptions)?;
    }
    let sampling = scheduler::diffusion(&mut config, choices.prediction, Sampled::Pixels, scheduler::Mends::default(), assumptions)?;

    let mut recipe = RecipeBuilder::new(denoiser.sizes());
    recipe.noise((UNET, PREDICTION), "noise");
    recipe.start("noise", None, "first");
    let preview = Preview { pixels_per_element: 1, channels_last: false, colours: Vec::new(), stage: None };
    recipe.sample(unet2d::sample("first", preview, "picture"));
    recipe.sampling(sampling, config);
    Ok(recipe.finish("picture"))
}

/// Whether a graph is a denoiser of pictures that needs no other input.
fn denoises_pixels(graph: &Graph) -> bool {
    let varying_input = |wanted: &str| {
        let (_, value) = graph.inputs().find(|&(name, _)| name == wanted)?;
        (!graph.is_invariant(value)).then(|| graph.shape(value))
    };
    let prediction = graph.outputs().find(|&(name, _)| name == PREDICTION).map(|(_, value)| graph.shape(value));
    graph.stage() == UNET
        && graph.inputs().count() == 2
        && matches!(varying_input(TIMESTEP), Some([1]))
        && matches!(prediction, Some([1, 1..=4, _, _]))
        && prediction == varying_input(SAMPLE)
}

/// The scheduler config of a model that has none.
fn assumed_scheduler(prediction: Option<Prediction>, assumptions: &mut Vec<String>) -> Config {
    assumptions.push(
        "the scheduler is DDPMScheduler's default: 1000 linear betas from 0.0001 to 0.02, clipping, and fixed_small \
         variance; a scheduler_config.json beside the file, or a description's \"scheduler\", sets it"
            .into(),
    );
    if prediction.is_none() {
        assumptions.push(
            "the model predicts epsilon, unless its file says otherwise; the option `prediction` sets it".into(),
        );
    }
    let settings = json!({
        "num_train_timesteps": 1000,
        "beta_schedule": "linear",
        "beta_start": 0.0001,
        "beta_end": 0.02,
        "clip_sample": true,
        "variance_type": "fixed_small",
    });
    scheduler::assumed(settings, prediction == Some(Prediction::V))
}
