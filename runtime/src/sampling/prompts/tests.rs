//! Pieces and chunks. The root package compares whole pictures with those of each tool's formula.

use proptest::prelude::*;
use serde_json::Value;

use super::chunks::chunks;
use super::syntax::{Piece, parse};
use crate::format::PromptSyntax::{A1111, Comfy, Plain};
use crate::format::recipe::{Tokenizer, TokenizerKind};
use crate::format::{AddedToken, PromptSyntax, SYMBOLS};
use crate::tokenizer::Encoder;

#[test]
fn pieces_are_those_of_the_tools_rules() {
    let vectors: Vec<Value> = serde_json::from_str(include_str!("../../../vectors/prompts.json")).unwrap();
    for vector in vectors {
        for syntax in [A1111, Comfy] {
            let expected: Vec<(String, f64)> =
                serde_json::from_value(vector[syntax.to_string()].clone()).unwrap();
            let expected: Vec<Piece> =
                expected.into_iter().map(|(text, weight)| Piece { text, weight }).collect();
            assert_eq!(
                parse(vector["text"].as_str().unwrap(), syntax),
                expected,
                "{syntax} {}",
                vector["text"]
            );
        }
    }
}

/// A1111's documentation gives these weights.
#[test]
fn a1111s_own_example() {
    let pieces = parse("a (((house:1.3)) [on] a (hill:0.5), sun, (((sky))).", A1111);
    let weights: Vec<String> = pieces.iter().map(|piece| format!("{:.4}", piece.weight)).collect();
    assert_eq!(weights.join(" "), "1.0000 1.5730 1.1000 1.0000 1.1000 0.5500 1.1000 1.4641 1.1000");
}

/// The lengths of the chunks, where each letter is a token, and `ti` is an inversion of four.
fn lengths(text: &str, syntax: PromptSyntax, room: usize) -> Vec<usize> {
    let added = vec![AddedToken { text: "ti".into(), id: 600, normalized: true, vectors: Some(4) }];
    let tokenizer =
        Tokenizer { kind: TokenizerKind::WordBpe, file: String::new(), sha256: String::new(), added };
    let table: Vec<u8> = (0..SYMBOLS as u32).flat_map(u32::to_le_bytes).collect();
    chunks(&parse(text, syntax), syntax, &Encoder::new(&tokenizer, &table).unwrap(), room)
        .iter()
        .map(Vec::len)
        .collect()
}

#[test]
fn each_syntax_cuts_where_its_tool_does() {
    let letters = |count| "a".repeat(count);
    for (text, syntax, expected) in [
        (format!("{}, {}", letters(55), letters(30)), Plain, &[75, 11][..]),
        (format!("{}, {}", letters(55), letters(30)), A1111, &[56, 30]),
        (format!("{}, {}", letters(54), letters(30)), A1111, &[75, 10]),
        ("BREAK a BREAK BREAK bc BREAK".into(), A1111, &[0, 1, 0, 2]),
        (format!("{} ti", letters(72)), A1111, &[72, 4]),
        (format!("{} ti", letters(72)), Plain, &[75, 1]),
        (format!("{} ({})", letters(70), letters(7)), Comfy, &[70, 7]),
        (format!("{} ({})", letters(70), letters(8)), Comfy, &[75, 3]),
        ("a BREAK".into(), Comfy, &[6]),
        (String::new(), A1111, &[0]),
    ] {
        assert_eq!(lengths(&text, syntax, 75), expected, "{syntax} {text}");
    }
}

#[test]
fn brackets_may_nest_as_deeply_as_a_prompt_is_long() {
    let text = format!("{}a{}", "(".repeat(5000), ")".repeat(5000));
    assert_eq!([A1111, Comfy].map(|syntax| parse(&text, syntax).len()), [1, 1]);
}

proptest! {
    #[test]
    fn no_letter_is_lost_and_no_chunk_overflows(text in r"([a-h]|[\[\]():\\, ]|:1\.5\)|BREAK| ti |é){0,40}", room in 1..9usize) {
        let letters = |text: &str| text.chars().filter(|c| c.is_alphabetic()).collect::<String>();
        for syntax in [Plain, A1111, Comfy] {
            let joined: String = parse(&text, syntax).into_iter().map(|piece| piece.text).collect();
            prop_assert_eq!(letters(&joined), letters(&text));
            prop_assert!(lengths(&text, syntax, room).iter().all(|&length| length <= room));
        }
    }

    #[test]
    fn text_with_its_brackets_escaped_has_no_weight(text in r"[a-c\[\]():. 0-9]{1,30}") {
        for (syntax, brackets) in [(A1111, "()[]"), (Comfy, "()")] {
            let escape = |c: char| if brackets.contains(c) { format!("\\{c}") } else { c.into() };
            let escaped: String = text.chars().map(escape).collect();
            prop_assert_eq!(parse(&escaped, syntax), parse(&text, Plain));
        }
    }
}
