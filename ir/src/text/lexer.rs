//! Tokens, and a cursor over them that reports errors by line and column.

use std::str::FromStr;

use logos::{Lexer, Logos};

/// A fault in the text form.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("line {line}, column {column}: {problem}")]
pub struct ParseError {
    line: usize,
    column: usize,
    problem: String,
}

#[derive(Logos, Clone, Copy, Debug, PartialEq, Eq)]
#[logos(skip r"[\s\u{feff}]+")]
#[logos(skip(r"//[^\n\r]*", allow_greedy = true))]
pub(super) enum Token {
    #[regex(r"[A-Za-z_][A-Za-z0-9_-]*")]
    Word,
    #[regex(r"%[A-Za-z0-9_.]+")]
    Name,
    #[regex(r"-?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")]
    Number,
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    Quoted,
    #[regex(r"[(){}\[\],:=@]|\|>")]
    Mark,
}

#[derive(Clone)]
pub(super) struct Cursor<'a> {
    lexer: Lexer<'a, Token>,
    /// The token that `lexer.slice()` spans. `None` is the end, or text that is no token.
    token: Option<Token>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut cursor = Self { lexer: Token::lexer(text), token: None };
        cursor.advance();
        cursor
    }

    fn advance(&mut self) -> &'a str {
        let text = self.lexer.slice();
        self.token = self.lexer.next().and_then(Result::ok);
        text
    }

    /// Where the next token starts.
    pub(super) fn offset(&self) -> usize {
        self.lexer.span().start
    }

    pub(super) fn at_end(&self) -> bool {
        self.offset() == self.lexer.source().len()
    }

    pub(super) fn is(&self, token: Token) -> bool {
        self.token == Some(token)
    }

    /// Whether the tokens ahead are a word and `=`.
    pub(super) fn is_attribute(&self) -> bool {
        let mut ahead = self.clone();
        ahead.advance();
        self.is(Token::Word) && ahead.eat("=")
    }

    /// Takes the next token if it is this word or mark.
    pub(super) fn eat(&mut self, text: &str) -> bool {
        let found = self.lexer.slice() == text;
        if found {
            self.advance();
        }
        found
    }

    pub(super) fn expect(&mut self, text: &str) -> Result<(), ParseError> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    pub(super) fn take(&mut self, token: Token, description: &str) -> Result<&'a str, ParseError> {
        if self.is(token) { Ok(self.advance()) } else { Err(self.expected(description)) }
    }

    fn number<T: FromStr>(&mut self, description: &str, valid: impl Fn(&T) -> bool) -> Result<T, ParseError> {
        let number = self.lexer.slice().parse().ok().filter(|number| self.is(Token::Number) && valid(number));
        let number = number.ok_or_else(|| self.expected(description))?;
        self.advance();
        Ok(number)
    }

    pub(super) fn integer(&mut self) -> Result<usize, ParseError> {
        self.number("a whole number", |_| true)
    }

    pub(super) fn signed(&mut self) -> Result<isize, ParseError> {
        self.number("an integer", |_| true)
    }

    pub(super) fn float(&mut self) -> Result<f32, ParseError> {
        self.number("a finite number", |number: &f32| number.is_finite())
    }

    pub(super) fn integers(&mut self) -> Result<Vec<usize>, ParseError> {
        self.expect("[")?;
        self.list("]", Self::integer)
    }

    /// Items separated by commas, up to and including `close`.
    pub(super) fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T, ParseError>,
    ) -> Result<Vec<T>, ParseError> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }

    /// A string with JSON's escapes.
    pub(super) fn string(&mut self) -> Result<String, ParseError> {
        let start = self.offset();
        let quoted = self.take(Token::Quoted, "a quoted name")?;
        serde_json::from_str(quoted).map_err(|_| self.error_at(start, "this string is not a JSON string"))
    }

    pub(super) fn expected(&self, description: &str) -> ParseError {
        let found = if self.at_end() {
            "the end of the file".to_owned()
        } else {
            format!("{:?}", self.lexer.slice().chars().take(40).collect::<String>())
        };
        self.error_at(self.offset(), format!("expected {description}, found {found}"))
    }

    /// This counts the lines before the offset, so an error must not be made only to be dropped.
    pub(super) fn error_at(&self, offset: usize, problem: impl ToString) -> ParseError {
        let before = &self.lexer.source()[..offset];
        ParseError {
            line: before.matches('\n').count() + 1,
            column: before.chars().rev().take_while(|&c| c != '\n').count() + 1,
            problem: problem.to_string(),
        }
    }
}
