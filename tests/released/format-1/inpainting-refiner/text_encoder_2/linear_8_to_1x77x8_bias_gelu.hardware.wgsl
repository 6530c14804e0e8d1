// A linear layer.
// input: [1,77,8]
// weights: f16[8,1,1,8], stored in blocks as [1,8,32]
// output: [1,77,8]
// bias: [1,1,8]
// Tiles of 64×4, 1×4 per thread, staged in workgroup memory 16 terms at a time.

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<vec2u>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(3) var<storage, read> bias: array<vec4f>;

fn load_input(row: u32, quad: u32) -> vec4f {
    return input[row * 2u + quad];
}

fn locate(row: u32, tap: u32) -> u32 { return row; }

fn load_left(place: u32, quad: u32) -> vec4f { return load_input(place, quad); }

fn load_right(k: u32, quad: u32) -> vec4f {
    let stored = weights[(quad / 8u * 8u + k) * 8u + quad % 8u];
    return vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y));
}

// x · Φ(x). The normal tail is Abramowitz and Stegun's 7.1.26, which is within 1e-7.
fn gelu(x: vec4f) -> vec4f {
    let z = min(abs(x) * 0.70710678, vec4f(9.0));
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return x * select(tail, 1.0 - tail, x > vec4f());
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += bias[quad];
    value = gelu(value);
    output[row * 2u + quad] = value;
}

// Adds four terms to four sums.
fn accumulate(sums: vec4f, a: vec4f, b0: vec4f, b1: vec4f, b2: vec4f, b3: vec4f) -> vec4f {
    return fma(vec4f(a.w), b3, fma(vec4f(a.z), b2, fma(vec4f(a.y), b1, fma(vec4f(a.x), b0, sums))));
}

fn fetch_left(first_row: u32, first_term: u32, slot: u32) -> vec4f {
    let row = first_row + slot / 4u;
    let term = first_term + slot % 4u;
    let inside = min(term, 1u);
    let value = load_left(locate(min(row, 76u), inside / 2u), inside % 2u);
    return select(vec4f(), value, term == inside);
}

fn fetch_right(first_quad: u32, first_term: u32, slot: u32) -> vec4f {
    let k = first_term * 4u + slot;
    let quad = first_quad + 0u;
    return load_right(min(k, 7u), quad);
}

var<workgroup> left_tile: array<vec4f, 320>;
var<workgroup> right_tile: array<vec4f, 16>;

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
    var sum0_0 = vec4f();
    let down = thread;
    let across = 0u;

    for (var first_term = 0u; first_term < 2u; first_term += 4u) {
        stage_left(first_row, first_term, thread);
        stage_left(first_row, first_term, thread + 64u);
        stage_left(first_row, first_term, thread + 128u);
        stage_left(first_row, first_term, thread + 192u);
        if thread < 16u { stage_right(first_quad, first_term, thread); }
        workgroupBarrier();
        for (var term = 0u; term < 4u; term++) {
            let a0 = left_tile[down * 5u + term];
            let first = term * 4u + across;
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
    if own_row < 77u { finish(own_row, own_quad, sum0_0); }
}
