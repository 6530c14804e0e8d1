// Attention: queries × keys, for each item and head.
// queries: [1,1,77,8]
// keys: [1,1,8,77]
// output: [1,1,77,80]
// Tiles of 16×16, 2×16 per thread, in registers.

@group(0) @binding(0) var<storage, read> queries: array<vec4f>;
@group(0) @binding(1) var<storage, read> keys: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;

fn gather_keys(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(76u));
    let values = vec4f(keys[8u + row + inside.x * 24u], keys[8u + row + inside.y * 24u], keys[8u + row + inside.z * 24u], keys[8u + row + inside.w * 24u]);
    return select(vec4f(), values, columns == inside);
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    output[row * 20u + quad] = value;
}

fn locate(row: u32, tap: u32) -> u32 { return row; }
fn load_left(place: u32, quad: u32) -> vec4f { return queries[place * 6u + quad]; }
fn load_right(k: u32, quad: u32) -> vec4f { return gather_keys(k, quad); }

// Adds four terms to four sums.
fn accumulate(sums: vec4f, a: vec4f, b0: vec4f, b1: vec4f, b2: vec4f, b3: vec4f) -> vec4f {
    return fma(vec4f(a.w), b3, fma(vec4f(a.z), b2, fma(vec4f(a.y), b1, fma(vec4f(a.x), b0, sums))));
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    numbers = given_numbers;
    let tile = group.x;
    let first_row = tile / 5u % 5u * 16u;
    let first_quad = tile % 5u * 4u;
    var sum0_0 = vec4f(); var sum0_1 = vec4f(); var sum0_2 = vec4f(); var sum0_3 = vec4f();
    var sum1_0 = vec4f(); var sum1_1 = vec4f(); var sum1_2 = vec4f(); var sum1_3 = vec4f();
    let own_row = first_row + thread;
    let own_quad = first_quad;

    for (var tap = 0u; tap < 1u; tap++) {
        let place0 = locate(min(own_row, 76u), tap);
        let place1 = locate(min(own_row + 8u, 76u), tap);
        for (var quad = 0u; quad < numbers.n0; quad++) {
            let k = (tap * 2u + quad) * 4u;
            let a0 = load_left(place0, quad);
            let a1 = load_left(place1, quad);
            {
                let b0 = load_right(k, own_quad);
                let b1 = load_right(k + 1u, own_quad);
                let b2 = load_right(k + 2u, own_quad);
                let b3 = load_right(k + 3u, own_quad);
                sum0_0 = accumulate(sum0_0, a0, b0, b1, b2, b3);
                sum1_0 = accumulate(sum1_0, a1, b0, b1, b2, b3);
            }
            {
                let b0 = load_right(k, own_quad + 1u);
                let b1 = load_right(k + 1u, own_quad + 1u);
                let b2 = load_right(k + 2u, own_quad + 1u);
                let b3 = load_right(k + 3u, own_quad + 1u);
                sum0_1 = accumulate(sum0_1, a0, b0, b1, b2, b3);
                sum1_1 = accumulate(sum1_1, a1, b0, b1, b2, b3);
            }
            {
                let b0 = load_right(k, own_quad + 2u);
                let b1 = load_right(k + 1u, own_quad + 2u);
                let b2 = load_right(k + 2u, own_quad + 2u);
                let b3 = load_right(k + 3u, own_quad + 2u);
                sum0_2 = accumulate(sum0_2, a0, b0, b1, b2, b3);
                sum1_2 = accumulate(sum1_2, a1, b0, b1, b2, b3);
            }
            {
                let b0 = load_right(k, own_quad + 3u);
                let b1 = load_right(k + 1u, own_quad + 3u);
                let b2 = load_right(k + 2u, own_quad + 3u);
                let b3 = load_right(k + 3u, own_quad + 3u);
                sum0_3 = accumulate(sum0_3, a0, b0, b1, b2, b3);
                sum1_3 = accumulate(sum1_3, a1, b0, b1, b2, b3);
            }
        }
    }

    for (var y = 0u; y < numbers.n0; y++) {
        let row = own_row + y * 8u;
        let sums0 = select(sum0_0, sum1_0, y == 1u);
        let sums1 = select(sum0_1, sum1_1, y == 1u);
        let sums2 = select(sum0_2, sum1_2, y == 1u);
        let sums3 = select(sum0_3, sum1_3, y == 1u);
        for (var x = 0u; x < numbers.n1; x++) {
            let quad = own_quad + x;
            let sums = select(select(select(sums0, sums1, x == 1u), sums2, x == 2u), sums3, x == 3u);
            if row < 77u { finish(row, quad, sums); }
        }
    }
}

struct Numbers { n0: u32, n1: u32, }
@group(0) @binding(3) var<uniform> given_numbers: Numbers;
var<private> numbers: Numbers;
