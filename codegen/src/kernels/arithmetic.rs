//! These functions build WGSL expressions from an index and a constant, and leave out operations that would
//! do nothing. Each constant becomes a hole: an offset where it is added, and a size anywhere else.

use super::template::{offset, size};

pub(super) const ZERO: &str = "0u";

/// Puts a sum in brackets, so that it can be multiplied or divided.
fn factor(expression: &str) -> String {
    if expression.contains(['+', '-']) { format!("({expression})") } else { expression.into() }
}

pub(super) fn times(expression: &str, constant: usize) -> String {
    if constant == 1 || expression == ZERO {
        expression.into()
    } else {
        format!("{} * {}", factor(expression), size(constant))
    }
}

pub(super) fn quotient(expression: &str, constant: usize) -> String {
    if constant == 1 { expression.into() } else { format!("{} / {}", factor(expression), size(constant)) }
}

pub(super) fn remainder(expression: &str, constant: usize) -> String {
    if constant == 1 { ZERO.into() } else { format!("{} % {}", factor(expression), size(constant)) }
}

pub(super) fn plus(expression: &str, constant: usize) -> String {
    if expression == ZERO {
        offset(constant).to_string()
    } else if constant == 0 {
        expression.into()
    } else {
        format!("{expression} + {}", offset(constant))
    }
}

pub(super) fn minus(expression: &str, constant: isize) -> String {
    if constant <= 0 {
        plus(expression, constant.unsigned_abs())
    } else {
        format!("{expression} - {}", size(constant.unsigned_abs()))
    }
}

pub(super) fn sum<'a>(terms: impl IntoIterator<Item = &'a str>) -> String {
    let terms: Vec<&str> = terms.into_iter().filter(|&term| term != ZERO).collect();
    if terms.is_empty() { ZERO.into() } else { terms.join(" + ") }
}

/// Keeps an expression below `limit`. The caller knows it to be below `reach`, which may be enough already.
pub(super) fn clamped(expression: &str, reach: usize, limit: usize) -> String {
    if reach <= limit { expression.into() } else { format!("min({expression}, {})", size(limit - 1)) }
}
