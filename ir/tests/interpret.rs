//! The interpreter on values worked out by hand. The root package compares it with diffusers.

use std::collections::BTreeMap;

use diffc_ir::{Tensor, WeightError, Weights, interpret, parse};

/// Every tensor is 1, 2, 3, and so on.
struct Counting;

impl Weights for Counting {
    fn read(&self, _: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        Ok((1..=shape.iter().product()).map(|count: usize| count as f32).collect())
    }
}

#[test]
fn operations_follow_their_definitions() {
    let cases: [(&str, &[f32]); 20] = [
        (r#"transpose(@"x"[2,3]) perm=[1,0]"#, &[1., 4., 2., 5., 3., 6.]),
        (r#"slice(@"x"[2,3]) axis=1 start=1 len=2"#, &[2., 3., 5., 6.]),
        (r#"concat(@"x"[2,1], @"w"[2,2]) axis=1"#, &[1., 1., 2., 2., 3., 4.]),
        (r#"pad(@"x"[1,2]) before=[1,0] after=[0,1]"#, &[0., 0., 0., 1., 2., 0.]),
        (r#"upsample(@"x"[2,1]) factors=[1,2]"#, &[1., 1., 2., 2.]),
        (
            r#"mul(@"x"[2,1], scale(@"w"[1,3], 0.5)) |> add(fill(10, [1,1]))"#,
            &[10.5, 11., 11.5, 11., 12., 13.],
        ),
        (r#"linear(@"x"[1,2], @"w"[2,2], @"b"[2])"#, &[6., 13.]),
        (r#"linear(fill(1, [1,1]), cast(fill(2049, [1,1]), f16))"#, &[2048.]),
        (r#"conv2d(@"x"[1,1,2,2], @"w"[1,1,2,2]) pad=[0,0,0,1]"#, &[30., 14.]),
        (r#"contract(@"x"[1,1,2,1], @"w"[1,2,2,1]) upsample=2 pad=[0,1,0,0] stride=2"#, &[6., 16.]),
        (r#"group_norm(@"x"[1,2,2], @"g"[2], @"b"[2]) groups=2 eps=0.75"#, &[0.5, 1.5, 1., 3.]),
        // The scores differ by ln 3, so the values mix as 1 to 3.
        (r#"attention(fill(1, [1,1,1]), @"k"[1,2,1], @"v"[1,2,1]) heads=1 scale=1.0986123"#, &[1.75]),
        (
            r#"attention(fill(1, [1,2,1]), @"k"[1,2,1], @"v"[1,2,1]) heads=1 scale=1.0986123 causal=true"#,
            &[1., 1.75],
        ),
        (
            r#"attention(fill(1, [1,1,1]), @"k"[1,3,1], @"v"[1,3,1], fill(2, [1])) heads=1 scale=1.0986123"#,
            &[1.75],
        ),
        (r#"layer_norm(@"x"[2,2], @"g"[2], @"b"[2]) eps=0.75"#, &[0.5, 3., 0.5, 3.]),
        (r#"gather(@"ids"[3], @"table"[2,2])"#, &[3., 4., 0., 0., 0., 0.]),
        (r#"gather(@"ids"[3], @"table"[2,2]) first=2"#, &[0., 0., 1., 2., 3., 4.]),
        (r#"argmax(concat([@"x"[1,3], @"x"[1,3]], 1))"#, &[2.]),
        // Φ(1) and Φ(2), from a table of the normal distribution.
        (r#"gelu(@"x"[2])"#, &[0.841_344_7, 2. * 0.977_249_9]),
        (r#"quick_gelu(fill(0.5875441, [1]))"#, &[0.587_544_1 * 0.731_058_6]),
    ];
    for (operation, expected) in cases {
        let graph =
            &parse(&format!("diffc-ir 1 stage s {{ %y = {operation} output \"y\" = %y }}")).unwrap()[0];
        let actual = &interpret(graph, &Counting, &BTreeMap::new()).unwrap()["y"];
        assert_eq!(actual.data.len(), expected.len(), "{operation}");
        let expected = Tensor { shape: actual.shape.clone(), data: expected.to_vec() };
        assert!(actual.relative_error(&expected) < 1e-6, "{operation}: {actual:?}");
    }
}

#[test]
fn a_missing_input_is_named() {
    let graph = &parse(r#"diffc-ir 1 stage s { %x = input "x" : f32[2] output "y" = %x }"#).unwrap()[0];
    let error = interpret(graph, &Counting, &BTreeMap::new()).unwrap_err();
    assert_eq!(error.to_string(), "input `x` must be given, with shape [2]");
}
