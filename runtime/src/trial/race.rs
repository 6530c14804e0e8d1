//! Checks and times trials on the device. It uses the wall clock, since not every device has timestamps.
//! `runtime/web/src/race.js` follows the same rules.

use std::time::Instant;

use wgpu::BufferUsages;

use super::{Entrant, Verdict};
use crate::Error;
use crate::executor::Command;
use crate::format::TALLY_BYTES;
use crate::gpu::Gpu;

/// How many times as fast as a plainer trial another must be.
const MARGIN: f64 = 1.1;

/// A lap is one submission of equal dispatches. It counts if it lasts this many waits for an idle device.
const WAITS_PER_LAP: f64 = 10.0;
const SHORTEST_LAP_MS: f64 = 2.0;
const LONGEST_LAP_MS: f64 = 400.0;
const MAX_DISPATCHES: u32 = 8192;

const LAPS: usize = 3;
const MAX_ROUNDS: usize = 12;
/// After this long, one lap of each trial is enough.
const PATIENCE_MS: f64 = 500.0;

/// A trial that works, and its times so far.
struct Runner {
    /// Its place among the entrants.
    place: usize,
    command: Command,
    /// The dispatches in one lap.
    dispatches: u32,
    /// The milliseconds of each lap that counts.
    laps: Vec<f64>,
}

impl Runner {
    /// The time of one dispatch in the best lap, if `wait_ms` of that lap was not work.
    fn pace(&self, wait_ms: f64) -> Option<f64> {
        let best = self.laps.iter().copied().min_by(f64::total_cmp)?;
        Some((best - wait_ms) / f64::from(self.dispatches))
    }
}

/// A verdict for each entrant. They are listed with the plainest last.
pub(super) fn run(gpu: &Gpu, entrants: &[Entrant<'_>]) -> Result<Vec<Verdict>, Error> {
    // An earlier failure must not be laid to a trial.
    gpu.finish()?;
    let mut runners = Vec::new();
    for (place, entrant) in entrants.iter().enumerate().rev() {
        match checked_command(gpu, entrant) {
            Ok(Some(command)) => runners.push(Runner { place, command, dispatches: 1, laps: Vec::new() }),
            Ok(None) => {}
            Err(Error::Device(_)) if !gpu.is_lost() => {}
            Err(error) => return Err(error),
        }
    }

    let mut verdicts = vec![Verdict::Broken; entrants.len()];
    let wait_ms = if runners.len() > 1 { time(gpu, &mut runners)? } else { 0.0 };
    let mut leader: Option<&Runner> = None;
    for runner in &runners {
        if leader.is_none_or(|leader| is_clearly_faster(runner, leader, wait_ms)) {
            verdicts[runner.place] = Verdict::Fast;
            leader = Some(runner);
        } else {
            verdicts[runner.place] = Verdict::Slow;
        }
    }
    Ok(verdicts)
}

/// Nobody knows how much of a lap was waiting, so the plainer trial has the benefit of the doubt.
fn is_clearly_faster(runner: &Runner, plainer: &Runner, wait_ms: f64) -> bool {
    match (runner.pace(0.0), plainer.pace(wait_ms)) {
        (Some(at_most), Some(at_least)) => at_most * MARGIN <= at_least,
        _ => false,
    }
}

/// A trial's dispatch, if it gives what is expected. This first run also warms the driver up.
fn checked_command(gpu: &Gpu, Entrant { trial, source }: &Entrant<'_>) -> Result<Option<Command>, Error> {
    let pipeline = gpu.pipeline(&trial.shader, source)?;
    let mut buffers = Vec::new();
    for wanted in &trial.buffers {
        let buffer = gpu.buffer("trial", wanted.bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        gpu.write(&buffer, 0, bytemuck::cast_slice(&vec![wanted.fill; wanted.bytes as usize / 4]));
        buffers.push(buffer);
    }
    let Some(result) = buffers.last() else { return Ok(None) };
    let readback = gpu.buffer("readback", result.size() + TALLY_BYTES, BufferUsages::MAP_READ);
    let ranges = buffers.iter().map(wgpu::Buffer::as_entire_buffer_binding);
    let command = gpu.guarded(|device| Command::new(device, "trial", &pipeline, ranges, trial.workgroups));
    gpu.check()?;

    lap(gpu, &command, 1)?;
    let values: Vec<f32> = gpu.queue.read(&[(result, 0, result.size())], &readback)?;
    Ok(values.iter().all(|&value| value == trial.expected).then_some(command))
}

/// Runs laps in turns, so that a change in the device's clock touches all alike. Gives the time of a bare wait.
fn time(gpu: &Gpu, runners: &mut [Runner]) -> Result<f64, Error> {
    let start = Instant::now();
    let mut wait_ms = f64::INFINITY;
    for _ in 0..LAPS {
        wait_ms = wait_ms.min(lap(gpu, &runners[0].command, 0)?);
    }
    let least_ms = (WAITS_PER_LAP * wait_ms).clamp(SHORTEST_LAP_MS, LONGEST_LAP_MS);

    for _ in 0..MAX_ROUNDS {
        let wanted_laps = if milliseconds(start) < PATIENCE_MS { LAPS } else { 1 };
        for runner in runners.iter_mut().filter(|runner| runner.laps.len() < wanted_laps) {
            let lap_ms = lap(gpu, &runner.command, runner.dispatches)?;
            if lap_ms >= least_ms || runner.dispatches == MAX_DISPATCHES {
                runner.laps.push(lap_ms);
            } else {
                // It aims a little over, so that the next lap is likely to count.
                let growth = (1.25 * least_ms / lap_ms).min(8.0);
                runner.dispatches = MAX_DISPATCHES.min((f64::from(runner.dispatches) * growth).ceil() as u32);
                runner.laps.clear();
            }
        }
    }
    Ok(wait_ms)
}

/// The milliseconds that the device takes over some equal dispatches.
fn lap(gpu: &Gpu, command: &Command, dispatches: u32) -> Result<f64, Error> {
    let start = Instant::now();
    gpu.queue.wait(&gpu.queue.submit(|encoder| {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for _ in 0..dispatches {
            command.record(&mut pass);
        }
    }))?;
    Ok(milliseconds(start))
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}
