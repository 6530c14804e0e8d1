// Where each row's largest element first occurs.
// input: [1,77]
// output: [1,1]

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 1u { return; }
    var best = 0u;
    for (var column = 1u; column < 77u; column++) {
        if input[column] > input[best] { best = column; }
    }
    output[0u] = f32(best);
}
