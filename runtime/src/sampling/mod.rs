//! The interpreter of recipes: from settings to a picture.
//!
//! A picture takes three passes. `request` checks the settings and picks the actions that run. `shapes`
//! rehearses those on shapes alone, which refuses a damaged recipe before anything is loaded. This module then
//! carries them out, on a map from names to tensors.
//!
//! For example, this action takes the tensor named `latents`, runs a stage on it, and stores one of the
//! stage's outputs under the name `picture`:
//!
//! ```json
//! { "do": "run", "stage": "net", "inputs": { "x": "latents" }, "outputs": { "y": "picture" } }
//! ```

mod denoise;
mod hints;
mod hires;
mod noise;
mod picture;
mod preview;
mod prompts;
mod references;
mod request;
mod resize;
mod settings;
mod shapes;
mod stepping;
mod table;
mod tiles;

use std::collections::BTreeMap;

pub use hints::Hint;
pub use hires::Hires;
pub use picture::{Picture, Preview};
pub use prompts::parse_prompt;
pub use request::check_settings;
pub(crate) use request::mix;
pub use settings::{SAMPLERS, Sampler, Settings};
pub use stepping::respaced;
pub use table::Coefficients;

use self::noise::Noise;
use self::request::Request;
use self::shapes::{Run, Task};
use self::tiles::Tiling;
use crate::artifact::Artifact;
use crate::format::recipe::{Action, GUIDANCE, IMAGE, STRENGTH};
use crate::format::{INDEX_FILE, PromptSyntax, StageSize};
use crate::gpu::Gpu;
use crate::inputs::{self, Tensors};
use crate::progress::Observer;
use crate::stages::Stages;
use crate::{Error, Failure, Progress, Tensor};

/// A mask's bytes of this value or more are set.
const MASK_THRESHOLD: u8 = 128;

/// A function that is shown all of the denoiser's outputs at every step.
pub(crate) type Probe<'a> = &'a mut dyn FnMut(Tensors);

/// A function that is shown each preview, and may draw it on the device.
pub(crate) type OnPreview<'a> = &'a mut dyn FnMut(&Gpu, Preview) -> Result<(), Error>;

/// The caller's functions that hear how a picture is coming on.
pub(crate) struct Listeners<'a> {
    pub(crate) observer: Observer<'a>,
    pub(crate) on_preview: Option<OnPreview<'a>>,
    pub(crate) probe: Option<Probe<'a>>,
}

/// One picture in the making.
struct Job<'a, 'b> {
    artifact: &'a Artifact,
    stages: &'a mut Stages,
    request: &'a Request<'a>,
    listeners: &'a mut Listeners<'b>,
    noise: Noise,
    /// The width and height in pixels.
    picture: (u32, u32),
    /// The rehearsal has shown that every value is here before an action reads it.
    values: Tensors,
    /// The weight of each id, for the values that are ids.
    token_weights: BTreeMap<String, Vec<f32>>,
}

pub(crate) fn paint(
    artifact: &Artifact,
    stages: &mut Stages,
    settings: &Settings,
    mut listeners: Listeners<'_>,
) -> Result<Picture, Failure> {
    let Some(hires) = settings.hires else { return paint_pass(artifact, stages, settings, &mut listeners) };
    // The second pass is refused before the first is painted.
    let recipe = artifact.index.recipe()?;
    let second = hires.settings(recipe, settings)?;
    stages.recover()?;
    let check = |settings| Request::new(recipe, settings, &|tokenizer| artifact.table(tokenizer));
    let request =
        check(&second).map_err(|failure| check(settings).err().unwrap_or_else(|| Hires::blame(failure)))?;
    shapes::rehearse(artifact, stages, &request, hires.size)?;

    let first = paint_pass(artifact, stages, settings, &mut listeners)?;
    let second = second.image(hires.enlarged(&first));
    let Picture { width, height, pixels, .. } = paint_pass(artifact, stages, &second, &mut listeners)?;
    Ok(Picture { width, height, pixels, ..first })
}

