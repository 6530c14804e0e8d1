//! Kernels that differ only in some of their numbers share one shader, which reads those from a uniform.
//!
//! A driver's time to compile shaders is most of the time to the first picture, so fewer shaders are better.
//! Which holes of a template may differ depends on the adapter:
//!
//! - On a GPU, a constant stride, divisor or loop bound makes faster code. So only offsets may differ.
//! - On a software adapter, any hole may differ. A loop's bound is read from the uniform even where all
//!   kernels agree on it, because the driver takes up to six times as long to compile a loop that it can unroll.
//!
//! These two kernels become one shader, and their dispatches get the numbers `[64]` and `[128]`:
//!
//! ```text
//! let tile = row + 64u;
//! let tile = row + 128u;        let tile = row + numbers.n0;
//! ```

use std::collections::HashMap;

use diffc_runtime::internal::AdapterKind;

use crate::kernels::{Gap, Hole, HoleKind, Kernel};

/// A finished shader.
pub(super) struct Text {
    pub(super) name: String,
    pub(super) source: String,
}

/// How a kernel is dispatched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Use {
    /// The index of the shader that serves it.
    pub(super) shader: usize,
    /// The values of that shader's uniform.
    pub(super) numbers: Vec<u32>,
}

/// The shaders that serve some distinct kernels, in order of first use, and how each kernel uses one.
pub(super) fn share(kernels: &[Kernel], adapter: AdapterKind) -> (Vec<Text>, Vec<Use>) {
    let mut shaders = Vec::new();
    let mut uses = vec![Use::default(); kernels.len()];
    for indices in groups(kernels, adapter) {
        let members: Vec<&Kernel> = indices.iter().map(|&index| &kernels[index]).collect();
        let uniform = Uniform::of(&members, adapter);
        for (member, &index) in indices.iter().enumerate() {
            let numbers = uniform.fields.iter().map(|values| values[member]).collect();
            uses[index] = Use { shader: shaders.len(), numbers };
        }
        let name = if uniform.fields.is_empty() { members[0].name.clone() } else { shared_name(&members) };
        shaders.push(Text { name, source: source(&members, &uniform, adapter) });
    }
    (shaders, uses)
}

/// Whether kernels that share a shader may differ in a hole.
fn may_differ(hole: Hole, adapter: AdapterKind) -> bool {
    adapter == AdapterKind::Software || hole.kind == HoleKind::Offset
}

/// The indices of the kernels that can share each shader.
fn groups(kernels: &[Kernel], adapter: AdapterKind) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut group_by_template = HashMap::new();
    for (index, kernel) in kernels.iter().enumerate() {
        // With the values that may differ set to zero, kernels that can share have equal templates.
        let mut gaps = kernel.code.gaps.clone();
        for (_, gap) in &mut gaps {
            if let Gap::Number(hole) = gap
                && may_differ(*hole, adapter)
            {
                hole.value = 0;
            }
        }
        let template = (&kernel.declarations, &kernel.code.text, gaps);
        let group = *group_by_template.entry(template).or_insert(groups.len());
        if group == groups.len() {
            groups.push(Vec::new());
        }
        groups[group].push(index);
    }
    groups
}

/// The numbers that a group's shader does not have as constants.
#[derive(Default)]
struct Uniform {
    /// For each field, its value in each member of the group.
    fields: Vec<Vec<u32>>,
    /// The field that a gap reads, by the gap's index. Holes that agree in every member read the same field.
    field_of_gap: HashMap<usize, usize>,
}

impl Uniform {
    fn of(members: &[&Kernel], adapter: AdapterKind) -> Self {
        let mut uniform = Self::default();
        for (index, &(_, gap)) in members[0].code.gaps.iter().enumerate() {
            let Gap::Number(first) = gap else { continue };
            let mut values = Vec::new();
            for member in members {
                if let (_, Gap::Number(hole)) = member.code.gaps[index] {
                    // Every hole counts elements of a binding, and no binding has 2³² of them.
                    values.push(hole.value as u32);
                }
            }

            let differs = values.iter().any(|&value| value != values[0]);
            // A loop of one turn costs nothing to unroll.
            let is_long_loop = first.kind == HoleKind::LoopBound && first.value != 1;
            if differs || (is_long_loop && adapter == AdapterKind::Software) {
                let field = uniform.field_with(values);
                uniform.field_of_gap.insert(index, field);
            }
        }
        uniform
    }

    /// The field that has these values, which is added if there is none.
    fn field_with(&mut self, values: Vec<u32>) -> usize {
        if let Some(field) = self.fields.iter().position(|earlier| *earlier == values) {
            return field;
        }
        self.fields.push(values);
        self.fields.len() - 1
    }
}

/// The WGSL that serves a group.
fn source(members: &[&Kernel], uniform: &Uniform, adapter: AdapterKind) -> String {
    let first = members[0];
    let has_uniform = !uniform.fields.is_empty();
    // Mesa reads a uniform anew at each use, in inner loops too, but keeps a private copy in registers.
    let copies_uniform = has_uniform && adapter == AdapterKind::Software;

    let mut source = String::new();
    if has_uniform && members.len() > 1 {
        let count = members.len();
        source += &format!(
            "// One shader for {count} kernels, which differ only in `numbers`. The first is this:\n"
        );
    }
    source += &first.heading;
    source += "\n";
    source += &first.declarations;
    source += &first.code.render(|index, gap| match (gap, uniform.field_of_gap.get(&index)) {
        (Gap::Number(_), Some(field)) => format!("numbers.n{field}"),
        (Gap::Number(hole), None) => format!("{}u", hole.value),
        (Gap::Prologue, _) if copies_uniform => "    numbers = given_numbers;\n".into(),
        (Gap::Prologue, _) => String::new(),
    });

    if has_uniform {
        let fields: String = (0..uniform.fields.len()).map(|field| format!(" n{field}: u32,")).collect();
        let name = if copies_uniform { "given_numbers" } else { "numbers" };
        source += &format!("\nstruct Numbers {{{fields} }}\n");
        source += &format!("@group(0) @binding({}) var<uniform> {name}: Numbers;\n", first.binding_count);
    }
    if copies_uniform {
        source += "var<private> numbers: Numbers;\n";
    }
    source
}

