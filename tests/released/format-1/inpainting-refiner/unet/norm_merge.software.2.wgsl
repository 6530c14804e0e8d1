// One shader for 2 kernels, which differ only in `numbers`. The first is this:
// Group norm, 2 of 3: merges the moments of each of 2 groups by Chan's formula, into a scale and a shift per channel.
// moments: [2,2,3,8]
// gamma: [8]
// beta: [8]
// coefficients: [2,2,8]

@group(0) @binding(0) var<storage, read> moments: array<f32>;
@group(0) @binding(1) var<storage, read> gamma: array<f32>;
@group(0) @binding(2) var<storage, read> beta: array<f32>;
@group(0) @binding(3) var<storage, read_write> coefficients: array<f32>;

struct Moments { count: f32, mean: f32, squares: f32 }

fn load_moments(item: u32, first_channel: u32, part: u32) -> Moments {
    let row = (item * 2u + part / numbers.n0) * 3u;
    let channel = first_channel + part % numbers.n0;
    return Moments(moments[row * numbers.n1 + channel], moments[(row + 1u) * numbers.n1 + channel], moments[(row + 2u) * numbers.n1 + channel]);
}

var<workgroup> shares: array<f32, 8>;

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
    let index = group.x;
    let item = index / 2u;
    let first_channel = index % 2u * numbers.n0;

    // Sums are taken around one chunk's mean, which keeps them small.
    let pivot = load_moments(item, first_channel, 0u).mean;
    var count = 0.0;
    var sum = 0.0;
    for (var part = thread; part < numbers.n1; part += 8u) {
        let own = load_moments(item, first_channel, part);
        count += own.count;
        sum += own.count * (own.mean - pivot);
    }
    let total = team_sum(thread, count);
    let mean = pivot + team_sum(thread, sum) / total;

    var squares = 0.0;
    for (var part = thread; part < numbers.n1; part += 8u) {
        let own = load_moments(item, first_channel, part);
        squares += own.squares + own.count * (own.mean - mean) * (own.mean - mean);
    }
    let inverse_deviation = inverseSqrt(team_sum(thread, squares) / total + 1e-5);

    for (var channel = first_channel + thread; channel < first_channel + numbers.n0; channel += 8u) {
        let scale = gamma[channel] * inverse_deviation;
        coefficients[item * 2u * numbers.n1 + channel] = scale;
        coefficients[(item * 2u + 1u) * numbers.n1 + channel] = beta[channel] - mean * scale;
    }
}

struct Numbers { n0: u32, n1: u32, }
@group(0) @binding(4) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
