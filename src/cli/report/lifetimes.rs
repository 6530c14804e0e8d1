//! When each range of a plan's buffers holds something that is still needed.
//!
//! A plan does not list its allocations, so they are found again by playing its dispatches. A write starts a lifetime,
//! and each read of those bytes makes it longer.

use diffc_runtime::internal::{Plan, Region, Storage};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Lifetime {
    buffer: usize,
    offset: u64,
    bytes: u64,
    /// The first and the last dispatch during which it is held.
    first: usize,
    last: usize,
    /// The name of the input that it holds, if it holds one.
    input: Option<String>,
    #[serde(skip)]
    was_read: bool,
}

impl Lifetime {
    fn new(region: &Region, first: usize, last: usize, input: Option<String>) -> Option<Self> {
        let Storage::Buffer(buffer) = region.storage else { return None };
        Some(Self { buffer, offset: region.offset, bytes: region.bytes, first, last, input, was_read: false })
    }

    fn meets(&self, region: &Region) -> bool {
        region.storage == Storage::Buffer(self.buffer)
            && region.offset < self.offset.saturating_add(self.bytes)
            && self.offset < region.offset.saturating_add(region.bytes)
    }
}

/// The name under which a shader writes a binding, if it does.
fn written_name(shader: &str, binding: usize) -> Option<&str> {
    let (_, rest) = shader.split_once(&format!("@binding({binding}) var<storage, read_write> "))?;
    rest.split(':').next()
}

/// Whether a shader updates a binding in place, as a contraction does with its residual.
fn reads(shader: &str, name: &str) -> bool {
    ["= ", "("].iter().any(|before| shader.contains(&format!("{before}{name}[")))
}

/// `shaders` has the text of each of the plan's pipelines.
pub(super) fn of(plan: &Plan, shaders: &[String]) -> Vec<Lifetime> {
    let end = plan.run().count().saturating_sub(1);
    let mut ended = Vec::new();
    for (name, region) in &plan.inputs {
        ended.extend(Lifetime::new(region, 0, end, Some(name.clone())));
    }
    let mut current: Vec<Lifetime> = Vec::new();
    for (time, dispatch) in plan.run().enumerate() {
        let shader = shaders.get(dispatch.pipeline).map_or("", String::as_str);
        for (binding, region) in dispatch.bindings.iter().enumerate() {
            let Some(name) = written_name(shader, binding) else {
                for read in current.iter_mut().filter(|lifetime| lifetime.meets(region)) {
                    // What the setup leaves for the step is read again by every later step.
                    let is_reread = read.first < plan.setup.len() && time >= plan.setup.len();
                    (read.last, read.was_read) = (if is_reread { end } else { time }, true);
                }
                continue;
            };
            let Some(written) = Lifetime::new(region, time, time, None) else { continue };
            // Several dispatches may each fill a part of one range, or update all of it.
            let is_same = |own: &&mut Lifetime| {
                (!own.was_read || reads(shader, name))
                    && (own.buffer, own.offset, own.bytes) == (written.buffer, written.offset, written.bytes)
            };
            match current.iter_mut().find(is_same) {
                Some(same) => same.last = time,
                None => {
                    ended.extend(current.extract_if(.., |lifetime| lifetime.meets(region)));
                    current.push(written);
                }
            }
        }
    }
    for lifetime in &mut current {
        if plan.outputs.values().any(|output| lifetime.meets(output)) {
            lifetime.last = end;
        }
    }
    ended.extend(current);
    ended
}
