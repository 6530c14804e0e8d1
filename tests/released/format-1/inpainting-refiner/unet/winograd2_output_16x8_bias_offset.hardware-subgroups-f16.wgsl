// One shader for 2 kernels, which differ only in `numbers`. The first is this:
// Winograd's convolution, 3 of 3: turns each tile's products into its results.
// points: [16,16,8]
// output: [2,4,8,8]
// bias: [1,1,1,8]
// offset: [2,1,1,8]

@group(0) @binding(0) var<storage, read> points: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(2) var<storage, read> bias: array<vec4f>;
@group(0) @binding(3) var<storage, read> offset: array<vec4f>;

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += bias[quad];
    value += offset[numbers.n0 + row / 32u * 6u + quad];
    output[row * 2u + quad] = value;
}

fn transform(v: array<vec4f, 4>) -> array<vec4f, 2> {
    return array(
        v[0] + v[1] + v[2],
        v[1] - v[2] - v[3],
    );
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 32u { return; }
    let row = index / 2u;
    let quad = index % 2u;
    let tile = row + 0u;
    let item = tile / 8u;
    let top = tile / 4u % 2u * 2u;
    let left = tile % 4u * 2u;
    var line0: array<vec4f, 2>;
    var line1: array<vec4f, 2>;
    var line2: array<vec4f, 2>;
    var line3: array<vec4f, 2>;
    for (var y = 0u; y < 4u; y++) {
        line0 = line1;
        line1 = line2;
        line2 = line3;
        line3 = transform(array(points[((y * 4u + 0u) * 16u + row) * 2u + quad], points[((y * 4u + 1u) * 16u + row) * 2u + quad], points[((y * 4u + 2u) * 16u + row) * 2u + quad], points[((y * 4u + 3u) * 16u + row) * 2u + quad]));
    }
    for (var x = 0u; x < 2u; x++) {
        let column = transform(array(line0[0], line1[0], line2[0], line3[0]));
        finish((item * 4u + top + 0u) * 8u + left + x, quad, column[0]);
        finish((item * 4u + top + 1u) * 8u + left + x, quad, column[1]);
        line0 = array(line0[1], line0[1]);
        line1 = array(line1[1], line1[1]);
        line2 = array(line2[1], line2[1]);
        line3 = array(line3[1], line3[1]);
    }
}

struct Numbers { n0: u32, }
@group(0) @binding(4) var<uniform> numbers: Numbers;
