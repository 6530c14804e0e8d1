//! The parameters of a module as IREE prints it. Only these lines are read:
//!
//! ```text
//! util.global private @sym = #stream.parameter.named<"model"::"key"> : tensor<320x4xf16>
//! %0 = util.global.load @sym : tensor<320x4xf16>
//! func.func @main(%arg0: tensor<1x4x64x64xf16>) ...
//! %1 = hal.tensor.import %arg0 : !hal.buffer_view -> tensor<1x4x64x64xf16>
//! ```

use std::collections::HashMap;

use logos::Logos;
use safetensors::Dtype;

use super::{Listed, Page};
use crate::Result;
use crate::source::Checkpoint;
use crate::source::checkpoint::Exported;

/// What exporters put before a parameter's key to make its symbol.
const SYMBOL_PREFIXES: [&str; 2] = ["__auto.", "_params."];

#[derive(Logos, Clone, Copy, Debug, PartialEq, Eq)]
#[logos(skip r"\s+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
enum Token {
    #[regex(r"[A-Za-z_#!%][A-Za-z0-9_.$-]*")]
    Word,
    #[regex(r#"@([A-Za-z0-9_.$-]+|"([^"\\]|\\.)*")"#)]
    Symbol,
    #[regex(r#""([^"\\]|\\.)*""#)]
    Quoted,
    #[regex(r"tensor<[^<>]*>|!torch\.vtensor<[^<>]*>")]
    TensorType,
    #[token("(")]
    Open,
    #[token(")")]
    Close,
    #[token(":")]
    Colon,
}

/// A token, its text, and where it starts on the page.
type Lexeme<'a> = (Token, &'a str, usize);

/// What is wrong, and where on the page.
type Fault = (usize, String);

pub(in crate::source) fn is_in(page: &Page<'_>) -> bool {
    page.text.contains("util.global")
}

pub(in crate::source) fn read(page: &Page<'_>) -> Result<Checkpoint> {
    let (mut module, mut notes) = (Module::default(), Vec::new());
    for (start, line) in page.lines() {
        if module.open_brackets == 0
            && !["util.global", "func", "hal.tensor.import"].iter().any(|word| line.contains(word))
        {
            continue;
        }
        let mut lexer = Token::lexer(line).spanned();
        let tokens: Vec<Lexeme<'_>> = lexer
            .by_ref()
            .filter_map(|(token, span)| Some((token.ok()?, &line[span.clone()], start + span.start)))
            .collect();
        let end = start + line.trim_end().len();
        match module.line(&tokens, end) {
            Ok(()) => {}
            // Pages cut a long dump wherever it reaches their limit.
            Err((at, _)) if at == end && !page.text[end..].contains(['%', '@', '}']) => {
                notes.push(format!(
                    "the listing is cut in line {}, whose tensor is not read",
                    page.line_at(start)
                ));
                break;
            }
            Err((at, problem)) => return Err(page.error_at(at, &problem)),
        }
    }

    // A body may load a global that is declared below it.
    for (symbol, shape, at) in module.loads {
        let name = module.keys.get(&symbol).cloned().unwrap_or_else(|| without_prefix(&symbol));
        if !module.keys.contains_key(&symbol) && !module.listed.0.contains_key(&name) {
            module.last_listed = Some(name.clone());
        }
        module.listed.add(name, shape).map_err(|problem| page.error_at(at, &problem))?;
    }
    let halves = [(Dtype::F16, ["xf16>", ",f16>"]), (Dtype::BF16, ["xbf16>", ",bf16>"])];
    let is_declared = |ends: &[&str; 2]| {
        page.text
            .lines()
            .any(|line| line.contains("util.global") && ends.iter().any(|end| line.contains(end)))
    };
    let half_types =
        halves.into_iter().filter(|(_, ends)| is_declared(ends)).map(|(dtype, _)| dtype).collect();
    Ok(Checkpoint {
        module: Exported { input_shapes: module.inputs, last_listed: module.last_listed, half_types },
        notes,
        ..module.listed.into_checkpoint(page)?
    })
}

#[derive(Default)]
struct Module {
    listed: Listed,
    /// Each declared symbol's name in the checkpoint.
    keys: HashMap<String, String>,
    loads: Vec<(String, Vec<usize>, usize)>,
    last_listed: Option<String>,
    inputs: Vec<Vec<usize>>,
    /// Whether the function in hand is public, and no earlier one has given the inputs.
    in_entry: bool,
    /// Nonzero inside a function's arguments, which may span lines.
    open_brackets: usize,
}

