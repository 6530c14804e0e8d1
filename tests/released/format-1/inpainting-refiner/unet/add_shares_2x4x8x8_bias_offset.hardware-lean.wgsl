// One shader for 2 kernels, which differ only in `numbers`. The first is this:
// Adds up the shares of a sum.
// shares: [2,64,8]
// output: [2,4,8,8]
// bias: [1,1,1,8]
// offset: [2,1,1,8]

@group(0) @binding(0) var<storage, read> shares: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(2) var<storage, read> bias: array<vec4f>;
@group(0) @binding(3) var<storage, read> offset: array<vec4f>;

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += bias[quad];
    value += offset[numbers.n0 + row / 32u * 6u + quad];
    output[row * 2u + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 128u { return; }
    let row = index / 2u;
    let quad = index % 2u;
    var sums = vec4f();
    sums += shares[row * 2u + quad];
    sums += shares[(row + 64u) * 2u + quad];
    finish(row, quad, sums);
}

struct Numbers { n0: u32, }
@group(0) @binding(4) var<uniform> numbers: Numbers;
