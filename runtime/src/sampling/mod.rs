//! From settings to a picture: encode the prompts and any starting picture, denoise, and decode.

mod denoise;
mod noise;
mod picture;
mod prompt;
mod request;
mod settings;
mod start;
mod table;

pub use picture::{Picture, interleave};
pub use request::check_settings;
pub use settings::{SAMPLERS, Sampler, Settings};
pub use table::Coefficients;

use self::noise::Noise;
use self::request::Request;
use crate::artifact::Artifact;
use crate::format::{
    DECODER, DENOISER, ENCODER, GUIDANCE, INDEX_FILE, LATENT_SAMPLE, Latents, PREDICTION, SAMPLE, Stage,
    StageSize,
};
use crate::inputs::Tensors;
use crate::progress::Observer;
use crate::stages::Stages;
use crate::{Error, Progress, Tensor};

/// Is shown all of the denoiser's outputs at every step.
pub(crate) type Probe<'a> = &'a mut dyn FnMut(Tensors);

/// One picture in the making.
struct Job<'a, 'b> {
    artifact: &'a Artifact,
    stages: &'a mut Stages,
    observer: Observer<'b>,
    probe: Option<Probe<'b>>,
    noise: Noise,
    /// The width and height in pixels.
    picture: (u32, u32),
    /// The shape of what is denoised, at batch 1.
    latent: [usize; 4],
    inpaints: bool,
}

pub(crate) fn paint<'a>(
    artifact: &Artifact,
    stages: &mut Stages,
    settings: &Settings,
    observer: Observer<'a>,
    probe: Option<Probe<'a>>,
) -> Result<Picture, Error> {
    let sampling = artifact.index.sampling()?;
    let request = Request::new(sampling, settings, &|tokenizer| artifact.table(tokenizer))?;
    let guidance = request.prompts.as_ref().map(|prompts| prompts.guidance);
    let denoiser = artifact.stage(DENOISER)?;
    let size = choose_size(denoiser, settings, guidance)?;
    let prediction = size.outputs.iter().find(|port| port.name == PREDICTION).map(|port| &port.shape[..]);
    let (Some(picture @ (1.., 1..)), Some(&[batch @ 1..=2, channels @ (1..), rows @ (1..), columns @ (1..)])) =
        (size.picture, prediction)
    else {
        return Err(not_a_picture());
    };
    start::check_sizes(settings, picture)?;

    stages.admit(artifact, denoiser, size)?;
    let coders = [(ENCODER, settings.image.is_some()), (DECODER, sampling.latents.is_some())];
    for (name, _) in coders.into_iter().filter(|&(_, is_needed)| is_needed) {
        let stage = artifact.stage(name)?;
        stages.admit(artifact, stage, stage.size(Some(picture))?)?;
    }

    let inpaints = sampling.latents.as_ref().is_some_and(|latents| latents.inpaints);
    let (noise, latent) = (Noise::new(settings.seed), [1, channels, rows, columns]);
    let job = &mut Job { artifact, stages, observer, probe, noise, picture, latent, inpaints };
    let mut inputs =
        request.prompts.as_ref().map_or(Ok(Tensors::new()), |prompts| prompts.encode(job, batch))?;
    for port in &size.inputs {
        let learnt_guidance = guidance.filter(|_| port.name == GUIDANCE).map(|guidance| vec![guidance]);
        if let Some(values) = learnt_guidance.or_else(|| port.preset.clone()) {
            inputs.insert(port.name.clone(), Tensor::new(port.shape.clone(), values)?);
        }
    }
    let start = start::prepare(job, &request, settings)?;
    let mut values = denoise::denoise(job, size, &request.table, guidance.unwrap_or(1.0), start, inputs)?;
    if let Some(latents) = &sampling.latents {
        values = job.decode(values, latents)?;
    }

    let ((width, height), Request { sampler, steps, strength, .. }) = (picture, request);
    let channels = values.len() / (width as usize * height as usize);
    if !(1..=4).contains(&channels) {
        return Err(not_a_picture());
    }
    let pixels = interleave(&values, channels);
    Ok(Picture { width, height, channels, pixels, seed: settings.seed, sampler, steps, guidance, strength })
}

/// The denoiser at the size asked for: at batch 2 if there is guidance to compute, else at batch 1.
fn choose_size<'a>(
    denoiser: &'a Stage,
    settings: &Settings,
    guidance: Option<f32>,
) -> Result<&'a StageSize, Error> {
    let single = denoiser.size(settings.size)?;
    if guidance.is_none_or(|guidance| guidance <= 1.0) || single.input(GUIDANCE).is_some() {
        return Ok(single);
    }
    let is_double = |size: &StageSize| size.input(SAMPLE).is_some_and(|port| port.shape.first() == Some(&2));
    let double = denoiser.sizes.iter().find(|size| size.picture == single.picture && is_double(size));
    double.ok_or_else(|| Error::damaged(INDEX_FILE, "has no plan for guidance"))
}

fn not_a_picture() -> Error {
    Error::damaged(INDEX_FILE, "samples something that is not a picture")
}

impl Job<'_, '_> {
    fn run(&mut self, progress: Progress, stage: &str, inputs: Tensors) -> Result<Tensors, Error> {
        let own = self.artifact.stage(stage)?;
        // Loading has reports of its own, which come first.
        self.stages.executor(
            self.artifact,
            own,
            crate::inputs::size_for(own, &inputs)?,
            &mut self.observer,
        )?;
        self.observer.report(progress)?;
        self.stages.run(self.artifact, stage, &inputs, &mut self.observer)
    }

    fn decode(
        &mut self,
        mut values: Vec<f32>,
        Latents { scale, shift, .. }: &Latents,
    ) -> Result<Vec<f32>, Error> {
        let planes = values.chunks_mut(self.latent[2] * self.latent[3]);
        for (plane, (scale, shift)) in planes.zip(scale.iter().cycle().zip(shift.iter().cycle())) {
            plane.iter_mut().for_each(|value| *value = *value / scale + shift);
        }
        let inputs = [(LATENT_SAMPLE.into(), Tensor::new(self.latent, values)?)].into();
        Ok(self.run(Progress::Decoding {}, DECODER, inputs)?.remove(SAMPLE).ok_or_else(not_a_picture)?.data)
    }
}
