// Attention with an online softmax, 16 keys at a time.
// queries: [2,1,32,8]
// keys: [2,1,32,8]
// values: [2,1,32,8]
// output: [2,1,32,8]

@group(0) @binding(0) var<storage, read> queries: array<vec4f>;
@group(0) @binding(1) var<storage, read> keys: array<vec4f>;
@group(0) @binding(2) var<storage, read> values: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4f>;

var<private> instance: u32;
fn load_queries(token: u32, quad: u32) -> vec4f { return queries[instance * 192u + min(token, 31u) * 6u + quad]; }
fn load_keys(token: u32, quad: u32) -> vec4f { return keys[2u + instance * 192u + min(token, 31u) * 6u + quad]; }
fn load_values(token: u32, quad: u32) -> vec4f { return values[4u + instance * 192u + min(token, 31u) * 6u + quad]; }

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    output[instance * 64u + row * 2u + quad] = value;
}
var<workgroup> staged_keys: array<vec4f, 32>;
var<workgroup> staged_values: array<vec4f, 32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = group.x;
    instance = tile / 1u;
    let query = tile % 1u * 64u + thread;
    let part = 0u;
    let end = 32u;
    let visible = vec4u(32u);
    var largest = -1e30;
    var total = 0.0;
    let q0 = load_queries(query, part) * 0.35355338; var mixed0 = vec4f();
    let q1 = load_queries(query, part + 1u) * 0.35355338; var mixed1 = vec4f();

    for (var first = 0u; first < end; first += 16u) {
        if thread < 32u { staged_keys[thread] = load_keys(first + thread / 2u, thread % 2u); }
        if thread < 32u { staged_values[thread] = load_values(first + thread / 2u, thread % 2u); }
        workgroupBarrier();
        for (var key = 0u; key < 16u; key += 4u) {
            let at = key * 2u + part;
            var dot0 = vec4f(); var dot1 = vec4f(); var dot2 = vec4f(); var dot3 = vec4f();
            dot0 = fma(q0, staged_keys[at], dot0); dot1 = fma(q0, staged_keys[at + 2u], dot1); dot2 = fma(q0, staged_keys[at + 4u], dot2); dot3 = fma(q0, staged_keys[at + 6u], dot3);
            dot0 = fma(q1, staged_keys[at + 1u], dot0); dot1 = fma(q1, staged_keys[at + 3u], dot1); dot2 = fma(q1, staged_keys[at + 5u], dot2); dot3 = fma(q1, staged_keys[at + 7u], dot3);
            var scores = vec4f(1.0) * mat4x4f(dot0, dot1, dot2, dot3);
            let seen = first + key + vec4u(0u, 1u, 2u, 3u) < visible;
            scores = select(vec4f(largest), scores, seen);
            let top = max(largest, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            let kept = exp(max(largest - top, -80.0));
            let weights = select(vec4f(), exp(scores - top), seen);
            largest = top;
            total = total * kept + dot(weights, vec4f(1.0));
            mixed0 = fma(vec4f(weights[3]), staged_values[at + 6u], fma(vec4f(weights[2]), staged_values[at + 4u], fma(vec4f(weights[1]), staged_values[at + 2u], fma(vec4f(weights[0]), staged_values[at], mixed0 * kept))));
            mixed1 = fma(vec4f(weights[3]), staged_values[at + 7u], fma(vec4f(weights[2]), staged_values[at + 5u], fma(vec4f(weights[1]), staged_values[at + 3u], fma(vec4f(weights[0]), staged_values[at + 1u], mixed1 * kept))));
        }
        workgroupBarrier();
    }

    if query >= 32u { return; }
    let normaliser = 1.0 / total;
    finish(query, part, mixed0 * normaliser);
    finish(query, part + 1u, mixed1 * normaliser);
}