impl Module {
    /// `end` is where the line's text ends.
    fn line(&mut self, tokens: &[Lexeme<'_>], end: usize) -> Result<(), Fault> {
        if self.open_brackets > 0 {
            self.arguments(tokens);
            return Ok(());
        }
        // The operation's name follows its results, if it has any.
        let is_result = |&&(_, text, _): &&Lexeme<'_>| text.starts_with('%');
        let tokens = &tokens[tokens.iter().take_while(is_result).count()..];
        match tokens.first().map(|&(_, text, _)| text) {
            Some("util.global") => {
                if let Some((symbol, shape, at)) = global(tokens, end)? {
                    let name = parameter_key(tokens).map_or_else(|| without_prefix(&symbol), unescape);
                    self.keys.insert(symbol, name.clone());
                    self.last_listed = Some(name.clone());
                    self.listed.add(name, shape).map_err(|problem| (at, problem))?;
                }
            }
            Some("util.global.load") => self.loads.extend(global(tokens, end)?),
            Some("func.func" | "util.func") => {
                self.in_entry =
                    self.inputs.is_empty() && tokens.get(1).is_some_and(|&(_, text, _)| text != "private");
                self.arguments(tokens);
            }
            Some("hal.tensor.import") if self.in_entry => {
                self.inputs.extend(last_type(tokens).and_then(|(text, _)| shape(text)))
            }
            _ => {}
        }
        Ok(())
    }

    fn arguments(&mut self, tokens: &[Lexeme<'_>]) {
        for &(token, text, _) in tokens {
            match token {
                Token::Open => self.open_brackets += 1,
                Token::Close if self.open_brackets <= 1 => {
                    self.open_brackets = 0;
                    // Imports give the shapes only where the signature has none.
                    self.in_entry &= self.inputs.is_empty();
                    return;
                }
                Token::Close => self.open_brackets -= 1,
                Token::TensorType if self.in_entry => self.inputs.extend(shape(text)),
                _ => {}
            }
        }
    }
}

/// The symbol and shape of a declaration or a load, and where the shape is. A global that is not a
/// tensor, such as a device, gives `None`.
fn global(tokens: &[Lexeme<'_>], end: usize) -> Result<Option<(String, Vec<usize>, usize)>, Fault> {
    let expected = |what: &str| (end, format!("expected {what} before the end of the line"));
    let &(_, symbol, _) =
        tokens.iter().find(|lexeme| lexeme.0 == Token::Symbol).ok_or_else(|| expected("an @symbol"))?;
    let Some((text, at)) = last_type(tokens) else {
        let is_other_type = |pair: &[Lexeme<'_>]| {
            let word = pair[1].1;
            let is_scalar =
                word == "index" || word.starts_with(['i', 'f']) && word[1..].parse::<u8>().is_ok();
            pair[0].0 == Token::Colon && (is_scalar || word.starts_with('!'))
        };
        return if tokens.windows(2).any(is_other_type) && parameter_key(tokens).is_none() {
            Ok(None)
        } else {
            Err(expected("`: tensor<…>`"))
        };
    };
    let shape =
        shape(text).ok_or_else(|| (at, format!("expected a tensor with a fixed shape, found {text:?}")))?;
    Ok(Some((unescape(&symbol[1..]), shape, at)))
}

fn last_type<'a>(tokens: &[Lexeme<'a>]) -> Option<(&'a str, usize)> {
    tokens.iter().rfind(|lexeme| lexeme.0 == Token::TensorType).map(|&(_, text, at)| (text, at))
}

/// The quoted key of `#stream.parameter.named<"scope"::"key">`, whose scope is optional.
fn parameter_key<'a>(tokens: &[Lexeme<'a>]) -> Option<&'a str> {
    let attribute = tokens
        .iter()
        .position(|(token, text, _)| *token == Token::Word && text.ends_with(".parameter.named"))?;
    match tokens[attribute + 1..] {
        [(Token::Quoted, ..), (Token::Colon, ..), (Token::Colon, ..), (Token::Quoted, key, _), ..]
        | [(Token::Quoted, key, _), ..] => Some(key),
        _ => None,
    }
}

/// The extents of `tensor<320x4xf16>` or `!torch.vtensor<[320,4],f16>`.
fn shape(ty: &str) -> Option<Vec<usize>> {
    let inside = ty.split_once('<')?.1.trim_end_matches('>');
    if let Some(list) = inside.strip_prefix('[') {
        let list = list.split_once(']')?.0;
        return list
            .split(',')
            .filter(|_| !list.is_empty())
            .map(|extent| extent.trim().parse().ok())
            .collect();
    }
    let parts: Vec<&str> = inside.strip_suffix("index").unwrap_or(inside).split('x').collect();
    let (element, extents) = parts.split_last()?;
    let shape: Option<_> = extents.iter().map(|extent| extent.trim().parse().ok()).collect();
    shape.filter(|_| !element.starts_with(|c: char| c.is_ascii_digit() || c == '?'))
}

fn without_prefix(symbol: &str) -> String {
    SYMBOL_PREFIXES.iter().find_map(|prefix| symbol.strip_prefix(prefix)).unwrap_or(symbol).into()
}

/// A bare name, or a quoted one with MLIR's escapes: `\"`, `\\`, `\n`, `\t`, or two hex digits.
fn unescape(text: &str) -> String {
    let Some(mut rest) = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')) else {
        return text.into();
    };
    let mut bytes = Vec::new();
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend(plain.bytes());
        let (byte, length) = match (
            escape.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()),
            escape.bytes().next(),
        ) {
            (Some(byte), _) => (byte, 2),
            (_, Some(b'n')) => (b'\n', 1),
            (_, Some(b't')) => (b'\t', 1),
            (_, Some(byte @ (b'"' | b'\\'))) => (byte, 1),
            _ => (b'\\', 0),
        };
        bytes.push(byte);
        rest = &escape[length..];
    }
    bytes.extend(rest.bytes());
    String::from_utf8_lossy(&bytes).into_owned()
}
