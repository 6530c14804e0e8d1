// A copy between strided views, for transpose.
// input: [1,3,8,16]
// output: [1,3,8,16]

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;

fn gather_input(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(15u));
    let values = vec4f(input[row / 8u + row % 8u * 48u + inside.x * 3u], input[row / 8u + row % 8u * 48u + inside.y * 3u], input[row / 8u + row % 8u * 48u + inside.z * 3u], input[row / 8u + row % 8u * 48u + inside.w * 3u]);
    return select(vec4f(), values, columns == inside);
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    output[row * 4u + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 96u { return; }
    let row = index / 4u;
    let quad = index % 4u;
    finish(row, quad, gather_input(row, quad));
}
