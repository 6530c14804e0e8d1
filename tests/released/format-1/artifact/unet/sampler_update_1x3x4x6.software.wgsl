// One sampling step: moves the sample on to the next timestep, in place.
// samples: [1,3,4,6]
// predictions: [1,3,4,6]
// noise: [1,3,4,6]

@group(0) @binding(0) var<storage, read_write> samples: array<f32>;
@group(0) @binding(1) var<storage, read> predictions: array<f32>;
@group(0) @binding(2) var<storage, read> noise: array<f32>;
@group(0) @binding(3) var<storage, read> c: Coefficients;
@group(0) @binding(4) var<storage, read_write> fault: atomic<u32>;

struct Coefficients {
    clean_from_sample: f32,
    clean_from_prediction: f32,
    clip: f32,
    sample: f32,
    clean: f32,
    prediction: f32,
    noise: f32,
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 72u { return; }
    let current = samples[index];
    let prediction = predictions[index];
    // The clamp would hide a NaN or an infinity, and a comparison need not see one.
    if (bitcast<u32>(prediction) & 0x7f800000u) == 0x7f800000u { atomicStore(&fault, 1u); }
    let clean = clamp(c.clean_from_sample * current + c.clean_from_prediction * prediction, -c.clip, c.clip);
    samples[index] = c.sample * current + c.clean * clean + c.prediction * prediction + c.noise * noise[index];
}