fn paint_pass(
    artifact: &Artifact,
    stages: &mut Stages,
    settings: &Settings,
    listeners: &mut Listeners<'_>,
) -> Result<Picture, Failure> {
    stages.recover()?;
    let recipe = artifact.index.recipe()?;
    let request = Request::new(recipe, settings, &|tokenizer| artifact.table(tokenizer))?;
    let picture = request.size()?;
    stages.mix.clone_from(&request.mix);
    if let Some(tiles) = &recipe.tiles {
        let (pixels, _) = request.picture(IMAGE)?;
        let size = (picture.0 as usize, picture.1 as usize);
        return Tiling::new(artifact, tiles)?.paint(artifact, stages, pixels, size, &mut listeners.observer);
    }
    let tasks = shapes::rehearse(artifact, stages, &request, picture)?;

    let last_sample = tasks.iter().rposition(|task| matches!(task, Task::Sample { .. }));
    let last_run = tasks.iter().rposition(|task| matches!(task, Task::Run(_)));
    let decoding_starts = last_sample.or(last_run).unwrap_or(0);

    let noise = Noise::new(settings.seed);
    let (values, token_weights) = Default::default();
    let mut job =
        Job { artifact, stages, request: &request, listeners, noise, picture, values, token_weights };
    for (index, task) in tasks.into_iter().enumerate() {
        match task {
            Task::Host { action, into, shape } => {
                let data = job.compute(action, &shape)?;
                job.values.insert(into.into(), Tensor { shape, data });
            }
            Task::Run(run) if index < decoding_starts => job.run(&run, Progress::Encoding {})?,
            Task::Run(run) => job.run(&run, Progress::Decoding {})?,
            Task::Sample { sample, stage, size } => {
                let state =
                    job.denoise(sample, stage, size).map_err(|failure| failure.in_stage(&stage.name))?;
                job.values.insert(sample.into.clone(), state);
            }
        }
    }

    let Tensor { shape, data } = &job.values[&recipe.picture];
    let (sampler, steps) = match &request.stepping {
        Some(stepping) => (stepping.sampler, stepping.steps),
        None => (settings.sampler.unwrap_or(Sampler::Euler), 0),
    };
    Ok(Picture {
        width: shape[3] as u32,
        height: shape[2] as u32,
        channels: shape[1],
        pixels: picture::interleave(data, shape[1]),
        seed: settings.seed,
        sampler,
        steps,
        guidance: request.number(GUIDANCE).map(|guidance| guidance as f32),
        strength: request.number(STRENGTH),
        notes: request.notes(),
    })
}

/// Loads the stages that a picture with these settings would run.
pub(crate) fn prepare(
    artifact: &Artifact,
    stages: &mut Stages,
    settings: &Settings,
    mut observer: Observer<'_>,
) -> Result<(), Failure> {
    stages.recover()?;
    let request = Request::new(artifact.index.recipe()?, settings, &|tokenizer| artifact.table(tokenizer))?;
    stages.mix.clone_from(&request.mix);
    if let Some(tiles) = &request.recipe.tiles {
        let Tiling { stage, size, .. } = Tiling::new(artifact, tiles)?;
        return stages.preload(artifact, &[(stage, size)], &mut observer);
    }
    let mut wanted = Vec::new();
    for task in shapes::rehearse(artifact, stages, &request, request.size()?)? {
        if let Task::Run(Run { stage, size, .. }) | Task::Sample { stage, size, .. } = task {
            wanted.push((stage, size));
        }
    }
    stages.preload(artifact, &wanted, &mut observer)
}

/// The width and height of the picture that these settings would give.
pub(crate) fn picture_size(artifact: &Artifact, settings: &Settings) -> Result<(u32, u32), Failure> {
    let recipe = artifact.index.recipe()?;
    let size = request::size_in(recipe, settings)?;
    match &recipe.tiles {
        Some(tiles) => tiles.result_size(size),
        None => Ok(settings.hires.map_or(size, |hires| hires.size)),
    }
}

/// The failure for a recipe that contradicts itself or its stages. The problem continues "a recipe that".
fn inconsistent(problem: impl std::fmt::Display) -> Failure {
    Error::damaged(INDEX_FILE, format!("has a recipe that {problem}")).into()
}

impl Job<'_, '_> {
    /// The elements of the value that an action makes on the host.
    fn compute(&mut self, action: &Action, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        let request = self.request;
        let count = shape.iter().product();
        Ok(match action {
            Action::Tokenize { control, tokenizer, frame, into } => {
                let (ids, weights) = request.prompts.framed(control.as_deref(), tokenizer, frame);
                self.token_weights.insert(into.clone(), weights);
                ids
            }
            Action::Weigh { of, ids, empty, .. } => {
                let weights = self.token_weights.get(ids).filter(|own| own.len() == shape[0] * shape[1]);
                let weights =
                    weights.ok_or_else(|| inconsistent(format!("weighs by {ids:?}, which is not ids")))?;
                let is_comfy = request.prompts.syntax == PromptSyntax::Comfy;
                let mut states = self.values[of].data.clone();
                prompts::weigh(&mut states, weights, shape[1], is_comfy.then(|| self.values[empty].data()));
                states
            }
            Action::Number { control, .. } => vec![request.number(control).unwrap_or_default() as f32],
            Action::Pixels { control, hidden_by, .. } => {
                let (bytes, channels) = request.picture(control)?;
                let hidden = hidden_by.as_ref().map(|mask| request.mask(mask)).transpose()?;
                planes(bytes, channels, hidden)
            }
            Action::Reference { index, .. } => {
                planes(&request.reference(*index)?.cropped(shape[3], shape[2]), 3, None)
            }
            Action::Hint { index, .. } => planes(&request.hint(*index)?.pixels_at(self.picture), 3, None),
            Action::Mask { control, .. } => {
                shrink_mask(request.mask(control)?, self.picture, shape[2], shape[3])
            }
            Action::Noise { .. } => self.noise.draw(count),
            Action::Zeros { .. } => vec![0.0; count],
            Action::Join { parts, axis, .. } => {
                let blocks: usize = shape[..*axis].iter().product();
                let mut joined = Vec::with_capacity(count);
                for block in 0..blocks {
                    for part in parts {
                        let data = &self.values[part].data;
                        let block_length = data.len() / blocks;
                        joined.extend(&data[block * block_length..][..block_length]);
                    }
                }
                joined
            }
            Action::Slice { of, axis, start, length, .. } => {
                slice(&self.values[of], *axis, *start, *length).data
            }
            Action::Chain { of, .. } => self.values[of].data.clone(),
            Action::Affine { of, divisor, shift, .. } => {
                let mut data = self.values[of].data.clone();
                let plane_length = shape.iter().skip(2).product();
                for (index, plane) in data.chunks_mut(plane_length).enumerate() {
                    for value in plane {
                        *value = *value / divisor[index % divisor.len()] + shift[index % shift.len()];
                    }
                }
                data
            }
            Action::Start { noise, original, .. } => {
                let table = &request.stepping()?.table;
                let original = original.as_ref().map(|name| self.values[name].data());
                table.first_state(self.values[noise].data(), original)
            }
            Action::Run { .. } | Action::Sample(_) => unreachable!("these actions have tasks of their own"),
        })
    }

