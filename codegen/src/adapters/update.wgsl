// Adds the product of two factors to a range of a matrix, which is stored in blocks of 32 outputs.
// A thread takes four outputs and four terms. A quad of f16 is one pair of words, and one of f32 is two.

struct Update {
    weight: f32,
    scale: f32,
    is_weighted: u32,
    rank: u32,
    // The range, in quads of outputs and in quads of terms.
    first_outputs: u32,
    output_quads: u32,
    first_terms: u32,
    term_quads: u32,
    // The terms of the whole matrix.
    terms: u32,
    is_matrix_half: u32,
    are_factors_half: u32,
    // [rank, output_quads], and then [rank, term_quads].
    factors: array<vec2u>,
}

@group(0) @binding(0) var<storage, read_write> matrix: array<vec2u>;
@group(0) @binding(1) var<storage, read> update: Update;

fn factor(quad: u32) -> vec4f {
    if update.are_factors_half != 0u {
        return widen(update.factors[quad]);
    }
    return bitcast<vec4f>(vec4u(update.factors[2u * quad], update.factors[2u * quad + 1u]));
}

fn add(quad: u32, change: vec4f) {
    if update.is_matrix_half != 0u {
        matrix[quad] = narrow(widen(matrix[quad]) + change);
    } else {
        let sum = bitcast<vec4u>(bitcast<vec4f>(vec4u(matrix[2u * quad], matrix[2u * quad + 1u])) + change);
        matrix[2u * quad] = sum.xy;
        matrix[2u * quad + 1u] = sum.zw;
    }
}

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= update.output_quads || id.y >= update.term_quads {
        return;
    }
    var sums = mat4x4f();
    for (var index = 0u; index < update.rank; index++) {
        let up = factor(index * update.output_quads + id.x);
        let down = factor(update.rank * update.output_quads + index * update.term_quads + id.y);
        sums += mat4x4f(up * down.x, up * down.y, up * down.z, up * down.w);
    }
    sums *= update.scale * select(1.0, update.weight, update.is_weighted != 0u);
    let outputs = update.first_outputs + id.x;
    let first = (outputs / 8u * update.terms + 4u * (update.first_terms + id.y)) * 8u + outputs % 8u;
    add(first, sums[0]);
    add(first + 8u, sums[1]);
    add(first + 16u, sums[2]);
    add(first + 24u, sums[3]);
}
