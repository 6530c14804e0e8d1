// A copy between strided views, for transpose.
// input: [1,8,16,4]
// output: [1,8,16,4]

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;

fn gather_input(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(3u));
    let values = vec4f(input[row + inside.x * 128u], input[row + inside.y * 128u], input[row + inside.z * 128u], input[row + inside.w * 128u]);
    return select(vec4f(), values, columns == inside);
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    output[row + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 128u { return; }
    let row = index;
    let quad = 0u;
    finish(row, quad, gather_input(row, quad));
}
