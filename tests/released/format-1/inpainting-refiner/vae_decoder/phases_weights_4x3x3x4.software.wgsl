// Transforms a 3×3 convolution's weights, when the stage is loaded.
// weights: f16[4,3,3,4], stored in blocks as [1,36,32]

@group(0) @binding(0) var<storage, read> weights: array<vec2u>;
@group(0) @binding(1) var<storage, read_write> derived: array<vec4f>;

fn load_right(k: u32, quad: u32) -> vec4f {
    let stored = weights[(quad / 8u * 36u + k) * 8u + quad % 8u];
    return vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y));
}

fn transform(v: array<vec4f, 3>) -> array<vec4f, 4> {
    return array(
        v[0],
        v[1] + v[2],
        v[0] + v[1],
        v[2],
    );
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let index = group.x * 64u + thread;
    if index >= 32u { return; }
    let block = index / 32u;
    let term = index / 8u % 4u;
    let quad = block * 8u + index % 8u;
    var line0: array<vec4f, 4>;
    var line1: array<vec4f, 4>;
    var line2: array<vec4f, 4>;
    for (var y = 0u; y < numbers.n0; y++) {
        line0 = line1;
        line1 = line2;
        line2 = transform(array(load_right((y * 3u + 0u) * 4u + term, quad), load_right((y * 3u + 1u) * 4u + term, quad), load_right((y * 3u + 2u) * 4u + term, quad)));
    }
    for (var x = 0u; x < numbers.n1; x++) {
        let column = transform(array(line0[0], line1[0], line2[0]));
        derived[((((0u + x / 2u) * 1u + block) * 4u + 0u + x % 2u) * 4u + term) * 8u + index % 8u] = column[0];
        derived[((((0u + x / 2u) * 1u + block) * 4u + 2u + x % 2u) * 4u + term) * 8u + index % 8u] = column[1];
        derived[((((2u + x / 2u) * 1u + block) * 4u + 0u + x % 2u) * 4u + term) * 8u + index % 8u] = column[2];
        derived[((((2u + x / 2u) * 1u + block) * 4u + 2u + x % 2u) * 4u + term) * 8u + index % 8u] = column[3];
        line0 = array(line0[1], line0[2], line0[3], line0[3]);
        line1 = array(line1[1], line1[2], line1[3], line1[3]);
        line2 = array(line2[1], line2[2], line2[3], line2[3]);
    }
}

struct Numbers { n0: u32, n1: u32, }
@group(0) @binding(2) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
