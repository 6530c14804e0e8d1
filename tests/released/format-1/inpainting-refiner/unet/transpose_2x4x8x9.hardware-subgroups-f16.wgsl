// A copy between strided views, for transpose.
// input: [2,4,8,9]
// output: [2,4,8,9]

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

fn gather_input(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(8u));
    let values = vec4f(input[row / 32u * 288u + row % 32u + inside.x * 32u], input[row / 32u * 288u + row % 32u + inside.y * 32u], input[row / 32u * 288u + row % 32u + inside.z * 32u], input[row / 32u * 288u + row % 32u + inside.w * 32u]);
    return select(vec4f(), values, columns == inside);
}

fn scatter_output(row: u32, quad: u32, values: vec4f) {
    output[row * 9u + quad * 4u + 0u] = values.x;
    if quad * 4u + 1u < 9u { output[row * 9u + quad * 4u + 1u] = values.y; }
    if quad * 4u + 2u < 9u { output[row * 9u + quad * 4u + 2u] = values.z; }
    if quad * 4u + 3u < 9u { output[row * 9u + quad * 4u + 3u] = values.w; }
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    scatter_output(row, quad, value);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 192u { return; }
    let row = index / 3u;
    let quad = index % 3u;
    finish(row, quad, gather_input(row, quad));
}
