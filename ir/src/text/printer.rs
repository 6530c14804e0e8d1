//! Writes the text form.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display, Formatter};

use super::{MAGIC, VERSION, attributes};
use crate::{Graph, List, Op, Role, Value, Weight};

/// The stages as one file of the text form.
pub fn print<'a>(graphs: impl IntoIterator<Item = &'a Graph>) -> String {
    let stages: String = graphs.into_iter().map(|graph| format!("\n{graph}")).collect();
    format!("{MAGIC} {VERSION}\n{stages}")
}

/// The distinct name that each value has in the text form, without its `%`. A weight's is empty.
pub fn value_names(graph: &Graph) -> Vec<String> {
    let mut names = Names::default();
    let name =
        |value| if graph.weight(value).is_some() { String::new() } else { names.unique(&graph[value].label) };
    graph.values().map(name).collect()
}

fn quoted(text: &str) -> serde_json::Value {
    text.into()
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // Weights are written where they are used, so that a line shows all that its node reads.
        let mut spellings = Vec::new();
        for (value, name) in self.values().zip(value_names(self)) {
            spellings.push(self.weight(value).map_or_else(|| format!("%{name}"), Weight::to_string));
        }
        let spell = |value: Value| spellings[value.index()].as_str();

        writeln!(f, "stage {} {{", self.stage())?;
        for value in self.values().filter(|&value| self.weight(value).is_none()) {
            let node = &self[value];
            write!(
                f,
                "  {}{} = {}",
                if node.hoisted { "hoisted " } else { "" },
                spell(value),
                node.op.name()
            )?;
            match &node.op {
                Op::Input { name, .. } => write!(f, " {}", quoted(name))?,
                op => {
                    let mut args = Vec::new();
                    for (&arg, role) in node.args.iter().zip(op.roles(node.args.len())) {
                        // Attention has two optional operands, so their places do not tell them apart.
                        if matches!(op, Op::Attention { .. }) && matches!(role, Role::Bias | Role::Count) {
                            args.push(format!("{}={}", role.name(), spell(arg)));
                        } else {
                            args.push(spell(arg).to_owned());
                        }
                    }
                    write!(f, "({})", args.join(", "))?
                }
            }
            for attribute in attributes::print(&node.op) {
                write!(f, " {attribute}")?;
            }
            for step in &node.epilogue {
                write!(f, "\n      |> {}", step.function.name())?;
                if let Some(operand) = step.operand {
                    write!(f, "({})", spell(operand))?;
                }
            }
            writeln!(f, " : {}", self.ty(value))?;
        }
        for (name, value) in self.outputs() {
            writeln!(f, "  output {} = {}", quoted(name), spell(value))?;
        }
        writeln!(f, "}}")
    }
}

impl Display for Weight {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source { name, shape } => write!(f, "@{}{}", quoted(name), List(shape)),
            Self::Fill { value, shape } => write!(f, "fill({value:?}, {})", List(shape)),
            Self::Permute(inner, perm) => write!(f, "permute({inner}, {})", List(perm)),
            Self::Reshape(inner, shape) => write!(f, "reshape({inner}, {})", List(shape)),
            Self::Scale(inner, factor) => write!(f, "scale({inner}, {factor:?})"),
            Self::Slice { inner, axis, start, len } => write!(f, "slice({inner}, {axis}, {start}, {len})"),
            Self::Cast(inner, dtype) => write!(f, "cast({inner}, {dtype})"),
            Self::Sum(pair) => write!(f, "sum({}, {})", pair[0], pair[1]),
            Self::Product(pair) => write!(f, "product({}, {})", pair[0], pair[1]),
            Self::RowScales(inner) => write!(f, "row_scales({inner})"),
            Self::RowBytes(inner) => write!(f, "row_bytes({inner})"),
            Self::Concat(parts, axis) => {
                let parts: Vec<String> = parts.iter().map(Self::to_string).collect();
                write!(f, "concat([{}], {axis})", parts.join(", "))
            }
        }
    }
}

/// Turns labels into distinct names.
#[derive(Default)]
struct Names {
    taken: HashSet<String>,
    repeats: HashMap<String, usize>,
}

impl Names {
    fn unique(&mut self, label: &str) -> String {
        let stem = if label.is_empty() { "v" } else { label };
        let stem = stem.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_");
        let repeats = self.repeats.entry(stem.clone()).or_default();
        let mut name = stem.clone();
        while !self.taken.insert(name.clone()) {
            *repeats += 1;
            name = format!("{stem}_{repeats}");
        }
        name
    }
}
