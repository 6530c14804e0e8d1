//! Shaders that differ only in some whole numbers become one, which reads those from a uniform.
//!
//! A driver's time to compile a shader is most of the time to the first picture. On a GPU a constant
//! stride, divisor or bound makes faster code, so there only offsets are given up. A software adapter
//! takes up to six times as long over loops that it can unroll, so there a loop's bound is never constant.

use std::collections::HashMap;

use diffc_runtime::internal::AdapterKind;

/// A kernel's name and text.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Text {
    pub(super) name: String,
    pub(super) source: String,
}

/// The shader that serves for a kernel, and the numbers that it then takes.
pub(super) type Use = (usize, Vec<u32>);

/// A shader's code with its free numbers taken out: `pieces` has what lies around them.
struct Template<'a> {
    pieces: Vec<&'a str>,
    numbers: Vec<u32>,
}

impl<'a> Template<'a> {
    fn of(source: &'a str, kind: AdapterKind) -> Self {
        // The heading, which spells out the shapes, ends at the first empty line.
        let code = source.split_once("\n\n").map_or(source, |(_, code)| code);
        let (mut template, mut taken, mut start) = (Self { pieces: Vec::new(), numbers: Vec::new() }, 0, 0);
        for word in code.split(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
            let (before, after) = (&code[..start], &code[start + word.len()..]);
            let is_offset = before.ends_with(" + ") && !after.starts_with(" *")
                || before.ends_with('[') && after.starts_with(" + ");
            if let Some(number) = word.strip_suffix('u').and_then(|digits| digits.parse().ok())
                && (is_offset || kind == AdapterKind::Software)
            {
                template.pieces.push(&code[taken..start]);
                template.numbers.push(number);
                taken = start + word.len();
            }
            start += word.len() + after.chars().next().map_or(0, char::len_utf8);
        }
        template.pieces.push(&code[taken..]);
        template
    }
}

/// The shaders that serve for some distinct ones, and how each of those is served.
pub(super) fn share(texts: &[Text], kind: AdapterKind) -> (Vec<Text>, Vec<Use>) {
    let templates: Vec<Template<'_>> = texts.iter().map(|text| Template::of(&text.source, kind)).collect();
    let (mut groups, mut by_pieces) = (Vec::<Vec<usize>>::new(), HashMap::new());
    for (index, template) in templates.iter().enumerate() {
        let group = *by_pieces.entry(&template.pieces).or_insert(groups.len());
        groups.resize(groups.len().max(group + 1), Vec::new());
        groups[group].push(index);
    }

    let (mut shared, mut uses) = (Vec::new(), vec![(0, Vec::new()); texts.len()]);
    for members in groups {
        // Each distinct way in which a number varies over the members is one field of the uniform.
        let (first, mut fields, mut code) = (&templates[members[0]], Vec::<Vec<u32>>::new(), String::new());
        for (place, piece) in first.pieces.iter().enumerate() {
            code += piece;
            let values: Vec<u32> =
                members.iter().filter_map(|&member| templates[member].numbers.get(place).copied()).collect();
            let line = code.rsplit('\n').next().unwrap_or_default();
            let is_bound = line.trim_start().starts_with("for (") && line.ends_with(" < ");
            match values.first() {
                None => {}
                Some(only) if values.iter().all(|value| value == only) && (*only == 1 || !is_bound) => {
                    code += &format!("{only}u")
                }
                Some(_) => {
                    let field = fields.iter().position(|own| *own == values).unwrap_or(fields.len());
                    code += &format!("numbers.n{field}");
                    fields.extend((field == fields.len()).then_some(values));
                }
            }
        }
        for (row, &member) in members.iter().enumerate() {
            uses[member] = (shared.len(), fields.iter().map(|values| values[row]).collect());
        }
        shared.push(if fields.is_empty() {
            texts[members[0]].clone()
        } else {
            merged(texts, &members, fields.len(), code, kind)
        });
    }
    (shared, uses)
}

fn merged(texts: &[Text], members: &[usize], fields: usize, mut code: String, kind: AdapterKind) -> Text {
    let first = &texts[members[0]];
    let is_kept = |word: &&str| {
        *word != "to" && !word.starts_with(|c: char| c.is_ascii_digit())
            || members.iter().all(|&member| texts[member].name == first.name)
    };
    let name = first.name.split('_').filter(is_kept).collect::<Vec<_>>().join("_");
    let heading = first.source.split_once("\n\n").map_or("", |(heading, _)| heading);
    let declared: String = (0..fields).map(|field| format!(" n{field}: u32,")).collect();
    let preface = match members.len() {
        1 => String::new(),
        count => {
            format!("// One shader for {count} kernels, which differ only in `numbers`. The first is this:\n")
        }
    };
    let mut uniform = "numbers: Numbers;";
    // Mesa reads a uniform anew at each use, in inner loops too, but keeps a private copy in registers.
    if kind == AdapterKind::Software
        && let Some(entry) = code.lines().find(|line| line.starts_with("fn main("))
    {
        code = code.replacen(entry, &format!("{entry}\n    numbers = given_numbers;"), 1);
        uniform = "given_numbers: Numbers;\nvar<private> numbers: Numbers;";
    }
    let source = format!(
        "{preface}{heading}\n\n\
         {code}\nstruct Numbers {{{declared} }}\n@group(0) @binding({}) var<uniform> {uniform}\n",
        code.matches("@binding(").count()
    );
    Text { name, source }
}
