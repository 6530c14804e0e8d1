// One shader for 2 kernels, which differ only in `numbers`. The first is this:
// Group norm, 3 of 3: applies each channel's scale and shift.
// input: [1,4,8,4]
// coefficients: [1,2,4]
// output: [1,4,8,4]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read> coefficients: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;

fn load_input(row: u32, quad: u32) -> vec4f {
    return input[row + quad];
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value /= 1.0 + exp(min(-value, vec4f(80.0)));
    output[row + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let index = group.x * 64u + thread;
    if index >= numbers.n0 { return; }
    let row = index;
    let quad = 0u;
    let item = row / numbers.n0;
    finish(row, quad, fma(load_input(row, quad), coefficients[item * 2u + quad], coefficients[item * 2u + 1u + quad]));
}

struct Numbers { n0: u32, }
@group(0) @binding(3) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
