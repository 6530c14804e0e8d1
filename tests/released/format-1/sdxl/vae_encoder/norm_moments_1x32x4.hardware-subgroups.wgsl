// Group norm, 1 of 3: each channel's count, mean and squared deviations over 16 pixels, by Welford's method.
// input: [1,4,8,4]
// moments: [1,2,3,4]

@group(0) @binding(0) var<storage, read> input: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> moments: array<vec4f>;

fn load_input(row: u32, quad: u32) -> vec4f {
    return input[row + quad];
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 2u { return; }
    let quad = index % 1u;
    let chunk = index / 1u;
    let first = chunk % 2u * 16u;
    let first_row = chunk / 2u * 32u + first;
    let count = min(first + 16u, 32u) - first;
    var mean = vec4f();
    var squares = vec4f();
    for (var seen = 0u; seen < count; seen++) {
        let value = load_input(first_row + seen, quad);
        let deviation = value - mean;
        mean += deviation / f32(seen + 1u);
        squares += deviation * (value - mean);
    }
    moments[chunk * 3u + quad] = vec4f(f32(count));
    moments[chunk * 3u + 1u + quad] = mean;
    moments[chunk * 3u + 2u + quad] = squares;
}