/// The first member's name. Unless all members have that name, its extents are left out:
/// `linear_320_to_1x77x640_bias` becomes `linear_bias`.
fn shared_name(members: &[&Kernel]) -> String {
    let name = &members[0].name;
    if members.iter().all(|member| member.name == *name) {
        return name.clone();
    }
    let is_about_extents = |word: &str| word == "to" || word.starts_with(|c: char| c.is_ascii_digit());
    let words: Vec<&str> = name.split('_').filter(|word| !is_about_extents(word)).collect();
    words.join("_")
}

#[cfg(test)]
mod tests {
    use super::AdapterKind::{Hardware, Software};
    use super::*;
    use crate::kernels::{Template, loop_bound, offset, size};

    /// A kernel with one binding, whose entry point holds `body`.
    fn kernel(name: &str, body: String) -> Kernel {
        let mut code = Template::default();
        code.push("fn main() {\n");
        code.push_gap(Gap::Prologue);
        code.push(&format!("    {body}\n}}\n"));
        let declarations = "@group(0) @binding(0) var<storage> x: array<f32>;\n".into();
        Kernel { name: name.into(), heading: format!("// {name}\n"), declarations, binding_count: 1, code }
    }

    fn load(start: usize, stride: usize) -> Kernel {
        kernel(
            &format!("load_{start}_to_{stride}_f32"),
            format!("x[{} + i * {}];", offset(start), size(stride)),
        )
    }

    fn repeat(turns: usize) -> Kernel {
        kernel("repeat_8", format!("for (var i = 0u; i < {}; i++) {{}}", loop_bound(turns)))
    }

    fn used(shader: usize, numbers: &[u32]) -> Use {
        Use { shader, numbers: numbers.into() }
    }

    #[test]
    fn a_gpu_shares_offsets_and_keeps_sizes_constant() {
        let (shaders, uses) = share(&[load(4, 16), load(4, 32), load(8, 16)], Hardware);
        assert_eq!(uses, [used(0, &[4]), used(1, &[]), used(0, &[8])]);
        assert_eq!([&shaders[0].name, &shaders[1].name], ["load_f32", "load_4_to_32_f32"]);
        assert_eq!(
            shaders[0].source,
            "// One shader for 2 kernels, which differ only in `numbers`. The first is this:\n\
             // load_4_to_16_f32\n\n\
             @group(0) @binding(0) var<storage> x: array<f32>;\n\
             fn main() {\n    x[numbers.n0 + i * 16u];\n}\n\n\
             struct Numbers { n0: u32, }\n\
             @group(0) @binding(1) var<uniform> numbers: Numbers;\n"
        );
        assert!(shaders[1].source.ends_with("fn main() {\n    x[4u + i * 32u];\n}\n"));
    }

    #[test]
    fn a_software_adapter_shares_every_hole_and_copies_the_uniform() {
        let (shaders, uses) = share(&[load(4, 16), load(4, 32), load(8, 16)], Software);
        assert_eq!(uses, [used(0, &[4, 16]), used(0, &[4, 32]), used(0, &[8, 16])]);
        assert!(shaders[0].source.ends_with(
            "fn main() {\n    numbers = given_numbers;\n    x[numbers.n0 + i * numbers.n1];\n}\n\n\
             struct Numbers { n0: u32, n1: u32, }\n\
             @group(0) @binding(1) var<uniform> given_numbers: Numbers;\n\
             var<private> numbers: Numbers;\n"
        ));
    }

    #[test]
    fn holes_that_always_agree_read_one_field() {
        let (shaders, uses) = share(&[load(4, 4), load(8, 8)], Software);
        assert_eq!(uses, [used(0, &[4]), used(0, &[8])]);
        assert!(shaders[0].source.contains("x[numbers.n0 + i * numbers.n0];"));
    }

    #[test]
    fn only_a_software_adapter_hides_the_bound_of_a_loop_of_several_turns() {
        let (shaders, uses) = share(&[repeat(9)], Software);
        assert_eq!(uses, [used(0, &[9])]);
        assert_eq!(shaders[0].name, "repeat_8");
        assert!(shaders[0].source.starts_with("// repeat_8\n"));
        assert_eq!(share(&[repeat(1)], Software).1, [used(0, &[])]);
        assert_eq!(share(&[repeat(9), repeat(5)], Hardware).1, [used(0, &[]), used(1, &[])]);
    }

    #[test]
    fn the_text_around_a_number_decides_nothing() {
        let tight = |start| kernel("tight", format!("x[i+{}];", offset(start)));
        assert_eq!(share(&[tight(1), tight(2)], Hardware).0.len(), 1);
        let sized = |extent| kernel("sized", format!("x[i + {}];", size(extent)));
        assert_eq!(share(&[sized(1), sized(2)], Hardware).0.len(), 2);
        let literal = |number: usize| kernel("literal", format!("x[i + {number}u];"));
        assert_eq!(share(&[literal(1), literal(2)], Software).0.len(), 2);
    }

    #[test]
    fn kernels_with_other_declarations_do_not_share() {
        let mut halves = load(8, 16);
        halves.declarations = halves.declarations.replace("f32", "u32");
        assert_eq!(share(&[load(4, 16), halves], Software).0.len(), 2);
    }
}
