//! What the transformers that follow a flow through an `AutoencoderKL`'s latents share: the autoencoder, the sizes, and
//! the recipe from the first noise to the picture. A family adds its text encoders and its transformer's inputs.

use std::collections::BTreeMap;
use std::rc::Rc;

use diffc_ir::{Graph, TypeError};
use diffc_runtime::internal::recipe::{IMAGE, MASK, Preview, Sample, SamplerPorts};
use serde_json::json;

use super::networks::Network;
use super::networks::autoencoder::{
    self, Autoencoder, DECODER, ENCODER, LATENT_SAMPLE, LATENTS, PICTURE, TOKENS, VAE,
};
use super::networks::blocks::Builder;
use super::networks::patches::{Grid, Order, PATCH, PREDICTION, TRANSFORMER};
use super::parts::Parts;
use super::recipe::{Painting, RecipeBuilder};
use super::sizes;
use super::tensors::Tensors;
use super::{Choices, Stage};
use crate::source::Checkpoint;
use crate::{Failure, Result, Size};

/// What a transformer that comes alone assumes of its autoencoder.
const USUAL_PIXELS_PER_LATENT: u32 = 8;
/// That of diffusers' pipelines from image to image.
const DEFAULT_STRENGTH: f64 = 0.6;

/// The internal stages between latents and tokens, for a transformer that leaves that to its pipeline.
const PACK: &str = "pack";
const UNPACK: &str = "unpack";

/// What a family's own autoencoder is like.
pub(crate) struct Latents {
    /// Whose it is, as a possessive, and where to get it on Hugging Face.
    pub(crate) whose: &'static str,
    pub(crate) repository: &'static str,
    pub(crate) scaling_factor: f64,
    pub(crate) shift_factor: f64,
    /// The red, green and blue that each channel adds to a preview.
    pub(crate) colours: [[f32; 3]; 16],
}

/// FLUX.1's, which Z-Image has too. The colours are ComfyUI's figures.
#[rustfmt::skip]
pub(crate) const FLUX1_LATENTS: Latents = Latents {
    whose: "FLUX.1's",
    repository: "black-forest-labs/FLUX.1-schnell",
    scaling_factor: 0.3611,
    shift_factor: 0.1159,
    colours: [
        [-0.0404, 0.0159, 0.0609], [0.0043, 0.0298, 0.085], [0.0328, -0.0749, -0.0503], [-0.0245, 0.0085, 0.0549],
        [0.0966, 0.0894, 0.053], [0.0035, 0.0399, 0.0123], [0.0583, 0.1184, 0.1262], [-0.0191, -0.0206, -0.0306],
        [-0.0324, 0.0055, 0.1001], [0.0955, 0.0659, -0.0545], [-0.0504, 0.0231, -0.0013], [0.05, -0.0008, -0.0088],
        [0.0982, 0.0941, 0.0976], [-0.1233, -0.028, -0.0897], [-0.0005, -0.053, -0.002], [-0.1273, -0.0932, -0.068],
    ],
};

/// How a transformer's stage takes the state.
pub(crate) struct Denoiser {
    pub(crate) state: &'static str,
    pub(crate) time: &'static str,
    /// Its other ports, each with the name of its value.
    pub(crate) inputs: Vec<(&'static str, &'static str)>,
    /// Whether the stage takes tokens, whose numbers go by channel, row and column, and not latents.
    pub(crate) takes_tokens: bool,
}

pub(crate) struct Canvas {
    latents: &'static Latents,
    vae: Option<Autoencoder>,
    pub(crate) sizes: Vec<Size>,
}

/// The parts of a single file that has a family's transformer: that, and any autoencoder beside it.
pub(crate) fn recognise(
    file: &Rc<Checkpoint>,
    network: &'static Network,
) -> Result<Vec<(&'static str, Tensors)>> {
    let Some(transformer) = Tensors::find(file, network)? else { return Ok(Vec::new()) };
    let mut parts = vec![(TRANSFORMER, transformer)];
    parts.extend(Tensors::find(file, &autoencoder::NETWORK)?.map(|tensors| (VAE, tensors)));
    Ok(parts)
}

