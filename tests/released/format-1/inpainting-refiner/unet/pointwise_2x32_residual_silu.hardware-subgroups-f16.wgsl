// Pointwise functions.
// input: [1,32]
// output: [2,32]
// residual: [2,32]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(2) var<storage, read> residual: array<vec4f>;

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += residual[row * 8u + quad];
    value /= 1.0 + exp(min(-value, vec4f(80.0)));
    output[row * 8u + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 16u { return; }
    let row = index / 8u;
    let quad = index % 8u;
    finish(row, quad, input[quad]);
}
