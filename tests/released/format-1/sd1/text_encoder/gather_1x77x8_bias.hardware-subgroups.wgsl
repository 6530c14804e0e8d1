// A table's row for each id from 0 to 613, and zeros for any other.
// ids: [1,77]
// table: [614,8]
// output: [1,77,8]
// bias: [1,77,8]

@group(0) @binding(0) var<storage, read> ids: array<f32>;
@group(0) @binding(1) var<storage, read> table: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(3) var<storage, read> bias: array<vec4f>;

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += bias[row * 2u + quad];
    output[row * 2u + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 154u { return; }
    let row = index / 2u;
    let quad = index % 2u;
    let wanted = floor(ids[row % 77u]) - 0.0;
    let entry = u32(clamp(wanted, 0.0, 613.0));
    finish(row, quad, select(vec4f(), table[entry * 2u + quad], f32(entry) == wanted));
}
