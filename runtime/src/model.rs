//! An artifact on a device: the runtime's entry point.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::path::Path;

use crate::artifact::Artifact;
use crate::executor::{Executor, Program};
use crate::format::{DENOISER, Port, Stage, StageSize};
use crate::gpu::Gpu;
use crate::progress::Observer;
use crate::sampling::Job;
use crate::weights::{self, Weights};
use crate::{Error, Picture, Progress, Settings, Tensor};

/// A compiled model, ready to paint.
///
/// A stage's weights and shaders go to the device when it is first used, and stay until the model
/// is dropped. Using it at another size replaces its shaders and keeps its weights.
pub struct Model {
    artifact: Artifact,
    gpu: Gpu,
    loaded: LoadedStages,
}

impl Model {
    /// Opens the artifact in a folder, on the best adapter.
    ///
    /// A discrete GPU comes before an integrated one, and a software adapter last. wgpu's
    /// `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` change the choice.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self {
            artifact: Artifact::open(folder.as_ref())?,
            gpu: Gpu::open()?,
            loaded: LoadedStages::default(),
        })
    }

    /// The adapter's name, backend and driver, for people to read.
    pub fn adapter(&self) -> &str {
        &self.gpu.description
    }

    /// Paints a picture.
    pub fn generate(&mut self, settings: &Settings) -> Result<Picture, Error> {
        self.generate_with(settings, |_| ControlFlow::Continue(()))
    }

    /// Paints a picture, reporting on the way. When `on_progress` breaks, the call ends with
    /// [`Error::Cancelled`], and the model can be used again.
    pub fn generate_with(
        &mut self,
        settings: &Settings,
        mut on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Picture, Error> {
        let observer = &mut Observer(&mut on_progress);
        let job = Job::new(&self.artifact, settings)?;
        let executor = self.loaded.executor(&self.gpu, &self.artifact, DENOISER, job.size, observer)?;
        job.paint(&self.gpu, executor, observer)
    }

    /// Runs one stage once, at the size that takes the inputs' shapes.
    pub fn run(
        &mut self,
        stage: &str,
        inputs: &BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        let (gpu, size) = (&self.gpu, size_for(self.artifact.stage(stage)?, inputs)?);
        let observer = &mut Observer(&mut |_| ControlFlow::Continue(()));
        let executor = self.loaded.executor(gpu, &self.artifact, stage, size, observer)?;
        for port in &size.inputs {
            let region = executor.input(port)?;
            match inputs.get(&port.name) {
                Some(tensor) => executor.write(gpu, region, &tensor.data)?,
                None => executor.write(gpu, region, &vec![0.0; region.bytes as usize / 4])?,
            }
        }
        executor.submit(gpu, Program::Setup);
        executor.submit(gpu, Program::Step);
        let read = |port: &Port| {
            let data = executor.read(gpu, executor.output(port)?)?;
            if !data.iter().all(|value| value.is_finite()) {
                return Err(Error::NotFinite(stage.into()));
            }
            Ok((port.name.clone(), Tensor { shape: port.shape.clone(), data }))
        };
        size.outputs.iter().map(read).collect()
    }

    /// Puts a stage on the device at its default size, and returns the chosen variant's name.
    #[doc(hidden)]
    pub fn prepare(&mut self, stage: &str) -> Result<&str, Error> {
        let size = &self.artifact.stage(stage)?.sizes[0];
        let observer = &mut Observer(&mut |_| ControlFlow::Continue(()));
        Ok(&self.loaded.executor(&self.gpu, &self.artifact, stage, size, observer)?.variant.name)
    }
}

/// Each stage's weights, and its executor for the size last used.
#[derive(Default)]
struct LoadedStages(HashMap<String, (Weights, Option<Executor>)>);

impl LoadedStages {
    fn executor(
        &mut self,
        gpu: &Gpu,
        artifact: &Artifact,
        stage: &str,
        size: &StageSize,
        observer: &mut Observer<'_>,
    ) -> Result<&Executor, Error> {
        let variant = gpu.choose(size)?;
        let (weights, slot) = match self.0.entry(stage.into()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert((weights::load(gpu, artifact, artifact.stage(stage)?, observer)?, None))
            }
        };
        // Another size's buffers are freed before this one's are made.
        let kept = slot.take().filter(|executor| executor.variant.plan == variant.plan);
        Ok(slot.insert(kept.map_or_else(|| Executor::new(gpu, artifact, variant, weights), Ok)?))
    }
}

/// The size of a stage that takes exactly these inputs.
fn size_for<'a>(stage: &'a Stage, inputs: &BTreeMap<String, Tensor>) -> Result<&'a StageSize, Error> {
    let describe = |size: &StageSize| {
        let ports: Vec<String> = size
            .inputs
            .iter()
            .map(|port| {
                format!("{}{} {:?}", if port.optional { "optionally " } else { "" }, port.name, port.shape)
            })
            .collect();
        ports.join(", ")
    };
    let refuse = |problem: String| {
        let sizes: Vec<String> = stage.sizes.iter().map(describe).collect();
        Error::Request(format!("{problem}. Stage `{}` takes {}", stage.name, sizes.join("; or ")))
    };
    let mismatch = |size: &StageSize| {
        let wrong_port = size.inputs.iter().find_map(|port| match inputs.get(&port.name) {
            None if port.optional => None,
            None => Some(format!("input {:?} is missing", port.name)),
            Some(tensor) if tensor.shape != port.shape => {
                Some(format!("input {:?} has shape {:?}", port.name, tensor.shape))
            }
            Some(_) => None,
        });
        let is_unknown = |name: &&String| size.inputs.iter().all(|port| port.name != **name);
        wrong_port
            .or_else(|| inputs.keys().find(is_unknown).map(|name| format!("there is no input {name:?}")))
    };

    if let Some((name, _)) =
        inputs.iter().find(|(_, tensor)| !tensor.data.iter().all(|value| value.is_finite()))
    {
        return Err(Error::Request(format!(
            "input {name:?} holds a value that is not finite; remove its NaNs and infinities"
        )));
    }
    let size = stage.sizes.iter().find(|size| mismatch(size).is_none());
    size.ok_or_else(|| refuse(mismatch(&stage.sizes[0]).unwrap_or_default()))
}
