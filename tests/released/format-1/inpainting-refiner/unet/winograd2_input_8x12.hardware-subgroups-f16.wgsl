// Winograd's convolution, 1 of 3: transforms each tile of the input.
// input: [1,4,8,9]
// points: [16,8,12]

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> points: array<vec4f>;

fn gather_input(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(8u));
    let values = vec4f(input[row * 9u + inside.x], input[row * 9u + inside.y], input[row * 9u + inside.z], input[row * 9u + inside.w]);
    return select(vec4f(), values, columns == inside);
}

fn load_input(row: u32, quad: u32) -> vec4f {
    return gather_input(row, quad);
}

// Coordinates before an edge wrap around.
fn pixel(item: u32, y: u32, x: u32, quad: u32) -> vec4f {
    let inside = y < 4u && x < 8u;
    var value = load_input(select(0u, (item * 4u + y) * 8u + x, inside), quad);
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
    if index >= 24u { return; }
    let row = index / 3u;
    let quad = index % 3u;
    let tile = row + 0u;
    let item = tile / 8u;
    let top = tile / 4u % 2u * 2u;
    let left = tile % 4u * 2u;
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
        line3 = transform(array(pixel(item, first_y + y, first_x + 0u, quad), pixel(item, first_y + y, first_x + 1u, quad), pixel(item, first_y + y, first_x + 2u, quad), pixel(item, first_y + y, first_x + 3u, quad)));
    }
    for (var x = 0u; x < 4u; x++) {
        let column = transform(array(line0[0], line1[0], line2[0], line3[0]));
        points[((0u + x) * 8u + row) * 3u + quad] = column[0];
        points[((4u + x) * 8u + row) * 3u + quad] = column[1];
        points[((8u + x) * 8u + row) * 3u + quad] = column[2];
        points[((12u + x) * 8u + row) * 3u + quad] = column[3];
        line0 = array(line0[1], line0[2], line0[3], line0[3]);
        line1 = array(line1[1], line1[2], line1[3], line1[3]);
        line2 = array(line2[1], line2[2], line2[3], line2[3]);
        line3 = array(line3[1], line3[2], line3[3], line3[3]);
    }
}
