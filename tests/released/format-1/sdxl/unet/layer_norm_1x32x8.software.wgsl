// Layer norm, along each row.
// input: [1,32,8]
// gamma: [8]
// beta: [8]
// output: [1,32,8]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read> gamma: array<vec4f>;
@group(0) @binding(2) var<storage, read> beta: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4f>;

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    output[row * 2u + quad] = value;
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
    let row = group.x;
    var sums = vec4f();
    for (var quad = thread; quad < numbers.n0; quad += 8u) {
        sums += input[row * 2u + quad];
    }
    let mean = team_sum(thread, dot(sums, vec4f(1.0))) / 8.0;

    var squares = 0.0;
    for (var quad = thread; quad < numbers.n0; quad += 8u) {
        let deviations = input[row * 2u + quad] - mean;
        squares += dot(deviations, deviations);
    }
    let inverse_deviation = inverseSqrt(team_sum(thread, squares) / 8.0 + 1e-5);

    for (var quad = thread; quad < numbers.n0; quad += 8u) {
        finish(row, quad, fma((input[row * 2u + quad] - mean) * inverse_deviation, gamma[quad], beta[quad]));
    }
}

struct Numbers { n0: u32, }
@group(0) @binding(4) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
