// Group norm, 2 of 3: merges the moments of each of 1 groups by Chan's formula, into a scale and a shift per channel.
// moments: [1,2,3,4]
// gamma: [4]
// beta: [4]
// coefficients: [1,2,4]

@group(0) @binding(0) var<storage, read> moments: array<f32>;
@group(0) @binding(1) var<storage, read> gamma: array<f32>;
@group(0) @binding(2) var<storage, read> beta: array<f32>;
@group(0) @binding(3) var<storage, read_write> coefficients: array<f32>;

struct Moments { count: f32, mean: f32, squares: f32 }

fn load_moments(item: u32, first_channel: u32, part: u32) -> Moments {
    let row = (item * 2u + part / 4u) * 3u;
    let channel = first_channel + part % 4u;
    return Moments(moments[row * 4u + channel], moments[(row + 1u) * 4u + channel], moments[(row + 2u) * 4u + channel]);
}

var<workgroup> shares: array<f32, 64>;

fn team_sum(thread: u32, value: f32) -> f32 {
    let own = subgroupAdd(value);
    let lane = subgroupExclusiveAdd(1u);
    let lanes = subgroupAdd(1u);
    shares[thread] = select(0.0, own, lane == 0u);
    workgroupBarrier();
    var part = 0.0;
    for (var other = lane; other < 64u; other += lanes) { part = part + shares[other]; }
    workgroupBarrier();
    return subgroupAdd(part);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x;
    let item = index / 1u;
    let first_channel = index % 1u * 4u;

    // Sums are taken around one chunk's mean, which keeps them small.
    let pivot = load_moments(item, first_channel, 0u).mean;
    var count = 0.0;
    var sum = 0.0;
    for (var part = thread; part < 8u; part += 64u) {
        let own = load_moments(item, first_channel, part);
        count += own.count;
        sum += own.count * (own.mean - pivot);
    }
    let total = team_sum(thread, count);
    let mean = pivot + team_sum(thread, sum) / total;

    var squares = 0.0;
    for (var part = thread; part < 8u; part += 64u) {
        let own = load_moments(item, first_channel, part);
        squares += own.squares + own.count * (own.mean - mean) * (own.mean - mean);
    }
    let inverse_deviation = inverseSqrt(team_sum(thread, squares) / total + 1e-6);

    for (var channel = first_channel + thread; channel < first_channel + 4u; channel += 64u) {
        let scale = gamma[channel] * inverse_deviation;
        coefficients[item * 2u * 4u + channel] = scale;
        coefficients[(item * 2u + 1u) * 4u + channel] = beta[channel] - mean * scale;
    }
}
