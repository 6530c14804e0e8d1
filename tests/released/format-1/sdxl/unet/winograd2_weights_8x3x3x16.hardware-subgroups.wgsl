// Transforms a 3×3 convolution's weights, when the stage is loaded.
// weights: f32[8,3,3,16], stored in blocks as [1,144,32]

@group(0) @binding(0) var<storage, read> weights: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> derived: array<vec4f>;

fn load_right(k: u32, quad: u32) -> vec4f {
    let stored = weights[(quad / 8u * 144u + k) * 8u + quad % 8u];
    return stored;
}

fn transform(v: array<vec4f, 3>) -> array<vec4f, 4> {
    return array(
        v[0],
        0.5 * v[0] + 0.5 * v[1] + 0.5 * v[2],
        0.5 * v[0] - 0.5 * v[1] + 0.5 * v[2],
        v[2],
    );
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 128u { return; }
    let block = index / 128u;
    let term = index / 8u % 16u;
    let quad = block * 8u + index % 8u;
    var line0: array<vec4f, 4>;
    var line1: array<vec4f, 4>;
    var line2: array<vec4f, 4>;
    for (var y = 0u; y < 3u; y++) {
        line0 = line1;
        line1 = line2;
        line2 = transform(array(load_right((y * 3u + 0u) * 16u + term, quad), load_right((y * 3u + 1u) * 16u + term, quad), load_right((y * 3u + 2u) * 16u + term, quad)));
    }
    for (var x = 0u; x < 4u; x++) {
        let column = transform(array(line0[0], line1[0], line2[0]));
        derived[((((0u + x / 1u) * 1u + block) * 1u + 0u + x % 1u) * 16u + term) * 8u + index % 8u] = column[0];
        derived[((((4u + x / 1u) * 1u + block) * 1u + 0u + x % 1u) * 16u + term) * 8u + index % 8u] = column[1];
        derived[((((8u + x / 1u) * 1u + block) * 1u + 0u + x % 1u) * 16u + term) * 8u + index % 8u] = column[2];
        derived[((((12u + x / 1u) * 1u + block) * 1u + 0u + x % 1u) * 16u + term) * 8u + index % 8u] = column[3];
        line0 = array(line0[1], line0[2], line0[3], line0[3]);
        line1 = array(line1[1], line1[2], line1[3], line1[3]);
        line2 = array(line2[1], line2[2], line2[3], line2[3]);
    }
}
