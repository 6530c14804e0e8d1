// A 3×3 convolution, padded by [1,1,1,1] (top, left, bottom, right).
// input: [2,4,8,8]
// weights: f32[8,3,3,8], stored in blocks as [1,72,32]
// output: [2,4,8,8]
// bias: [1,1,1,8]
// residual: [2,4,8,8]
// Tiles of 32×4, 4×4 per thread, in registers.

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(3) var<storage, read> bias: array<vec4f>;
@group(0) @binding(4) var<storage, read> residual: array<vec4f>;

fn load_input(row: u32, quad: u32) -> vec4f {
    return input[row * 2u + quad];
}

const PADDING = 0xffffffffu;

// The input pixel under one tap of an output pixel. Coordinates before an edge wrap around.
fn locate(row: u32, tap: u32) -> u32 {
    let item = row / 32u;
    let y = row / 8u % 4u + tap / 3u - 1u;
    let x = row % 8u + tap % 3u - 1u;
    return select(PADDING, (item * 4u + y) * 8u + x, y < 4u && x < 8u);
}

fn load_left(place: u32, quad: u32) -> vec4f {
    let inside = place != PADDING;
    return select(vec4f(), load_input(select(0u, place, inside), quad), inside);
}

fn load_right(k: u32, quad: u32) -> vec4f {
    let stored = weights[(quad / 8u * 72u + k) * 8u + quad % 8u];
    return stored;
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += bias[quad];
    value += residual[row * 2u + quad];
    output[row * 2u + quad] = value;
}

// Adds four terms to four sums.
fn accumulate(sums: vec4f, a: vec4f, b0: vec4f, b1: vec4f, b2: vec4f, b3: vec4f) -> vec4f {
    return fma(vec4f(a.w), b3, fma(vec4f(a.z), b2, fma(vec4f(a.y), b1, fma(vec4f(a.x), b0, sums))));
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let tile = group.x;
    let first_row = tile / 2u % 2u * 32u;
    let first_quad = tile % 2u;
    var sum0_0 = vec4f();
    var sum1_0 = vec4f();
    var sum2_0 = vec4f();
    var sum3_0 = vec4f();
    let own_row = first_row + thread;
    let own_quad = first_quad;

    for (var tap = 0u; tap < numbers.n0; tap++) {
        let place0 = locate(own_row, tap);
        let place1 = locate(own_row + 8u, tap);
        let place2 = locate(own_row + 16u, tap);
        let place3 = locate(own_row + 24u, tap);
        for (var quad = 0u; quad < numbers.n1; quad++) {
            let k = (tap * 2u + quad) * 4u;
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

    for (var y = 0u; y < numbers.n2; y++) {
        let row = own_row + y * 8u;
        let sums0 = select(select(select(sum0_0, sum1_0, y == 1u), sum2_0, y == 2u), sum3_0, y == 3u);
        for (var x = 0u; x < 1u; x++) {
            let quad = own_quad + x;
            let sums = sums0;
            finish(row, quad, sums);
        }
    }
}

struct Numbers { n0: u32, n1: u32, n2: u32, }
@group(0) @binding(5) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