/// The refusal of a part that gives another width than the transformer takes.
pub(crate) fn check_width(part: &str, gives: usize, takes: usize, right_one: &str) -> Result<()> {
    if gives == takes {
        return Ok(());
    }
    let message = format!(
        "the parts do not fit each other: `{part}` gives {gives} channels, but the transformer takes {takes}; give the \
         option `{part}` {right_one}"
    );
    Err(Failure::model(message).with_part(part))
}

impl Canvas {
    /// Reads the autoencoder and the pipeline's settings, and refuses the options that no such family has.
    pub(crate) fn read(
        parts: &mut Parts,
        choices: &Choices,
        latents: &'static Latents,
        assumptions: &mut Vec<String>,
    ) -> Result<Self> {
        for (option, is_given) in [
            ("prediction", choices.prediction.is_some()),
            ("clip_skip", choices.clip_skip.is_some()),
            ("embedding", !choices.inversions.is_empty()),
        ] {
            if is_given {
                let message = format!("the option `{option}` is for models with a UNet; leave it out");
                return Err(Failure::options(message).with_setting(option));
            }
        }
        if let Some(mut settings) = parts.pipeline.clone() {
            settings.finish_as_diffusers(assumptions)?;
        }
        let mut vae = None;
        if parts.found.contains_key(VAE) {
            let scaling = vec![
                ("scaling_factor", json!(latents.scaling_factor), latents.whose),
                ("shift_factor", json!(latents.shift_factor), latents.whose),
            ];
            vae = Some(Autoencoder::read(parts, scaling, assumptions)?);
        }
        Ok(Self { latents, vae, sizes: Vec::new() })
    }

    pub(crate) fn pixels_per_latent(&self) -> u32 {
        let affine = self.vae.as_ref().filter(|vae| vae.scaling().is_some());
        affine.map_or(USUAL_PIXELS_PER_LATENT, Autoencoder::pixels_per_patch)
    }

    /// Checks the autoencoder against a transformer whose tokens have so many numbers, and chooses the sizes.
    pub(crate) fn fit(
        &mut self,
        parts: &mut Parts,
        choices: &Choices,
        grid: Grid,
        token_width: usize,
        assumptions: &mut Vec<String>,
    ) -> Result<()> {
        parts.note_inferred(assumptions);
        let area = PATCH * PATCH;
        let is_other =
            |vae: &&Autoencoder| vae.scaling().is_none() || vae.latent_channels * area != token_width;
        if let Some(vae) = self.vae.as_ref().filter(is_other) {
            let message = format!(
                "the parts do not fit each other: the autoencoder is an {} with {} latent channels, but the transformer \
                 takes an AutoencoderKL's {}; give the option `vae` {}",
                vae.class(),
                vae.latent_channels,
                token_width / area,
                self.latents.whose
            );
            return Err(Failure::model(message).with_part(VAE));
        }
        self.sizes = sizes::for_denoiser(parts, TRANSFORMER, &grid, choices, assumptions)?;
        Ok(())
    }

    pub(crate) fn stages(&self) -> Result<Option<(&'static str, Vec<Stage>)>> {
        self.vae.as_ref().map(|vae| Ok((VAE, vae.stages(&self.sizes)?))).transpose()
    }

    /// Why the model cannot paint, where it lacks its decoder or the `missing` parts of its family.
    pub(crate) fn refusal(&self, mut missing: Vec<String>) -> Option<Painting> {
        if !self.vae.as_ref().is_some_and(Autoencoder::decodes) {
            missing.push(format!("its autoencoder (the option `vae`: {})", self.latents.repository));
        }
        let why = format!("it lacks {}. Those names are on Hugging Face", missing.join(", and "));
        (!missing.is_empty()).then(|| Painting::impossible(why))
    }

