// Attention: scores × values, for each item and head.
// scores: [1,1,128,128]
// values: [1,1,128,8]
// output: [1,1,128,8]
// Tiles of 32×8, 4×8 per thread, in registers.

@group(0) @binding(0) var<storage, read> scores: array<vec4f>;
@group(0) @binding(1) var<storage, read> values: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    output[row * 2u + quad] = value;
}

fn locate(row: u32, tap: u32) -> u32 { return row; }
fn load_left(place: u32, quad: u32) -> vec4f { return scores[place * 32u + quad]; }
fn load_right(k: u32, quad: u32) -> vec4f { return values[4u + k * 6u + quad]; }

// Adds four terms to four sums.
fn accumulate(sums: vec4f, a: vec4f, b0: vec4f, b1: vec4f, b2: vec4f, b3: vec4f) -> vec4f {
    return fma(vec4f(a.w), b3, fma(vec4f(a.z), b2, fma(vec4f(a.y), b1, fma(vec4f(a.x), b0, sums))));
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let tile = group.x;
    let first_row = tile % 4u * 32u;
    let first_quad = 0u;
    var sum0_0 = vec4f(); var sum0_1 = vec4f();
    var sum1_0 = vec4f(); var sum1_1 = vec4f();
    var sum2_0 = vec4f(); var sum2_1 = vec4f();
    var sum3_0 = vec4f(); var sum3_1 = vec4f();
    let own_row = first_row + thread;
    let own_quad = first_quad;

    for (var tap = 0u; tap < 1u; tap++) {
        let place0 = locate(own_row, tap);
        let place1 = locate(own_row + 8u, tap);
        let place2 = locate(own_row + 16u, tap);
        let place3 = locate(own_row + 24u, tap);
        for (var quad = 0u; quad < numbers.n0; quad++) {
            let k = (tap * 32u + quad) * 4u;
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
        let sums0 = select(select(select(sum0_0, sum1_0, y == 1u), sum2_0, y == 2u), sum3_0, y == 3u);
        let sums1 = select(select(select(sum0_1, sum1_1, y == 1u), sum2_1, y == 2u), sum3_1, y == 3u);
        for (var x = 0u; x < numbers.n2; x++) {
            let quad = own_quad + x;
            let sums = select(sums0, sums1, x == 1u);
            finish(row, quad, sums);
        }
    }
}

struct Numbers { n0: u32, n1: u32, n2: u32, }
@group(0) @binding(3) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
