// Attention: softmax(0.35355338 · scores) along each row, in place.
// scores: [2,1,32,32]

@group(0) @binding(0) var<storage, read_write> scores: array<f32>;

var<workgroup> shares: array<f32, 8>;

fn team_max(thread: u32, value: f32) -> f32 {
    shares[thread] = value;
    workgroupBarrier();
    for (var width = 4u; width > 0u; width /= 2u) {
        if thread < width { shares[thread] = max(shares[thread], shares[thread + width]); }
        workgroupBarrier();
    }
    let result = shares[0];
    workgroupBarrier();
    return result;
}

fn team_sum(thread: u32, value: f32) -> f32 {
    shares[thread] = value;
    workgroupBarrier();
    for (var width = 4u; width > 0u; width /= 2u) {
        if thread < width { shares[thread] = shares[thread] + shares[thread + width]; }
        workgroupBarrier();
    }
    let result = shares[0];
    workgroupBarrier();
    return result;
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let row = group.x;
    let visible = 32u;
    var largest = -3e38;
    for (var key = thread; key < visible; key += 8u) {
        largest = max(largest, scores[row * 32u + key]);
    }
    largest = team_max(thread, largest);

    var total = 0.0;
    for (var key = thread; key < visible; key += 8u) {
        let share = exp((scores[row * 32u + key] - largest) * 0.35355338);
        scores[row * 32u + key] = share;
        total += share;
    }
    let normaliser = 1.0 / team_sum(thread, total);

    for (var key = thread; key < numbers.n0; key += 8u) {
        scores[row * 32u + key] = select(0.0, scores[row * 32u + key] * normaliser, key < visible);
    }
}

struct Numbers { n0: u32, }
@group(0) @binding(1) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
