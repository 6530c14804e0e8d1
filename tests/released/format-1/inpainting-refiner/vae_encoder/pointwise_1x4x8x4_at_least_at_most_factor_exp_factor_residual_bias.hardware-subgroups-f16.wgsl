// Pointwise functions.
// input: [1,4,8,4]
// output: [1,4,8,4]
// at_least: [1,1,1,1]
// at_most: [1,1,1,1]
// factor: [1,1,1,1]
// factor1: [1,4,8,4]
// residual: [1,4,8,4]
// bias: [1,1,1,1]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4f>;
@group(0) @binding(2) var<storage, read> at_least: array<f32>;
@group(0) @binding(3) var<storage, read> at_most: array<f32>;
@group(0) @binding(4) var<storage, read> factor: array<f32>;
@group(0) @binding(5) var<storage, read> factor1: array<vec4f>;
@group(0) @binding(6) var<storage, read> residual: array<vec4f>;
@group(0) @binding(7) var<storage, read> bias: array<f32>;

fn gather_at_least(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(3u));
    let values = vec4f(at_least[0u], at_least[0u], at_least[0u], at_least[0u]);
    return select(vec4f(), values, columns == inside);
}

fn gather_at_most(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(3u));
    let values = vec4f(at_most[0u], at_most[0u], at_most[0u], at_most[0u]);
    return select(vec4f(), values, columns == inside);
}

fn gather_factor(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(3u));
    let values = vec4f(factor[0u], factor[0u], factor[0u], factor[0u]);
    return select(vec4f(), values, columns == inside);
}

fn gather_bias(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let inside = min(columns, vec4u(3u));
    let values = vec4f(bias[0u], bias[0u], bias[0u], bias[0u]);
    return select(vec4f(), values, columns == inside);
}

fn finish(row: u32, quad: u32, result: vec4f) {
    var value = result;
    value = max(value, gather_at_least(row, quad));
    value = min(value, gather_at_most(row, quad));
    value *= gather_factor(row, quad);
    value = exp(value);
    value *= factor1[row + quad];
    value += residual[row * 2u + quad];
    value += gather_bias(row, quad);
    output[row + quad] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 32u { return; }
    let row = index;
    let quad = 0u;
    finish(row, quad, input[1u + row * 2u + quad]);
}
