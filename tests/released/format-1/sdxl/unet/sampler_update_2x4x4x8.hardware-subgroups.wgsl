// One sampling step: moves the sample on to the next timestep, in place.
// inputs: [2,4,4,8]
// predictions: [2,4,4,8]
// state: [128]
// noise: [128]
// history: [5,128]
// edit: [3,128]

@group(0) @binding(0) var<storage, read_write> inputs: array<f32>;
@group(0) @binding(1) var<storage, read> predictions: array<f32>;
@group(0) @binding(2) var<storage, read_write> state: array<f32>;
@group(0) @binding(3) var<storage, read> noise: array<f32>;
@group(0) @binding(4) var<storage, read_write> history: array<f32>;
@group(0) @binding(5) var<storage, read> edit: array<f32>;
@group(0) @binding(6) var<storage, read> c: Coefficients;
@group(0) @binding(7) var<storage, read_write> fault: atomic<u32>;

struct Slot {
    weight: f32,
    keep: f32,
    from_sample: f32,
    from_prediction: f32,
}

struct Coefficients {
    guidance: f32,
    clean_from_sample: f32,
    clean_from_prediction: f32,
    clip: f32,
    sample: f32,
    clean: f32,
    prediction: f32,
    noise: f32,
    original: f32,
    first_noise: f32,
    input: f32,
    slots: array<Slot, 5>,
}

// The clamp would hide a NaN or an infinity, and a comparison need not see one.
fn predicted(index: u32) -> f32 {
    let value = predictions[index];
    if (bitcast<u32>(value) & 0x7f800000u) == 0x7f800000u { atomicStore(&fault, 1u); }
    return value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 128u { return; }
    let current = state[index];
    var prediction = predicted(index);
    prediction += c.guidance * (predicted(128u + index) - prediction);
    let clean = clamp(c.clean_from_sample * current + c.clean_from_prediction * prediction, -c.clip, c.clip);
    var next = c.sample * current + c.clean * clean + c.prediction * prediction + c.noise * noise[index];
    for (var number = 0u; number < 5u; number++) {
        let slot = c.slots[number];
        let kept = history[number * 128u + index];
        next += slot.weight * kept;
        history[number * 128u + index] = slot.keep * kept + slot.from_sample * current + slot.from_prediction * prediction;
    }
    // Outside an inpainting's mask, the sample is the original with the next step's noise.
    let original = c.original * edit[128u + index] + c.first_noise * edit[256u + index];
    next = select(next, original, edit[index] > 0.5);
    state[index] = next;
    inputs[index] = c.input * next;
    inputs[128u + index] = c.input * next;
}