    fn run(&mut self, run: &Run<'_>, progress: Progress) -> Result<(), Failure> {
        let observer = &mut self.listeners.observer;
        // Loading has reports of its own, which come first.
        self.stages.executor(self.artifact, run.stage, run.size, observer)?;

        let mut joined = Tensors::new();
        for row in 0..run.rows.unwrap_or(1) {
            let inputs = gather(&self.values, run.inputs, run.size, run.rows.and(Some(row)));
            inputs::check_values(run.stage, run.size, &inputs)?;
            observer.report(progress)?;
            for (port, output) in self.stages.run_at(self.artifact, run.stage, run.size, &inputs, observer)? {
                if !run.outputs.contains_key(&port) {
                    continue;
                }
                if let Some(earlier) = joined.get_mut(&port) {
                    earlier.shape[0] += output.shape[0];
                    earlier.data.extend(output.data);
                } else {
                    joined.insert(port, output);
                }
            }
        }
        for (port, output) in joined {
            self.values.insert(run.outputs[&port].clone(), output);
        }
        Ok(())
    }
}

/// A stage's inputs: the named values, or one row of each, and the presets of its other ports.
fn gather(
    values: &Tensors,
    names: &BTreeMap<String, String>,
    size: &StageSize,
    row: Option<usize>,
) -> Tensors {
    let mut inputs = Tensors::new();
    for port in &size.inputs {
        let tensor = match (names.get(&port.name), row, &port.preset) {
            (Some(name), Some(row), _) => slice(&values[name], 0, row, 1),
            (Some(name), None, _) => values[name].clone(),
            (None, _, Some(preset)) => Tensor { shape: port.shape.clone(), data: preset.clone() },
            (None, _, None) => continue,
        };
        inputs.insert(port.name.clone(), tensor);
    }
    inputs
}

fn slice(tensor: &Tensor, axis: usize, start: usize, length: usize) -> Tensor {
    let stride: usize = tensor.shape[axis + 1..].iter().product();
    let mut data = Vec::new();
    for block in tensor.data.chunks(tensor.shape[axis] * stride) {
        data.extend(&block[start * stride..][..length * stride]);
    }
    let mut shape = tensor.shape.clone();
    shape[axis] = length;
    Tensor { shape, data }
}

/// Pixels as one plane for each channel, from −1 to 1. Those that the mask hides are 0, which is grey.
fn planes(bytes: &[u8], channels: usize, hidden: Option<&[u8]>) -> Vec<f32> {
    let mut planes = Vec::with_capacity(bytes.len());
    for channel in 0..channels {
        for (index, pixel) in bytes.chunks(channels).enumerate() {
            if hidden.is_some_and(|mask| mask[index] >= MASK_THRESHOLD) {
                planes.push(0.0);
            } else {
                planes.push(2.0 * (f32::from(pixel[channel]) / 255.0) - 1.0);
            }
        }
    }
    planes
}

/// Each element takes the mask at its first pixel, as nearest-neighbour sampling does.
fn shrink_mask(mask: &[u8], (width, height): (u32, u32), rows: usize, columns: usize) -> Vec<f32> {
    let mut shrunk = Vec::with_capacity(rows * columns);
    for row in 0..rows {
        for column in 0..columns {
            let y = row * height as usize / rows;
            let x = column * width as usize / columns;
            shrunk.push(f32::from(mask[y * width as usize + x] >= MASK_THRESHOLD));
        }
    }
    shrunk
}
