// Pointwise functions.
// input: [1,8]
// output: [1,8]
// residual: [1,8]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(2) var<storage, read> residual: array<vec4f>;

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += residual[quad];
    output[quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 2u { return; }
    let row = index / 2u;
    let quad = index % 2u;
    finish(row, quad, input[quad]);
}
