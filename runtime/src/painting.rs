//! Paints a step at a time, for an app whose own loop must not block.
//!
//! Reading weights and compiling shaders block, whatever the device does. So the work is on a thread of its own,
//! which stops after each step until the app has heard of it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use crate::gpu::Gpu;
use crate::progress::Observer;
use crate::sampling::{self, Listeners};
use crate::surface::{Pixels, Surface};
use crate::{Error, Failure, Model, Picture, Preview, Progress, Settings};

/// What a [`Painting`] hands over besides its finished [`Picture`]. The default is nothing more.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Delivery {
    has_previews: bool,
    surfaces: Vec<Surface>,
}

impl Delivery {
    /// Gives a [`Preview`] of every step. It is also drawn, stretched, wherever the picture will be.
    pub fn previews(self) -> Self {
        Self { has_previews: true, ..self }
    }

    /// Draws the picture into a texture of the model's device. The texture must have the picture's size, 8-bit
    /// RGBA or BGRA pixels, and the usage `COPY_DST`. The bytes are those of an sRGB picture.
    pub fn texture(mut self, texture: &wgpu::Texture) -> Self {
        self.surfaces.push(Surface::Texture(texture.clone()));
        self
    }

    /// Writes the picture to the start of a buffer of the model's device, which must have the usage `COPY_DST`.
    /// Its rows go from the top, with four bytes of RGBA for each pixel and no padding.
    pub fn buffer(mut self, buffer: &wgpu::Buffer) -> Self {
        self.surfaces.push(Surface::Buffer(buffer.clone()));
        self
    }

    fn draw(&self, gpu: &Gpu, pixels: &Pixels<'_>, size: (u32, u32)) -> Result<(), Error> {
        self.surfaces.iter().try_for_each(|surface| surface.draw(gpu, pixels, size))
    }
}

/// News of a [`Painting`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// After a [`Progress::Sampling`], no further step starts until the app has polled this event.
    Progress(Progress),
    /// A step's preview, which has already been drawn.
    Preview(Preview),
    /// The painting has ended, well or not, so [`Painting::finish`] will not block.
    Ended,
}

/// A picture in the making, from [`Model::start`]. Dropping it cancels it, and drops the model.
///
/// ```no_run
/// use diffc_runtime::{Delivery, Event, Model, Settings};
///
/// let mut painting = Model::load("site")?.start(Settings::default(), Delivery::default().previews());
/// // An app polls once in each of its frames.
/// loop {
///     match painting.poll() {
///         Some(Event::Preview(preview)) => println!("step {} of {}", preview.step, preview.steps),
///         Some(Event::Ended) => break,
///         _ => {}
///     }
/// }
/// let (model, picture) = painting.finish();
/// # Ok::<(), diffc_runtime::Error>(())
/// ```
pub struct Painting {
    events: mpsc::Receiver<Event>,
    /// Each message lets one step start. Once it is gone, the steps no longer wait.
    permits: Option<mpsc::Sender<()>>,
    cancel: Arc<AtomicBool>,
    /// It is absent once it has been joined.
    worker: Option<JoinHandle<(Model, Result<Picture, Failure>)>>,
}

impl Painting {
    pub(crate) fn start(mut model: Model, settings: Settings, delivery: Delivery) -> Self {
        let (sender, events) = mpsc::channel();
        let (permits, permitted) = mpsc::channel();
        let cancel = Arc::clone(&model.stages.gpu.queue.cancel);
        let worker = thread::spawn(move || {
            let outcome = paint(&mut model, &settings, &delivery, &sender, &permitted);
            (model, outcome)
        });
        Self { events, permits: Some(permits), cancel, worker: Some(worker) }
    }

    /// The next event, if there is one yet. It never blocks. After [`Event::Ended`], it gives that again.
    pub fn poll(&mut self) -> Option<Event> {
        match self.events.try_recv() {
            Ok(event) => {
                if let (Event::Progress(Progress::Sampling { .. }), Some(permits)) = (&event, &self.permits) {
                    // This fails only if the work has ended.
                    let _ = permits.send(());
                }
                Some(event)
            }
            Err(mpsc::TryRecvError::Empty) => None,
            Err(mpsc::TryRecvError::Disconnected) => Some(Event::Ended),
        }
    }

    /// Has the painting end soon with [`Error::Cancelled`], even in the middle of a step. It does not block.
    pub fn cancel(&mut self) {
        self.cancel.store(true, Ordering::Relaxed);
        self.permits = None;
    }

    /// Gives the model back, with the picture or its failure. It blocks until the painting has ended.
    pub fn finish(mut self) -> (Model, Result<Picture, Failure>) {
        self.permits = None;
        let Some(worker) = self.worker.take() else {
            unreachable!("only this call and a drop take the worker")
        };
        let ended = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.cancel.store(false, Ordering::Relaxed);
        ended
    }
}

impl Drop for Painting {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.cancel();
            // A thread that still used the device as the process ended could crash the driver.
            let _ = worker.join();
        }
    }
}

/// The work of the thread. A send fails only once the painting has been dropped, and that also cancels it.
fn paint(
    model: &mut Model,
    settings: &Settings,
    delivery: &Delivery,
    events: &mpsc::Sender<Event>,
    permits: &mpsc::Receiver<()>,
) -> Result<Picture, Failure> {
    let Model { artifact, stages } = model;
    let size = sampling::picture_size(artifact, settings)?;
    for surface in &delivery.surfaces {
        surface.check(size)?;
    }

    let cancel = Arc::clone(&stages.gpu.queue.cancel);
    let mut on_progress = |progress| {
        let _ = events.send(Event::Progress(progress));
        if matches!(progress, Progress::Sampling { .. }) {
            let _ = permits.recv();
        }
        if cancel.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let mut show = |gpu: &Gpu, preview: Preview| {
        let Preview { width, height, channels, .. } = preview;
        delivery.draw(gpu, &Pixels { width, height, channels, bytes: &preview.pixels }, size)?;
        let _ = events.send(Event::Preview(preview));
        Ok(())
    };
    let on_preview = delivery.has_previews.then_some(&mut show as sampling::OnPreview<'_>);
    let listeners = Listeners { observer: Observer(&mut on_progress), on_preview, probe: None };
    let picture = sampling::paint(artifact, stages, settings, listeners)?;

    let Picture { width, height, channels, .. } = picture;
    delivery.draw(&stages.gpu, &Pixels { width, height, channels, bytes: &picture.pixels }, size)?;
    Ok(picture)
}
