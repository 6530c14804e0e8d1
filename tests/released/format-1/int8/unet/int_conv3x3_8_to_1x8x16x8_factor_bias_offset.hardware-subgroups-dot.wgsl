// A 3×3 convolution, padded by [1,1,1,1] (top, left, bottom, right).
// input: i8[1,8,16,8]
// weights: i8[8,3,3,8], stored in blocks as [1,36,32,4]
// zero_points: [8]
// output: [1,8,16,8]
// factor: [1,1,1,8]
// bias: [1,1,1,8]
// offset: [1,1,1,8]
// Tiles of 64×4, 1×4 per thread, staged in workgroup memory 16 terms at a time.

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

fn fetch_left(first_row: u32, first_term: u32, slot: u32) -> vec4u {
    let row = first_row + slot / 4u;
    let term = first_term + slot % 4u;
    let inside = min(term, 8u);
    let value = load_left(locate(row, inside), 0u);
    return select(vec4u(), value, term == inside);
}

fn fetch_right(first_quad: u32, first_term: u32, slot: u32) -> vec4u {
    let k = first_term * 4u + slot;
    let quad = first_quad + 0u;
    return load_right(min(k, 35u), quad);
}

var<workgroup> left_tile: array<vec4u, 320>;
var<workgroup> right_tile: array<vec4u, 16>;

fn stage_left(first_row: u32, first_term: u32, slot: u32) {
    left_tile[slot / 4u * 5u + slot % 4u] = fetch_left(first_row, first_term, slot);
}

fn stage_right(first_quad: u32, first_term: u32, slot: u32) {
    right_tile[slot] = fetch_right(first_quad, first_term, slot);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = group.x;
    let first_row = tile / 2u % 2u * 64u;
    let first_quad = tile % 2u;
    var sum0_0 = vec4i();
    var row_sum0 = 0;
    let down = thread;
    let across = 0u;

    for (var first_term = 0u; first_term < 9u; first_term += 4u) {
        stage_left(first_row, first_term, thread);
        stage_left(first_row, first_term, thread + 64u);
        stage_left(first_row, first_term, thread + 128u);
        stage_left(first_row, first_term, thread + 192u);
        if thread < 16u { stage_right(first_quad, first_term, thread); }
        workgroupBarrier();
        for (var term = 0u; term < 4u; term++) {
            let a0 = left_tile[down * 5u + term];
            let first = term * 4u + across;
            row_sum0 += total(a0);
            {
                let b0 = right_tile[first];
                let b1 = right_tile[first + 1u];
                let b2 = right_tile[first + 2u];
                let b3 = right_tile[first + 3u];
                sum0_0 = accumulate(sum0_0, a0, b0, b1, b2, b3);
            }
        }
        workgroupBarrier();
    }

    let own_row = first_row + down;
    let own_quad = first_quad + across;
    finish(own_row, own_quad, corrected(sum0_0, row_sum0, own_quad));
}
