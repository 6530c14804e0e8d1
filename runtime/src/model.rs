//! An artifact on a device: the runtime's entry point.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

use crate::artifact::Artifact;
use crate::gpu::Gpu;
use crate::progress::Observer;
use crate::sampling::{self, Listeners};
use crate::stages::Stages;
use crate::{Delivery, Error, Failure, Files, Painting, Picture, Preview, Progress, Settings, Tensor};

/// A compiled model, ready to paint.
///
/// A stage's weights and shaders go to the device when it is first used. They stay until they are
/// [unloaded](Self::unload), or another stage needs their memory. They serve every size, with guidance and
/// without.
///
/// After an [`Error::Device`] the model stays usable. Its next call opens a new device, if it had opened the lost
/// one, and loads the stages again.
pub struct Model {
    pub(crate) artifact: Artifact,
    pub(crate) stages: Stages,
}

impl Model {
    /// Opens the artifact in a folder, on the best adapter.
    ///
    /// A discrete GPU comes before an integrated one, and a software adapter last. wgpu's
    /// `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` change the choice.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::from_files(Files::in_folder(folder))
    }

    /// Opens an artifact from memory or from any reader, as [`load`](Self::load) does from a folder.
    pub fn from_files(files: Files) -> Result<Self, Error> {
        let artifact = Artifact::new(files)?;
        let mut variants =
            artifact.index.stages.iter().flat_map(|stage| &stage.sizes).flat_map(|size| &size.variants);
        let with_matrices = variants.any(|variant| variant.needs.has_matrices());
        Ok(Self { artifact, stages: Stages::new(Gpu::open(with_matrices)?) })
    }

    /// Opens the artifact in a folder, on the app's own device.
    ///
    /// A `portable` artifact runs under [`wgpu::Limits::defaults`]. It is faster on a device that has
    /// [`wgpu::Features::SUBGROUP`] and [`wgpu::Features::SHADER_F16`]. The device's callbacks stay the
    /// app's, and get none of diffc's errors.
    pub fn with_device(
        folder: impl AsRef<Path>,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
    ) -> Result<Self, Error> {
        Self::from_files_with_device(Files::in_folder(folder), device, queue)
    }

    /// Opens an artifact from memory or from any reader, as [`with_device`](Self::with_device) does from a folder.
    pub fn from_files_with_device(
        files: Files,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
    ) -> Result<Self, Error> {
        let gpu = Gpu::on(device.clone(), queue.clone());
        Ok(Self { artifact: Artifact::new(files)?, stages: Stages::new(gpu) })
    }

    /// The adapter's name, backend and driver, for people to read.
    pub fn adapter(&self) -> &str {
        &self.stages.gpu.description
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
        on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Picture, Error> {
        Ok(self.paint(settings, on_progress, None)?)
    }

    /// Paints as [`generate_with`](Self::generate_with) does, and tells more: `on_preview` gets every step's
    /// guess at the picture, and a [`Failure`] has fields that an app can act on.
    ///
    /// Previews make each step wait for a read from the device. Without `on_preview`, nothing is read.
    ///
    /// ```no_run
    /// use std::ops::ControlFlow;
    ///
    /// use diffc_runtime::{Model, Preview, Settings};
    ///
    /// let mut model = Model::load("site")?;
    /// let mut show = |preview: Preview| println!("step {} of {}", preview.step, preview.steps);
    /// let picture = model.paint(&Settings::default(), |_| ControlFlow::Continue(()), Some(&mut show))?;
    /// # Ok::<(), diffc_runtime::Failure>(())
    /// ```
    pub fn paint(
        &mut self,
        settings: &Settings,
        mut on_progress: impl FnMut(Progress) -> ControlFlow<()>,
        on_preview: Option<&mut dyn FnMut(Preview)>,
    ) -> Result<Picture, Failure> {
        let mut show = on_preview.map(|callback| {
            |_: &Gpu, preview| {
                callback(preview);
                Ok(())
            }
        });
        let on_preview = show.as_mut().map(|show| show as sampling::OnPreview<'_>);
        let listeners = Listeners { observer: Observer(&mut on_progress), on_preview, probe: None };
        sampling::paint(&self.artifact, &mut self.stages, settings, listeners)
    }

    /// Starts a picture, and returns at once. The [`Painting`] is polled from the app's own loop, and gives the
    /// model back when it ends.
    pub fn start(self, settings: Settings, delivery: Delivery) -> Painting {
        Painting::start(self, settings, delivery)
    }

    /// Loads what a picture with these settings needs, as far as that fits the budget of memory together. Only
    /// the size, the guidance, the adapters and whether there is an image, a mask or a hint make a difference.
    pub fn prepare(
        &mut self,
        settings: &Settings,
        mut on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        sampling::prepare(&self.artifact, &mut self.stages, settings, Observer(&mut on_progress))
    }

    /// Runs one stage once, at the size that takes the inputs' shapes, and with no adapter.
    pub fn run(
        &mut self,
        stage: &str,
        inputs: &BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        Ok(self.run_stage(stage, inputs)?)
    }

    /// Runs a stage as [`run`](Self::run) does, and gives a [`Failure`] that names the input at fault.
    pub fn run_stage(
        &mut self,
        stage: &str,
        inputs: &BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>, Failure> {
        let stage = self.artifact.stage(stage).map_err(|error| Failure::from(error).in_stage(stage))?;
        let size = crate::inputs::size_for(stage, inputs)?;
        self.stages.recover()?;
        self.stages.mix.clear();
        let observer = &mut Observer(&mut |_| ControlFlow::Continue(()));
        self.stages.run_at(&self.artifact, stage, size, inputs, observer)
    }

    /// Frees a stage's device memory. It is loaded again when it is next needed.
    pub fn unload(&mut self, stage: &str) -> Result<(), Error> {
        self.artifact.stage(stage)?;
        self.stages.retain(|name| name != stage)
    }

    /// Keeps the stages that are loaded from now on within this much device memory, by choosing leaner variants,
    /// unloading other stages, and uploading some weights again at every step. If a stage needs more even then, a
    /// picture fails with [`Error::OutOfMemory`] before any weight is read.
    ///
    /// Without a limit, the model keeps to a guess at what the device can hold, but refuses nothing for it.
    pub fn limit_memory(&mut self, bytes: u64) {
        self.stages.limit = Some(bytes);
    }

    /// The bytes of device memory that the model holds now.
    pub fn memory_in_use(&self) -> u64 {
        self.stages.residents.bytes()
    }

    /// Leaves wgpu's checks on bounds and loops, and its zeroing of workgroup memory, out of the stages
    /// that are loaded from now on. That is faster on some GPUs.
    ///
    /// # Safety
    ///
    /// The artifact's shaders and plans must be as diffc wrote them. Their hashes show damage, but
    /// not a forgery, and a changed one could reach any of the device's memory.
    pub unsafe fn trust_shaders(&mut self) {
        self.stages.gpu.trusts_shaders = true;
        self.stages.residents.forget_pipelines();
    }
}
