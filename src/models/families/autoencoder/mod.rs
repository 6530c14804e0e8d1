//! An autoencoder alone. It paints a picture's round trip, which shows what the autoencoder loses.

use std::rc::Rc;

use diffc_runtime::internal::recipe::{Control, ControlKind, IMAGE};

use super::{Family, Part, Pipeline};
use crate::models::networks::autoencoder::{
    self, Autoencoder, DECODER, ENCODER, LATENT_PARAMETERS, LATENT_SAMPLE, PICTURE, VAE,
};
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder};
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage, sizes};
use crate::source::Checkpoint;
use crate::{Result, Size};

pub(super) const FAMILY: Family = Family {
    parts: &[Part::new(VAE, &autoencoder::NETWORK)],
    denoiser: None,
    pipelines: &[],
    inert_keys: &[],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    Ok(Vec::from_iter(Tensors::find(file, &autoencoder::NETWORK)?.map(|tensors| (VAE, tensors))))
}

struct Alone {
    vae: Autoencoder,
    sizes: Vec<Size>,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let vae = Autoencoder::read(parts, Vec::new(), assumptions)?;
    parts.note_inferred(assumptions);
    let sizes = sizes::choose(parts, VAE, &vae, &choices.sizes, choices.picture_size, assumptions)?;
    Ok(Box::new(Alone { vae, sizes }))
}

impl Pipeline for Alone {
    fn architecture(&self) -> &'static str {
        self.vae.class()
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        Ok(vec![(VAE, self.vae.stages(&self.sizes)?)])
    }

    fn painting(&self, _: &Parts, stages: &[Stage], _: &Choices, _: &mut Vec<String>) -> Result<Painting> {
        Ok(round_trip(stages))
    }
}

/// Whether the stages are one or both halves of an autoencoder, and nothing else.
pub(super) fn is_alone(stages: &[Stage]) -> bool {
    stages.iter().all(|stage| [ENCODER, DECODER].contains(&stage.name()))
}

/// The decoding of the mean of a picture's posterior.
pub(super) fn round_trip(stages: &[Stage]) -> Painting {
    let find = |name: &str| stages.iter().find(|stage| stage.name() == name);
    let (Some(encoder), Some(decoder)) = (find(ENCODER), find(DECODER)) else {
        let missing = if find(ENCODER).is_none() { ENCODER } else { DECODER };
        return Painting::impossible(format!("it has no `{missing}` stage, which a picture's round trip needs"));
    };
    // A tiny encoder gives what its decoder takes, and any other a mean and then a variance.
    let port = if encoder.output(LATENT_SAMPLE).is_some() { LATENT_SAMPLE } else { LATENT_PARAMETERS };
    let shapes = (encoder.input(PICTURE), encoder.output(port), decoder.output(PICTURE));
    let (Some(&[1, channels @ 1..=4, _, _]), Some(&[1, parameters, _, _]), Some([1, 1..=4, _, _])) = shapes else {
        return Painting::impossible("a round trip needs an autoencoder that takes and gives 1 to 4 channels");
    };

    let mut recipe = RecipeBuilder::new(encoder.sizes());
    recipe.control(IMAGE, Control { kind: ControlKind::Picture { channels }, required: true, needs: None });
    recipe.pixels(IMAGE, None, "image");
    recipe.run(ENCODER, &[(PICTURE, "image")], &[(port, "parameters")]);
    recipe.slice("parameters", 1, 0..if port == LATENT_SAMPLE { parameters } else { parameters / 2 }, "mean");
    recipe.run(DECODER, &[(LATENT_SAMPLE, "mean")], &[(PICTURE, "picture")]);
    recipe.finish("picture")
}
