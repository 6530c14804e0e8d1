// A trial for tests, which change its constants to make it slow or wrong. It fills its result with 2.
const TURNS = 1u;
const LAST = 2.0;

@group(0) @binding(0) var<storage, read> ones: array<f32, 1024>;
@group(0) @binding(1) var<storage, read_write> result: array<f32, 1024>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    var product = select(2.0, LAST, id.x == 1023u);
    for (var turn = 0u; turn < TURNS; turn++) {
        product *= ones[(id.x + turn) % 1024u];
    }
    result[id.x] = product;
}
