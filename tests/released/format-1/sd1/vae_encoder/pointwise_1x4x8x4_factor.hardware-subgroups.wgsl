// Pointwise functions.
// input: [1,4,8,4]
// output: [1,4,8,4]
// factor: [1,1,1,1]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(2) var<storage, read> factor: array<f32>;

fn gather_factor(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(3u));
    let values = vec4f(factor[0u], factor[0u], factor[0u], factor[0u]);
    return select(vec4f(), values, columns == inside);
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value *= gather_factor(row, quad);
    output[row + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 32u { return; }
    let row = index;
    let quad = 0u;
    finish(row, quad, input[row + quad]);
}
