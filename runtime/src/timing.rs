//! Times dispatches by the device's own clock.

use wgpu::BufferUsages;

use crate::Error;
use crate::executor::Command;
use crate::format::{FLOP_BUDGET, TALLY_BYTES};
use crate::gpu::Gpu;

const DISPATCHES_PER_SUBMISSION: usize = 64;

/// When each command started and ended, in nanoseconds.
pub(crate) fn time(gpu: &Gpu, commands: &[Command]) -> Result<Vec<[f64; 2]>, Error> {
    if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
        return Err(Error::Unsupported(format!(
            "{} has no timestamp queries to time kernels with",
            gpu.description
        )));
    }
    let (count, period) =
        (2 * DISPATCHES_PER_SUBMISSION as u32, f64::from(gpu.queue.inner.get_timestamp_period()));
    let query_set = &gpu.guarded(|device| {
        device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count,
        })
    });
    let resolved =
        gpu.buffer("timestamps", 8 * u64::from(count), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
    let readback = gpu.buffer("readback", resolved.size() + TALLY_BYTES, BufferUsages::MAP_READ);

    let mut ticks: Vec<u64> = Vec::new();
    for commands in batches(commands) {
        gpu.queue.submit(|encoder| {
            for (first, command) in (0..).step_by(2).zip(commands) {
                let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: Some(first),
                    end_of_pass_write_index: Some(first + 1),
                });
                command.record(
                    &mut encoder
                        .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes }),
                );
            }
            encoder.resolve_query_set(query_set, 0..2 * commands.len() as u32, &resolved, 0);
        });
        ticks.extend(gpu.queue.read::<u64>(&[(&resolved, 0, 16 * commands.len() as u64)], &readback)?);
    }
    let since_first = |tick: u64| tick.saturating_sub(ticks[0]) as f64 * period;
    Ok(ticks.as_chunks().0.iter().map(|pair: &[u64; 2]| pair.map(since_first)).collect())
}

/// The commands of each submission. Few are recorded together, so that no watchdog wakes.
fn batches(mut rest: &[Command]) -> impl Iterator<Item = &[Command]> {
    std::iter::from_fn(move || {
        let mut cost = 0.0;
        let fitting = rest.iter().take(DISPATCHES_PER_SUBMISSION).take_while(|command| {
            cost += command.cost;
            cost <= FLOP_BUDGET as f64
        });
        rest.split_off(..fitting.count().max(1))
    })
}
