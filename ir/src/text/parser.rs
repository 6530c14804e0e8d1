//! Reads the text form.

use std::collections::HashMap;

use super::attributes::{Attributes, pointwise};
use super::lexer::{Cursor, ParseError, Token};
use super::{MAGIC, VERSION};
use crate::{BlockFormat, DType, Graph, Node, Op, Role, Step, Type, Value, Weight, verify};

/// How deep a weight expression may nest, which bounds every recursion over one.
const MAX_NESTING: usize = 32;

/// Whether the text starts as the text form does.
pub fn is_text_form(text: &str) -> bool {
    Cursor::new(text).eat(MAGIC)
}

/// Reads and verifies the stages of a file.
pub fn parse(text: &str) -> Result<Vec<Graph>, ParseError> {
    let mut cursor = Cursor::new(text);
    cursor.expect(MAGIC)?;
    let start = cursor.offset();
    let version = cursor.integer()?;
    if !(1..=VERSION).contains(&version) {
        return Err(
            cursor.error_at(start, format!("this diffc reads version {VERSION}, not {version}; upgrade it"))
        );
    }
    let mut graphs: Vec<Graph> = Vec::new();
    while graphs.is_empty() || !cursor.at_end() {
        let start = cursor.offset();
        let graph = stage(&mut cursor)?;
        // Stages become folders, and some file systems ignore case.
        if graphs.iter().any(|other| other.stage().eq_ignore_ascii_case(graph.stage())) {
            return Err(cursor.error_at(start, format!("two stages are named `{}`", graph.stage())));
        }
        verify(&graph).map_err(|error| cursor.error_at(start, error))?;
        graphs.push(graph);
    }
    Ok(graphs)
}

fn stage(cursor: &mut Cursor<'_>) -> Result<Graph, ParseError> {
    cursor.expect("stage")?;
    let mut stage =
        Stage { graph: Graph::new(cursor.take(Token::Word, "the stage's name")?), names: HashMap::new() };
    cursor.expect("{")?;
    while !cursor.eat("}") {
        if cursor.eat("output") {
            let name = cursor.string()?;
            cursor.expect("=")?;
            let value = stage.operand(cursor)?;
            stage.graph.add_output(name, value);
        } else {
            stage.definition(cursor)?;
        }
    }
    Ok(stage.graph)
}

struct Stage<'a> {
    graph: Graph,
    names: HashMap<&'a str, Value>,
}

/// An operand as it is written: `%x`, or `bias=%x`.
struct Argument<'a> {
    start: usize,
    name: Option<&'a str>,
    value: Value,
}

/// The operands in the operation's order. One with a name goes to its place, and the others fill the rest in turn.
fn in_order(cursor: &Cursor<'_>, op: &Op, args: Vec<Argument<'_>>) -> Result<Vec<Value>, ParseError> {
    let roles = op.roles(args.len());
    let mut places = vec![None; args.len()];
    let mut unnamed = Vec::new();
    for Argument { start, name, value } in args {
        let Some(name) = name else {
            unnamed.push(value);
            continue;
        };
        let Some(place) =
            (0..roles.len()).find(|&place| roles[place].name() == name && places[place].is_none())
        else {
            let names: Vec<&str> = roles.iter().map(|role| role.name()).collect();
            let problem =
                format!("{} has no place for `{name}` here; it takes {}", op.name(), names.join(", "));
            return Err(cursor.error_at(start, problem));
        };
        places[place] = Some(value);
    }
    let mut unnamed = unnamed.into_iter();
    Ok(places.into_iter().filter_map(|value| value.or_else(|| unnamed.next())).collect())
}

impl<'a> Stage<'a> {
    fn definition(&mut self, cursor: &mut Cursor<'a>) -> Result<(), ParseError> {
        let hoisted = cursor.eat("hoisted");
        let start = cursor.offset();
        let name = cursor.take(Token::Name, "a `%name`, `output` or `}`")?;
        cursor.expect("=")?;
        let operation = cursor.clone();
        let op_name = cursor.take(Token::Word, "an operation")?;

        let (node, stated) = if op_name == "input" {
            let input = cursor.string()?;
            let attributes = Attributes::parse(cursor, operation)?;
            cursor.expect(":")?;
            let stated = ty(cursor)?;
            (Node::new(&name[1..], attributes.into_input(input, stated.shape.clone())?, []), Some(stated))
        } else {
            cursor.expect("(")?;
            let args = cursor.list(")", |cursor| self.argument(cursor))?;
            let has_bias = args.iter().any(|arg| arg.name == Some(Role::Bias.name()));
            let op = Attributes::parse(cursor, operation)?.into_op(op_name, has_bias)?;
            let args = in_order(cursor, &op, args)?;
            let mut node = Node::new(&name[1..], op, args);
            while cursor.eat("|>") {
                node.epilogue.push(self.step(cursor)?);
            }
            (node, if cursor.eat(":") { Some(ty(cursor)?) } else { None })
        };

        let value =
            self.graph.add(Node { hoisted, ..node }).map_err(|error| cursor.error_at(start, error))?;
        let actual = self.graph.ty(value);
        if let Some(stated) = stated.filter(|stated| stated != actual) {
            return Err(cursor.error_at(start, format!("`{name}` is {actual}, not {stated}")));
        }
        match self.names.insert(name, value) {
            Some(_) => Err(cursor.error_at(start, format!("`{name}` is defined twice"))),
            None => Ok(()),
        }
    }

