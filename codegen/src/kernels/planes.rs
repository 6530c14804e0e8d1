//! How blocks of weights lie on the device, and the WGSL that unpacks them.
//!
//! A block keeps every bit that its file has, in another order. Each of its fields is cut into *planes* of 1, 2, 4,
//! 8 or 16 bits, so a code of five bits is a plane of four and a plane of one. The blocks of 32 rows are then
//! interleaved, byte by byte. A word therefore holds the same bits of four neighbouring rows, as a quad of floats does:
//!
//! ```text
//! Q4_0, one block of 32 rows    the 32 factors, as f16                        16 words
//!                               codes 0 and 1 of rows 0 to 31, a byte a row    8 words
//!                               codes 2 and 3, and so on                      15 × 8 words
//! ```
//!
//! Every load is then a whole, aligned word, though no block of GGUF's is, and one generator serves every format.
//! The rows of a table are not interleaved.

use diffc_ir::{BlockFormat, Fields};

use super::access::WIDEN;
use super::shader::{Shader, wgsl};
use super::template::size;

/// The type that a loader gives: the words that hold four consecutive weights of four rows.
pub(super) const BLOCKS: &str = "Blocks";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Field {
    Factor,
    Offset,
    Scale,
    Min,
    Code,
}

/// Some bits of one field, for a whole block.
#[derive(Clone, Copy)]
struct Plane {
    field: Field,
    /// The first of the field's bits that it has, and how many.
    shift: usize,
    bits: usize,
    /// How many weights share one element.
    span: usize,
    /// The bytes of the block that come before it.
    start: usize,
}

impl Plane {
    /// How many weights one of its bytes serves.
    fn reach(self) -> usize {
        self.span * 8 / self.bits
    }

    /// How many words hold its bits for four weights of four rows.
    fn words(self) -> usize {
        if self.bits == 16 { 2 } else { 4usize.div_ceil(self.reach()) }
    }

    fn word_name(self, index: usize) -> String {
        format!("{:?}{}_{index}", self.field, self.shift).to_lowercase()
    }

    /// An expression for a word whose four bytes have the plane's bits of the four rows, at their place in the field.
    fn bits_of(self, term: usize) -> String {
        let mut value = format!("blocks.{}", self.word_name(term / self.reach()));
        let place = term % self.reach() / self.span * self.bits;
        if self.reach() > 4 && self.bits < 8 {
            value = format!("({value} >> (blocks.k % {}u / {}u * {}u))", self.reach(), self.span, self.bits);
        }
        if place > 0 {
            value = format!("({value} >> {place}u)");
        }
        if self.bits < 8 {
            value = format!("({value} & {:#010x}u)", ((1u32 << self.bits) - 1) * 0x0101_0101);
        }
        if self.shift > 0 { format!("({value} << {}u)", self.shift) } else { value }
    }
}

fn planes(format: BlockFormat) -> Vec<Plane> {
    let structure = format.structure();
    let mut planes = Vec::new();
    let mut start = 0;
    for (field, width, span) in [
        (Field::Factor, 16, structure.length),
        (Field::Offset, if structure.has_offset { 16 } else { 0 }, structure.length),
        (Field::Scale, structure.scale_bits, structure.group),
        (Field::Min, structure.min_bits, structure.group),
        (Field::Code, structure.code_bits, 1),
    ] {
        let mut shift = 0;
        for bits in [16, 8, 4, 2, 1] {
            if width & bits != 0 {
                planes.push(Plane { field, shift, bits, span, start });
                shift += bits;
                start += structure.length / span * bits / 8;
            }
        }
    }
    planes
}

/// Lays out at most `lanes` rows of `row_bytes` each, as they lie on the device. `out` is zeros, with room for them all.
pub(crate) fn interleave(format: BlockFormat, rows: &[u8], row_bytes: usize, lanes: usize, out: &mut [u8]) {
    let planes = planes(format);
    let block_bytes = format.block_bytes();
    let length = format.length();
    for (lane, row) in rows.chunks(row_bytes).enumerate() {
        for (block, out) in row.chunks(block_bytes).zip(out.chunks_mut(block_bytes * lanes)) {
            let fields = format.fields(block);
            for plane in &planes {
                let out = &mut out[plane.start * lanes..];
                let elements = match plane.field {
                    Field::Factor | Field::Offset => {
                        let half = if plane.field == Field::Factor { fields.factor } else { fields.offset };
                        out[2 * lane..][..2].copy_from_slice(&half.to_le_bytes());
                        continue;
                    }
                    Field::Scale => &fields.scales[..length / plane.span],
                    Field::Min => &fields.mins[..length / plane.span],
                    Field::Code => &fields.codes[..length],
                };
                let mask = u8::MAX >> (8 - plane.bits);
                for (index, together) in elements.chunks(8 / plane.bits).enumerate() {
                    let mut byte = 0;
                    for (place, element) in together.iter().enumerate() {
                        byte |= (element >> plane.shift & mask) << (place * plane.bits);
                    }
                    out[index * lanes + lane] = byte;
                }
            }
        }
    }
}

