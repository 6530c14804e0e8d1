// A linear layer.
// input: [1,32]
// weights: f32[32,1,1,32], stored in blocks as [1,32,32]
// output: [1,32]
// bias: [1,32]
// Tiles of 64×4, 1×4 per thread, staged in workgroup memory 16 terms at a time.

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(3) var<storage, read> bias: array<vec4f>;

fn load_input(row: u32, quad: u32) -> vec4f {
    return input[quad];
}

fn locate(row: u32, tap: u32) -> u32 { return row; }

fn load_left(place: u32, quad: u32) -> vec4f { return load_input(place, quad); }

fn load_right(k: u32, quad: u32) -> vec4f {
    let stored = weights[(quad / 8u * 32u + k) * 8u + quad % 8u];
    return stored;
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value += bias[quad];
    value /= 1.0 + exp(min(-value, vec4f(80.0)));
    output[quad] = value;
}

// Adds four terms to four sums.
fn accumulate(sums: vec4f, a: vec4f, b0: vec4f, b1: vec4f, b2: vec4f, b3: vec4f) -> vec4f {
    return fma(vec4f(a.w), b3, fma(vec4f(a.z), b2, fma(vec4f(a.y), b1, fma(vec4f(a.x), b0, sums))));
}

fn fetch_left(first_row: u32, first_term: u32, slot: u32) -> vec4f {
    let row = first_row + slot / 4u;
    let term = first_term + slot % 4u;
    let inside = term;
    let value = load_left(locate(min(row, 0u), inside / 8u), inside % 8u);
    return value;
}

fn fetch_right(first_quad: u32, first_term: u32, slot: u32) -> vec4f {
    let k = first_term * 4u + slot;
    let quad = first_quad + 0u;
    return load_right(k, quad);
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
    let first_row = 0u;
    let first_quad = tile % 8u;
    var sum0_0 = vec4f();
    let down = thread;
    let across = 0u;

    for (var first_term = 0u; first_term < 8u; first_term += 4u) {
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
    if own_row < 1u { finish(own_row, own_quad, sum0_0); }
}
