// Pointwise functions.
// input: [1,77]
// output: [1,77]
// bias: [1,1]
// at_most: [1,77]

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;
@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read> at_most: array<f32>;

fn gather_input(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(76u));
    let values = vec4f(input[inside.x], input[inside.y], input[inside.z], input[inside.w]);
    return select(vec4f(), values, columns == inside);
}

fn scatter_output(row: u32, quad: u32, values: vec4f) {
    output[quad * 4u + 0u] = values.x;
    if quad * 4u + 1u < 77u { output[quad * 4u + 1u] = values.y; }
    if quad * 4u + 2u < 77u { output[quad * 4u + 2u] = values.z; }
    if quad * 4u + 3u < 77u { output[quad * 4u + 3u] = values.w; }
}

fn gather_bias(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(76u));
    let values = vec4f(bias[0u], bias[0u], bias[0u], bias[0u]);
    return select(vec4f(), values, columns == inside);
}

fn gather_at_most(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(76u));
    let values = vec4f(at_most[inside.x], at_most[inside.y], at_most[inside.z], at_most[inside.w]);
    return select(vec4f(), values, columns == inside);
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += gather_bias(row, quad);
    value = min(value, gather_at_most(row, quad));
    scatter_output(row, quad, value);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 20u { return; }
    let row = index / 20u;
    let quad = index % 20u;
    finish(row, quad, gather_input(row, quad));
}