    fn step(&mut self, cursor: &mut Cursor<'a>) -> Result<Step, ParseError> {
        let start = cursor.clone();
        let function = cursor.take(Token::Word, "").ok().and_then(pointwise);
        let function = function.ok_or_else(|| start.expected("a pointwise function"))?;
        let mut operand = None;
        if function.is_binary() {
            cursor.expect("(")?;
            operand = Some(self.operand(cursor)?);
            cursor.expect(")")?;
        }
        Ok(Step { function, operand })
    }

    fn argument(&mut self, cursor: &mut Cursor<'a>) -> Result<Argument<'a>, ParseError> {
        let start = cursor.offset();
        let mut name = None;
        if cursor.is_attribute() {
            name = Some(cursor.take(Token::Word, "an operand's name")?);
            cursor.expect("=")?;
        }
        Ok(Argument { start, name, value: self.operand(cursor)? })
    }

    fn operand(&mut self, cursor: &mut Cursor<'a>) -> Result<Value, ParseError> {
        let start = cursor.offset();
        if cursor.is(Token::Name) {
            let name = cursor.take(Token::Name, "")?;
            self.names
                .get(name)
                .copied()
                .ok_or_else(|| cursor.error_at(start, format!("`{name}` is not defined above")))
        } else {
            let weight = weight(cursor, 0)?;
            self.graph.add_weight(weight).map_err(|error| cursor.error_at(start, error))
        }
    }
}

fn weight(cursor: &mut Cursor<'_>, depth: usize) -> Result<Weight, ParseError> {
    if depth > MAX_NESTING {
        return Err(cursor.error_at(cursor.offset(), format!("weights nest at most {MAX_NESTING} deep")));
    }
    if cursor.eat("@") {
        return Ok(Weight::Source { name: cursor.string()?, shape: cursor.integers()? });
    }
    let functions = [
        "fill",
        "permute",
        "reshape",
        "scale",
        "slice",
        "concat",
        "cast",
        "sum",
        "product",
        "row_scales",
        "row_bytes",
    ];
    let function = functions.into_iter().find(|function| cursor.eat(function));
    let function = function.ok_or_else(|| cursor.expected("a `%name` or a weight"))?;
    cursor.expect("(")?;
    let inner = |cursor: &mut Cursor<'_>| {
        let inner = Box::new(weight(cursor, depth + 1)?);
        cursor.expect(",").map(|()| inner)
    };
    let weight = match function {
        "permute" => Weight::Permute(inner(cursor)?, cursor.integers()?),
        "reshape" => Weight::Reshape(inner(cursor)?, cursor.integers()?),
        "scale" => Weight::Scale(inner(cursor)?, cursor.float()?),
        "slice" => {
            let inner = inner(cursor)?;
            let axis = cursor.integer()?;
            let mut next = || cursor.expect(",").and_then(|()| cursor.integer());
            Weight::Slice { inner, axis, start: next()?, len: next()? }
        }
        "cast" => Weight::Cast(inner(cursor)?, dtype(cursor)?),
        "sum" => Weight::Sum([*inner(cursor)?, weight(cursor, depth + 1)?].into()),
        "product" => Weight::Product([*inner(cursor)?, weight(cursor, depth + 1)?].into()),
        "row_scales" => Weight::RowScales(weight(cursor, depth + 1)?.into()),
        "row_bytes" => Weight::RowBytes(weight(cursor, depth + 1)?.into()),
        "concat" => {
            cursor.expect("[")?;
            let parts = cursor.list("]", |cursor| weight(cursor, depth + 1))?;
            cursor.expect(",")?;
            Weight::Concat(parts, cursor.integer()?)
        }
        _ => {
            let value = cursor.float()?;
            cursor.expect(",")?;
            Weight::Fill { value, shape: cursor.integers()? }
        }
    };
    cursor.expect(")")?;
    Ok(weight)
}

fn dtype(cursor: &mut Cursor<'_>) -> Result<DType, ParseError> {
    let mut dtypes =
        [DType::F32, DType::F16, DType::I8].into_iter().chain(BlockFormat::ALL.map(DType::Blocks));
    let dtype = dtypes.find(|dtype| cursor.eat(&dtype.to_string()));
    dtype.ok_or_else(|| cursor.expected("`f32`, `f16`, `i8` or a format of blocks, such as `int4`"))
}

fn ty(cursor: &mut Cursor<'_>) -> Result<Type, ParseError> {
    Ok(Type { dtype: dtype(cursor)?, shape: cursor.integers()? })
}