/// Writes `load_right(k, quad)` for a matrix of interleaved rows, which is bound as the words `weights`. `k` is a
/// multiple of 4, and a row has `blocks` blocks.
pub(super) fn write_matrix_loader(shader: &mut Shader, format: BlockFormat, blocks: usize) {
    let length = format.length();
    let mut words = Vec::new();
    for plane in planes(format) {
        for index in 0..plane.words() {
            let start = 8 * plane.start;
            words.push(if plane.bits == 16 {
                format!("weights[first + 2u * lane + {}u],", start + index)
            } else {
                format!(
                    "weights[first + k % {length}u / {}u * 8u + lane + {}u],",
                    plane.reach(),
                    start + 8 * index
                )
            });
        }
    }
    write_unpacking(shader, format);
    wgsl!(
        shader,
        "
        fn load_right(k: u32, quad: u32) -> {BLOCKS} {{
            let first = (quad / 8u * {} + k / {length}u) * {}u;
            let lane = quad % 8u;
            return {BLOCKS}(
                k,
                {}
            );
        }}",
        size(blocks),
        8 * format.block_bytes(),
        words.join("\n"),
    );
}

/// Writes `table_quad(row, quad)` for a table that is bound as the words `table`, with `row_bytes` in each row. It
/// unpacks the row as the first of four, and drops the others.
pub(super) fn write_table_loader(shader: &mut Shader, format: BlockFormat, row_bytes: usize) {
    let length = format.length();
    let mut words = Vec::new();
    for plane in planes(format) {
        for index in 0..plane.words() {
            words.push(match (plane.bits, index) {
                (16, 0) => format!("from_byte(first + {}u) & 0xffffu,", plane.start),
                (16, _) => "0u,".into(),
                _ => format!(
                    "from_byte(first + k % {length}u / {}u + {}u),",
                    plane.reach(),
                    plane.start + index
                ),
            });
        }
    }
    write_unpacking(shader, format);
    wgsl!(
        shader,
        "
        fn from_byte(place: u32) -> u32 {{ return table[place / 4u] >> (place % 4u * 8u); }}

        fn table_quad(row: u32, quad: u32) -> vec4f {{
            let k = quad * 4u;
            let first = row * {} + k / {length}u * {}u;
            let terms = unpack_terms({BLOCKS}(
                k,
                {}
            ));
            return vec4f(terms[0].x, terms[1].x, terms[2].x, terms[3].x);
        }}",
        size(row_bytes),
        format.block_bytes(),
        words.join("\n"),
    );
}

/// Writes the type of a load, and `unpack_terms`, which gives its four terms as quads.
fn write_unpacking(shader: &mut Shader, format: BlockFormat) {
    let planes = planes(format);
    let structure = format.structure();
    let mut members = String::new();
    for plane in &planes {
        for index in 0..plane.words() {
            members += &format!(", {}: u32", plane.word_name(index));
        }
    }
    let field = |field: Field, term: usize| {
        let own = planes.iter().filter(|plane| plane.field == field);
        format!("bytes({})", own.map(|plane| plane.bits_of(term)).collect::<Vec<_>>().join(" | "))
    };
    if format != BlockFormat::Int4 {
        shader.define(WIDEN);
    }
    wgsl!(
        shader,
        "
        // The words of {format} blocks that hold terms k to k + 3 of four columns.
        struct {BLOCKS} {{ k: u32{members} }}

        fn bytes(word: u32) -> vec4f {{ return vec4f((vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u)); }}

        fn unpack_terms(blocks: {BLOCKS}) -> array<vec4f, 4> {{"
    );

    if format == BlockFormat::Int4 {
        wgsl!(
            shader,
            "let heads = vec2u(blocks.factor0_0, blocks.factor0_1).xxyy >> vec4u(0u, 16u, 0u, 16u);
            let step = bitcast<vec4f>(((heads & vec4u(0xffc0u)) << vec4u(12u)) + vec4u({:#x}u));
            let lowest = -0.25 * step * vec4f(heads & vec4u(63u));",
            Fields::SMALLEST_STEP
        );
    } else {
        let mut step = "widen(vec2u(blocks.factor0_0, blocks.factor0_1))".to_owned();
        if structure.scale_bits > 0 {
            step += &format!(" * ({} - {}.0)", field(Field::Scale, 0), structure.scale_zero);
        }
        let offset = "widen(vec2u(blocks.offset0_0, blocks.offset0_1))";
        let lowest = match (structure.has_offset, structure.min_bits) {
            (false, _) => format!("-{}.0 * step", structure.code_zero),
            (true, 0) => offset.into(),
            (true, _) => format!("-{offset} * {}", field(Field::Min, 0)),
        };
        wgsl!(shader, "let step = {step};\nlet lowest = {lowest};");
    }
    shader.lines("return array(");
    for term in 0..4 {
        wgsl!(shader, "fma({}, step, lowest),", field(Field::Code, term));
    }
    shader.lines(");\n}");
}
