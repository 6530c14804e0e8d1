// A 3×3 convolution, padded by [1,1,1,1] (top, left, bottom, right).
// input: [1,4,6,3]
// weights: f32[8,3,3,3], stored in blocks as [1,36,32]
// bias: [1,1,1,8]
// offset: [1,1,1,8]
// output: [1,4,6,8]
// Tiles of 32×4, 4×4 per thread, in registers.

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read> weights: array<vec4f>;
@group(0) @binding(2) var<storage, read> bias: array<vec4f>;
@group(0) @binding(3) var<storage, read> offset: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> output: array<vec4f>;

fn gather_input(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(2u));
    let values = vec4f(input[row * 3u + inside.x], input[row * 3u + inside.y], input[row * 3u + inside.z], input[row * 3u + inside.w]);
    return select(vec4f(), values, columns == inside);
}

fn load_input(row: u32, quad: u32) -> vec4f {
    return gather_input(row, quad);
}

const PADDING = 0xffffffffu;

// The input pixel under one tap of an output pixel. Coordinates before an edge wrap around.
fn locate(row: u32, tap: u32) -> u32 {
    let item = row / 24u;
    let y = row / 6u % 4u + tap / 3u - 1u;
    let x = row % 6u + tap % 3u - 1u;
    return select(PADDING, (item * 4u + y) * 6u + x, y < 4u && x < 6u);
}

fn load_left(place: u32, quad: u32) -> vec4f {
    let inside = place != PADDING;
    return select(vec4f(), load_input(select(0u, place, inside), quad), inside);
}

fn load_right(k: u32, quad: u32) -> vec4f {
    let stored = weights[(quad / 8u * 36u + k) * 8u + quad % 8u];
    return stored;
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += bias[quad];
    value += offset[quad];
    output[row * 2u + quad] = value;
}

// Adds four terms to four sums.
fn accumulate(sums: vec4f, a: vec4f, b0: vec4f, b1: vec4f, b2: vec4f, b3: vec4f) -> vec4f {
    return fma(vec4f(a.w), b3, fma(vec4f(a.z), b2, fma(vec4f(a.y), b1, fma(vec4f(a.x), b0, sums))));
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = group.x;
    let first_row = 0u;
    let first_quad = tile % 2u;
    var sum0_0 = vec4f();
    var sum1_0 = vec4f();
    var sum2_0 = vec4f();
    var sum3_0 = vec4f();
    let own_row = first_row + thread;
    let own_quad = first_quad;

    for (var tap = 0u; tap < 9u; tap++) {
        let place0 = locate(min(own_row, 23u), tap);
        let place1 = locate(min(own_row + 8u, 23u), tap);
        let place2 = locate(min(own_row + 16u, 23u), tap);
        let place3 = locate(min(own_row + 24u, 23u), tap);
        for (var quad = 0u; quad < 1u; quad++) {
            let k = (tap + quad) * 4u;
            let a0 = load_left(place0, quad);
            let a1 = load_left(place1, quad);
            let a2 = load_left(place2, quad);
            let a3 = load_left(place3, quad);
            {
                let b0 = load_right(k, own_quad);
                let b1 = load_right(k + 1u, own_quad);
                let b2 = load_right(k + 2u, own_quad);
                let b3 = load_right(k + 3u, own_quad);
                sum0_0 = accumulate(sum0_0, a0, b0, b1, b2, b3);
                sum1_0 = accumulate(sum1_0, a1, b0, b1, b2, b3);
                sum2_0 = accumulate(sum2_0, a2, b0, b1, b2, b3);
                sum3_0 = accumulate(sum3_0, a3, b0, b1, b2, b3);
            }
        }
    }

    var sums = array(
        sum0_0,
        sum1_0,
        sum2_0,
        sum3_0,
    );
    for (var index = 0u; index < 4u; index++) {
        let row = own_row + index * 8u;
        let quad = own_quad;
        if row < 24u { finish(row, quad, sums[index]); }
    }
}
