//! What an adapter does at best, for a profile to be read against.

use serde::Serialize;
use wgpu::BufferUsages;

use crate::executor::Command;
use crate::gpu::Gpu;
use crate::{Error, timing};

/// An adapter's limits.
#[derive(Clone, Copy, Serialize)]
pub struct Peaks {
    /// Of `fma`s.
    pub gflop_per_s: f64,
    /// Of a copy, read and written.
    pub gb_per_s: f64,
}

const CHAINS: usize = 12;
const TURNS: usize = 2048;
const COPIED_BYTES: u64 = 64 << 20;

impl Peaks {
    /// A loop of independent `fma`s, made longer until it is long enough to time; then a copy.
    pub fn measure(gpu: &Gpu) -> Result<Self, Error> {
        let each = |line: &dyn Fn(usize) -> String| (0..CHAINS).map(line).collect::<String>();
        let entry = "@group(0) @binding(0) var<storage, read_write> data: array<vec4f>;
            @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {";
        let arithmetic = format!(
            "{entry} let own = data[id.x % 64u]; {} for (var turn = 0u; turn < {}u; turn++) {{ {} }}
            if {}0.0 == -1.0 {{ data[0] = own; }} }}",
            each(&|n| format!("var v{n} = own.x + {n}.0;")),
            TURNS / 16,
            each(&|n| format!("v{n} = fma(v{n}, own.y, own.z);")).repeat(16),
            each(&|n| format!("v{n} + ")),
        );
        let (mut workgroups, mut nanoseconds) = (64, 0.0);
        while workgroups < 32_768 && nanoseconds < 1e7 {
            workgroups *= 2;
            nanoseconds = time_shader(gpu, &arithmetic, 1024, workgroups)?;
        }
        let half = COPIED_BYTES / 32;
        let copy = format!("{entry} data[{half}u + id.x] = data[id.x]; }}");
        Ok(Self {
            gflop_per_s: f64::from(workgroups) * (64 * 2 * CHAINS * TURNS) as f64 / nanoseconds,
            gb_per_s: COPIED_BYTES as f64 / time_shader(gpu, &copy, COPIED_BYTES, half as u32 / 64)?,
        })
    }
}

/// The nanoseconds of the quickest of a few runs of a shader, whose one binding is a buffer of zeros.
fn time_shader(gpu: &Gpu, source: &str, bytes: u64, workgroups: u32) -> Result<f64, Error> {
    let pipeline = gpu.pipeline("probe", source)?;
    let buffer = gpu.buffer("probe", bytes, BufferUsages::STORAGE);
    let ranges = [buffer.as_entire_buffer_binding()];
    let command = gpu.guarded(|device| Command::new(device, "probe", &pipeline, ranges, [workgroups, 1, 1]));
    let spans = timing::time(gpu, &vec![command; 5])?;
    Ok(spans.iter().map(|[start, end]| end - start).fold(f64::MAX, f64::min))
}
