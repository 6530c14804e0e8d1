// One shader for 2 kernels, which differ only in `numbers`. The first is this:
// A copy between strided views, for transpose.
// input: [1,8,4,8]
// output: [1,8,4,8]

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;

fn gather_input(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(7u));
    let values = vec4f(input[row / 4u + row % 4u * numbers.n0 + inside.x * numbers.n1], input[row / 4u + row % 4u * numbers.n0 + inside.y * numbers.n1], input[row / 4u + row % 4u * numbers.n0 + inside.z * numbers.n1], input[row / 4u + row % 4u * numbers.n0 + inside.w * numbers.n1]);
    return select(vec4f(), values, columns == inside);
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    output[row * 2u + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let index = group.x * 64u + thread;
    if index >= numbers.n0 { return; }
    let row = index / 2u;
    let quad = index % 2u;
    finish(row, quad, gather_input(row, quad));
}

struct Numbers { n0: u32, n1: u32, }
@group(0) @binding(2) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
