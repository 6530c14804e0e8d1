//! Submits work, waits for it, and proves that it ran.
//!
//! On Metal, wgpu takes work that failed for work that ran, and its results look like any others. So every
//! submission gets a number, which is written to the device after the writes before it. Its last dispatch then
//! raises a count, but only if that number is the next. The two words are the *tally*. Every result is read
//! together with the count, and a result whose count is not the host's is refused.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::faults::{Faults, caught};
use super::pace::Pace;
use crate::Error;
use crate::executor::Command;
use crate::format::TALLY_BYTES;

const TALLY_SHADER: &str = "
    struct Tally { number: u32, count: u32 }
    @group(0) @binding(0) var<storage, read_write> tally: Tally;
    @compute @workgroup_size(1) fn main() {
        if tally.number == tally.count + 1u { tally.count = tally.number; }
    }";

/// With this many submissions in flight the device never idles, and a cancel has little to outwait.
const IN_FLIGHT: usize = 3;

/// A wait looks at the device again after this share of the time that it has waited so far. It may be coarse
/// where other work is queued behind, and must be fine where the device then idles or is being timed.
const COARSE: u32 = 2;
const FINE: u32 = 32;
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Queue {
    pub(crate) inner: wgpu::Queue,
    device: wgpu::Device,
    faults: Arc<Faults>,
    /// While it is set, work ends with [`Error::Cancelled`] before its next submission.
    pub(crate) cancel: Arc<AtomicBool>,
    state: Mutex<State>,
}

struct State {
    /// It is made for the first submission.
    tally: Option<Tally>,
    /// The submissions so far.
    count: u32,
    in_flight: VecDeque<Flight>,
    /// When the last of those that have left `in_flight` was seen to end.
    last_end: Instant,
    pace: Pace,
}

struct Tally {
    buffer: wgpu::Buffer,
    command: Command,
}

/// A submission of a plan's dispatches, whose time has not been measured yet.
struct Flight {
    mark: Mark,
    cost: f64,
    submitted: Instant,
}

/// Tells when a submission has ended.
#[derive(Clone, Default)]
pub(crate) struct Mark(Arc<AtomicBool>);

