// A 3×3 convolution, padded by [1,1,1,1] (top, left, bottom, right).
// input: i8[1,8,16,8]
// weights: i8[8,3,3,8], stored in blocks as [1,36,32,4]
// zero_points: [8]
// output: [1,8,16,8]
// factor: [1,1,1,8]
// bias: [1,1,1,8]
// offset: [1,1,1,8]
// Tiles of 32×8, 4×8 per thread, in registers.

@group(0) @binding(0) var<storage, read> input: array<u32>;
@group(0) @binding(1) var<storage, read> weights: array<vec4u>;
@group(0) @binding(2) var<storage, read> zero_points: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(4) var<storage, read> factor: array<vec4f>;
@group(0) @binding(5) var<storage, read> bias: array<vec4f>;
@group(0) @binding(6) var<storage, read> offset: array<vec4f>;

fn gather_input(row: u32, quad: u32) -> vec4u {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(1u));
    let values = vec4u(input[row * 2u + inside.x], input[row * 2u + inside.y], input[row * 2u + inside.z], input[row * 2u + inside.w]);
    return select(vec4u(), values, columns == inside);
}

fn load_input(row: u32, quad: u32) -> vec4u {
    return gather_input(row, quad);
}

const PADDING = 0xffffffffu;

// The input pixel under one tap of an output pixel. Coordinates before an edge wrap around.
fn locate(row: u32, tap: u32) -> u32 {
    let item = row / 128u;
    let y = row / 16u % 8u + tap / 3u - 1u;
    let x = row % 16u + tap % 3u - 1u;
    return select(PADDING, (item * 8u + y) * 16u + x, y < 8u && x < 16u);
}

fn load_left(place: u32, quad: u32) -> vec4u {
    let inside = place != PADDING;
    return select(vec4u(), load_input(select(0u, place, inside), quad), inside);
}

fn load_right(k: u32, quad: u32) -> vec4u {
    let stored = weights[(quad / 8u * 36u + k) * 8u + quad % 8u];
    return stored;
}

fn load_zero_points(quad: u32) -> vec4i { return vec4i(zero_points[quad]); }

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value *= factor[quad];
    value += bias[quad];
    value += offset[quad];
    output[row * 2u + quad] = value;
}

fn dot_bytes(a: u32, b: u32) -> i32 { return dot4I8Packed(a, b); }

fn products(a: u32, b: vec4u) -> vec4i {
    return vec4i(dot_bytes(a, b.x), dot_bytes(a, b.y), dot_bytes(a, b.z), dot_bytes(a, b.w));
}

// Adds sixteen products to each of four sums.
fn accumulate(sums: vec4i, a: vec4u, b0: vec4u, b1: vec4u, b2: vec4u, b3: vec4u) -> vec4i {
    return sums + products(a.x, b0) + products(a.y, b1) + products(a.z, b2) + products(a.w, b3);
}

// The sum of sixteen bytes.
fn total(a: vec4u) -> i32 { return dot(products(0x01010101u, a), vec4i(1)); }

fn corrected(sums: vec4i, row_sum: i32, quad: u32) -> vec4f {
    return vec4f(sums - row_sum * load_zero_points(quad));
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let tile = group.x;
    let first_row = tile % 4u * 32u;
    let first_quad = 0u;
    var sum0_0 = vec4i(); var sum0_1 = vec4i();
    var row_sum0 = 0;
    var sum1_0 = vec4i(); var sum1_1 = vec4i();
    var row_sum1 = 0;
    var sum2_0 = vec4i(); var sum2_1 = vec4i();
    var row_sum2 = 0;
    var sum3_0 = vec4i(); var sum3_1 = vec4i();
    var row_sum3 = 0;
    let own_row = first_row + thread;
    let own_quad = first_quad;

    for (var tap = 0u; tap < numbers.n0; tap++) {
        let place0 = locate(own_row, tap);
        let place1 = locate(own_row + 8u, tap);
        let place2 = locate(own_row + 16u, tap);
        let place3 = locate(own_row + 24u, tap);
        for (var quad = 0u; quad < 1u; quad++) {
            let k = (tap + quad) * 4u;
            let a0 = load_left(place0, quad);
            let a1 = load_left(place1, quad);
            let a2 = load_left(place2, quad);
            let a3 = load_left(place3, quad);
            row_sum0 += total(a0);
            row_sum1 += total(a1);
            row_sum2 += total(a2);
            row_sum3 += total(a3);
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
            {
                let b0 = load_right(k, own_quad + 1u);
                let b1 = load_right(k + 1u, own_quad + 1u);
                let b2 = load_right(k + 2u, own_quad + 1u);
                let b3 = load_right(k + 3u, own_quad + 1u);
                sum0_1 = accumulate(sum0_1, a0, b0, b1, b2, b3);
                sum1_1 = accumulate(sum1_1, a1, b0, b1, b2, b3);
                sum2_1 = accumulate(sum2_1, a2, b0, b1, b2, b3);
                sum3_1 = accumulate(sum3_1, a3, b0, b1, b2, b3);
            }
        }
    }

    for (var y = 0u; y < numbers.n1; y++) {
        let row = own_row + y * 8u;
        let row_sum = select(select(select(row_sum0, row_sum1, y == 1u), row_sum2, y == 2u), row_sum3, y == 3u);
        let sums0 = select(select(select(sum0_0, sum1_0, y == 1u), sum2_0, y == 2u), sum3_0, y == 3u);
        let sums1 = select(select(select(sum0_1, sum1_1, y == 1u), sum2_1, y == 2u), sum3_1, y == 3u);
        for (var x = 0u; x < numbers.n2; x++) {
            let quad = own_quad + x;
            let sums = select(sums0, sums1, x == 1u);
            finish(row, quad, corrected(sums, row_sum, quad));
        }
    }
}

struct Numbers { n0: u32, n1: u32, n2: u32, }
@group(0) @binding(7) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