    /// Ends a recipe that has encoded its prompts. Noise is drawn in diffusers' order: a picture's posterior sample,
    /// and then the first noise. The model edits if its encoder is among the `stages`.
    pub(crate) fn paint(
        &self,
        mut recipe: RecipeBuilder,
        stages: &[Stage],
        denoiser: Denoiser,
    ) -> Result<Painting> {
        let Some((vae, scaling)) = self.vae.as_ref().and_then(|vae| Some((vae, vae.scaling()?))) else {
            return Ok(Painting::without_stage(DECODER));
        };
        let shape = (DECODER, LATENT_SAMPLE);
        let edits = stages.iter().any(|stage| stage.name() == ENCODER);
        if edits {
            recipe.edit_controls(vae.in_channels, DEFAULT_STRENGTH, false);
            recipe.only(&[IMAGE], &[], |recipe| {
                recipe.pixels(IMAGE, None, "pixels");
                vae.encode_in(recipe, shape, "original");
            });
        }
        recipe.noise(shape, "noise");
        recipe.start("noise", None, "first");
        if edits {
            recipe.only(&[IMAGE], &[], |recipe| recipe.start("noise", Some("original"), "first"));
            recipe.only(&[MASK], &[], |recipe| {
                recipe.mask(MASK, shape, "mask");
                recipe.affine("mask", &[-1.0], &[1.0], "kept");
                recipe.join(&vec!["kept"; vae.latent_channels], 1, "kept");
                recipe.join(&["kept", "original", "noise"], 0, "edit");
            });
        }

        let colours = self.latents.colours.into_iter().take(vae.latent_channels);
        let mut preview = Preview {
            pixels_per_element: self.pixels_per_latent(),
            channels_last: false,
            colours: colours.collect(),
            stage: None,
        };
        if denoiser.takes_tokens {
            for name in [PACK, UNPACK] {
                let build = |size| self.packing(name, vae.latent_channels, size);
                recipe.glue(Stage::build(&[], &self.sizes, build)?);
            }
            recipe.run(PACK, &[(LATENTS, "first")], &[(TOKENS, "first")]);
            if edits {
                let pack = |recipe: &mut RecipeBuilder| {
                    recipe.run_each_row(PACK, &[(LATENTS, "edit")], &[(TOKENS, "edit")])
                };
                recipe.only(&[MASK], &[], pack);
            }
            preview = of_patches(preview);
        }

        let Denoiser { state, time, inputs, takes_tokens } = denoiser;
        let sample = Sample {
            stage: TRANSFORMER.into(),
            ports: SamplerPorts { state: state.into(), time: time.into(), prediction: PREDICTION.into() },
            inputs: BTreeMap::from_iter(inputs.into_iter().map(|(port, value)| (port.into(), value.into()))),
            state: "first".into(),
            extra: None,
            edit: None,
            scales: Vec::new(),
            preview,
            into: "last".into(),
        };
        if edits {
            recipe.only(&[], &[MASK], |recipe| recipe.sample(sample.clone()));
            recipe.only(&[MASK], &[], |recipe| recipe.sample(Sample { edit: Some("edit".into()), ..sample }));
        } else {
            recipe.sample(sample);
        }
        if takes_tokens {
            recipe.run(UNPACK, &[(TOKENS, "last")], &[(LATENTS, "last")]);
        }
        recipe.affine("last", &scaling.scale, &scaling.shift, "latents");
        recipe.run(DECODER, &[(LATENT_SAMPLE, "latents")], &[(PICTURE, "picture")]);
        Ok(recipe.finish("picture"))
    }

    /// The graph of [`PACK`] or [`UNPACK`].
    fn packing(&self, name: &str, channels: usize, size: Size) -> Result<Graph, TypeError> {
        let grid = Grid { pixels_per_latent: self.pixels_per_latent(), stated: None };
        let (rows, columns) = grid.of(size);
        let shape = grid.latents(1, channels, size);
        let mut b = Builder::new(name);
        if name == PACK {
            let latents = b.input(LATENTS, &shape)?;
            let tokens = b.pack(latents, shape, Order::ChannelRowColumn)?;
            b.graph.add_output(TOKENS, tokens);
        } else {
            let tokens = b.input(TOKENS, &[1, rows * columns, channels * PATCH * PATCH])?;
            let latents = b.unpack(tokens, shape, Order::ChannelRowColumn)?;
            b.graph.add_output(LATENTS, latents);
        }
        Ok(b.graph)
    }
}

/// The preview of tokens, which shows each patch's mean.
fn of_patches(preview: Preview) -> Preview {
    let area = PATCH * PATCH;
    let mut colours = Vec::new();
    for colour in preview.colours {
        let share = colour.map(|own| own / area as f32);
        colours.extend(vec![share; area]);
    }
    Preview {
        pixels_per_element: preview.pixels_per_element * PATCH as u32,
        channels_last: true,
        colours,
        stage: None,
    }
}
