// Winograd's convolution, 1 of 3: transforms each tile of the input.
// input0: [1,4,8,8]
// input1: [1,4,8,8]
// coefficients: [1,2,16]
// points: [16,8,16]

@group(0) @binding(0) var<storage, read> input0: array<vec4f>;
@group(0) @binding(1) var<storage, read> input1: array<vec4f>;
@group(0) @binding(2) var<storage, read> coefficients: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> points: array<vec4f>;

fn load_input(row: u32, quad: u32) -> vec4f {
    if quad < 2u { return input0[row * 2u + quad]; }
    return input1[row * 2u + quad - 2u];
}

// Coordinates before an edge wrap around.
fn pixel(item: u32, y: u32, x: u32, quad: u32, scale: vec4f, shift: vec4f) -> vec4f {
    let inside = y < 4u && x < 8u;
    var value = load_input(select(0u, (item * 4u + y) * 8u + x, inside), quad);
    value = fma(value, scale, shift);
    value /= 1.0 + exp(min(-value, vec4f(80.0)));
    return select(vec4f(), value, inside);
}

fn transform(v: array<vec4f, 4>) -> array<vec4f, 4> {
    return array(
        v[0] - v[2],
        v[1] + v[2],
        - v[1] + v[2],
        v[1] - v[3],
    );
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 32u { return; }
    let row = index / 4u;
    let quad = index % 4u;
    let tile = row + 0u;
    let item = tile / 8u;
    let top = tile / 4u % 2u * 2u;
    let left = tile % 4u * 2u;
    let scale = coefficients[item * 2u * 4u + quad];
    let shift = coefficients[(item * 2u + 1u) * 4u + quad];
    let first_y = top - 1u;
    let first_x = left - 1u;
    var line0: array<vec4f, 4>;
    var line1: array<vec4f, 4>;
    var line2: array<vec4f, 4>;
    var line3: array<vec4f, 4>;
    for (var y = 0u; y < 4u; y++) {
        line0 = line1;
        line1 = line2;
        line2 = line3;
        line3 = transform(array(pixel(item, first_y + y, first_x + 0u, quad, scale, shift), pixel(item, first_y + y, first_x + 1u, quad, scale, shift), pixel(item, first_y + y, first_x + 2u, quad, scale, shift), pixel(item, first_y + y, first_x + 3u, quad, scale, shift)));
    }
    for (var x = 0u; x < 4u; x++) {
        let column = transform(array(line0[0], line1[0], line2[0], line3[0]));
        points[((0u + x) * 8u + row) * 4u + quad] = column[0];
        points[((4u + x) * 8u + row) * 4u + quad] = column[1];
        points[((8u + x) * 8u + row) * 4u + quad] = column[2];
        points[((12u + x) * 8u + row) * 4u + quad] = column[3];
        line0 = array(line0[1], line0[2], line0[3], line0[3]);
        line1 = array(line1[1], line1[2], line1[3], line1[3]);
        line2 = array(line2[1], line2[2], line2[3], line2[3]);
        line3 = array(line3[1], line3[2], line3[3], line3[3]);
    }
}
