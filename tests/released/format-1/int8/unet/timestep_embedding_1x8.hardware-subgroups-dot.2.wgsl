// The timestep embedding: cosines, then sines.
// timesteps: [1]
// output: [1,8]

@group(0) @binding(0) var<storage, read> timesteps: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

const FREQUENCIES = array<f32, 4>(
    1.0, 0.099999994, 0.01, 0.0009999999,
);

// sin(angle + quarter_turns · π/2)
fn sine(angle: f32, quarter_turns: i32) -> f32 {
    // π/2 in three parts, of which the first two give exact products.
    let turns = round(angle * 0.63661977);
    let x = fma(turns, -7.5497899e-8, fma(turns, -4.8375130e-4, fma(turns, -1.5703125, angle)));
    let square = x * x;
    let odd = x * (1.0 - square / 6.0 * (1.0 - square / 20.0 * (1.0 - square / 42.0 * (1.0 - square / 72.0))));
    let even = 1.0 - square / 2.0 * (1.0 - square / 12.0 * (1.0 - square / 30.0 * (1.0 - square / 56.0)));
    let quadrant = i32(turns) + quarter_turns;
    let value = select(odd, even, (quadrant & 1) == 1);
    return select(value, -value, (quadrant & 2) == 2);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group.x * 64u + thread;
    if index >= 8u { return; }
    let row = index / 8u;
    let column = index % 8u;
    let value = sine(timesteps[0u] * FREQUENCIES[column % 4u], i32(column < 4u));
    output[column] = select(0.0, value, column < 8u);
}
