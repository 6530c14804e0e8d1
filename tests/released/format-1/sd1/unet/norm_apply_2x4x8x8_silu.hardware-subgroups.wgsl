// Group norm, 3 of 3: applies each channel's scale and shift.
// input: [2,4,8,8]
// coefficients: [2,2,8]
// output: [2,4,8,8]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read> coefficients: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;

fn load_input(row: u32, quad: u32) -> vec4f {
    return input[row * 2u + quad];
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value /= 1.0 + exp(min(-value, vec4f(80.0)));
    output[row * 2u + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 128u { return; }
    let row = index / 2u;
    let quad = index % 2u;
    let item = row / 32u;
    finish(row, quad, fma(load_input(row, quad), coefficients[item * 2u * 2u + quad], coefficients[(item * 2u + 1u) * 2u + quad]));
}