impl Mark {
    fn is_reached(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

impl Queue {
    pub(super) fn new(device: &wgpu::Device, inner: wgpu::Queue, faults: &Arc<Faults>) -> Self {
        let state = State {
            tally: None,
            count: 0,
            in_flight: VecDeque::new(),
            last_end: Instant::now(),
            pace: Pace::new(),
        };
        let faults = Arc::clone(faults);
        Self { inner, device: device.clone(), faults, cancel: Arc::default(), state: Mutex::new(state) }
    }

    /// Takes over from the queue of a lost device.
    pub(super) fn succeed(&mut self, lost: &Self) {
        self.cancel = Arc::clone(&lost.cancel);
        self.state().pace = lost.state().pace.after_loss();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancel.load(Ordering::Relaxed)
    }

    /// Submits commands, as many at a time as the pace allows. It returns while the last few are in flight.
    pub(crate) fn run(&self, mut commands: &[Command]) -> Result<(), Error> {
        while !commands.is_empty() {
            self.land(IN_FLIGHT - 1, COARSE)?;
            if self.is_cancelled() {
                return Err(Error::Cancelled);
            }
            let allowance = self.state().pace.allowance();
            let mut cost = commands[0].cost;
            let mut count = 1;
            while let Some(next) = commands.get(count).filter(|next| cost + next.cost <= allowance) {
                cost += next.cost;
                count += 1;
            }
            let (batch, rest) = commands.split_at(count);
            let mark = self.submit(|encoder| Command::record_all(batch, encoder));
            self.state().in_flight.push_back(Flight { mark, cost, submitted: Instant::now() });
            commands = rest;
        }
        Ok(())
    }

    /// Makes one submission, after the writes so far. Its failure is kept for the next wait.
    pub(crate) fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Mark {
        self.submit_and_copy_tally(record, None)
    }

    fn submit_and_copy_tally(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
        copy: Option<(&wgpu::Buffer, u64)>,
    ) -> Mark {
        let mut state = self.state();
        let number = state.count.wrapping_add(1);
        let (submission, failure) = caught(&self.device, |device| {
            let tally = state.tally.get_or_insert_with(|| Tally::new(device));
            self.inner.write_buffer(&tally.buffer, 0, &number.to_le_bytes());
            let mut encoder = device.create_command_encoder(&Default::default());
            record(&mut encoder);
            Command::record_all(std::slice::from_ref(&tally.command), &mut encoder);
            if let Some((readback, offset)) = copy {
                encoder.copy_buffer_to_buffer(&tally.buffer, 0, readback, offset, TALLY_BYTES);
            }
            self.inner.submit([encoder.finish()])
        });
        if submission.is_some() {
            state.count = number;
        }
        match failure {
            Some(error) => self.faults.record(error),
            None if submission.is_none() => self.lose(),
            None => {}
        }
        drop(state);

        let mark = Mark::default();
        let reached = Arc::clone(&mark.0);
        self.inner.on_submitted_work_done(move || reached.store(true, Ordering::Release));
        mark
    }

    /// wgpu reports a loss only to the device's owner. Others see it by a submission that fails without an error.
    fn lose(&self) {
        self.faults.lose("it was lost, as when its driver is reset".into());
    }

    /// Waits for a submission and everything before it, while later ones keep the device busy.
    pub(crate) fn outwait(&self, mark: &Mark) -> Result<(), Error> {
        self.wait_for(mark, COARSE)
    }

    /// Waits for the last submission.
    pub(crate) fn wait(&self, mark: &Mark) -> Result<(), Error> {
        self.land(1, COARSE)?;
        self.land(0, FINE)?;
        self.wait_for(mark, FINE)
    }

    /// Waits until no more than this many submissions are in flight, and measures those that end.
    fn land(&self, most: usize, fineness: u32) -> Result<(), Error> {
        loop {
            let mut state = self.state();
            if state.in_flight.len() <= most {
                return self.faults.check();
            }
            let Some(flight) = state.in_flight.pop_front() else { return Ok(()) };
            drop(state);
            self.wait_for(&flight.mark, fineness)?;

            let mut state = self.state();
            let now = Instant::now();
            // If the host was busy, the work ended earlier than this. That errs towards shorter submissions.
            let seconds = (now - flight.submitted.max(state.last_end)).as_secs_f64();
            state.pace.measure(flight.cost, seconds);
            state.last_end = now;
        }
    }

    /// `Device::poll` panics if the device is lost meanwhile, and holds a lock that an app's frames need. An empty
    /// submission looks at the device just as well, and does neither.
    fn wait_for(&self, mark: &Mark, fineness: u32) -> Result<(), Error> {
        let start = Instant::now();
        while !mark.is_reached() {
            self.faults.check()?;
            match caught(&self.device, |_| self.inner.submit([])) {
                (_, Some(error)) => return Err(error),
                (None, None) => self.lose(),
                _ if mark.is_reached() => {}
                _ => std::thread::sleep((start.elapsed() / fineness).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
            }
        }
        self.faults.check()
    }

    /// Waits for everything submitted, and copies ranges of buffers to the host, end to end. `readback` must have
    /// room for them and for the tally.
    pub(crate) fn read<T: bytemuck::Pod>(
        &self,
        ranges: &[(&wgpu::Buffer, u64, u64)],
        readback: &wgpu::Buffer,
    ) -> Result<Vec<T>, Error> {
        self.faults.check()?;
        let total: u64 = ranges.iter().map(|&(_, _, bytes)| bytes).sum();
        let copy = |encoder: &mut wgpu::CommandEncoder| {
            let mut filled = 0;
            for &(buffer, offset, bytes) in ranges {
                encoder.copy_buffer_to_buffer(buffer, offset, readback, filled, bytes);
                filled += bytes;
            }
        };
        self.submit_and_copy_tally(copy, Some((readback, total)));
        self.faults.check()?;

        let mapped = Mark::default();
        let reached = Arc::clone(&mapped.0);
        let on_mapped = move |_| reached.store(true, Ordering::Release);
        self.faults.guard(&self.device, |_| readback.map_async(wgpu::MapMode::Read, .., on_mapped));
        let values = self.wait(&mapped).and_then(|()| self.proven(readback, total as usize));
        // After a failure the buffer may not be mapped, and then this fails too.
        caught(&self.device, |_| readback.unmap());
        values
    }

    /// The first bytes of a mapped buffer, if the tally after them shows that every submission ran.
    fn proven<T: bytemuck::Pod>(&self, readback: &wgpu::Buffer, bytes: usize) -> Result<Vec<T>, Error> {
        let expected = self.state().count.to_le_bytes();
        let problem = match readback.get_mapped_range(..) {
            Ok(view) if view[bytes + 4..bytes + 8] == expected => {
                return Ok(bytemuck::pod_collect_to_vec(&view[..bytes]));
            }
            Ok(_) => "it did not run all the work that it was given, as when it is short of memory or time",
            Err(_) => "a result could not be read back",
        };
        self.faults.lose(problem.into());
        Err(Error::Device(problem.into()))
    }
}

impl Tally {
    fn new(device: &wgpu::Device) -> Self {
        let label = Some("tally");
        let source = wgpu::ShaderSource::Wgsl(TALLY_SHADER.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let buffer = device.create_buffer(&wgpu::BufferDescriptor {
            label,
            size: TALLY_BYTES,
            usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        let command =
            Command::new(device, "tally", &pipeline, [buffer.as_entire_buffer_binding()], [1, 1, 1]);
        Self { buffer, command }
    }
}
