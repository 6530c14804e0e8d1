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
    let cases: [(&str, &[f32]); 34] = [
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
        (r#"layer_norm(@"x"[1,2]) eps=0.75"#, &[-0.5, 0.5]),
        (r#"rms_norm(@"x"[1,2], @"g"[2]) eps=1.5"#, &[0.5, 2.]),
        // Heads 0 and 1 share the first values, and heads 2 and 3 the second.
        (r#"attention(@"q"[1,1,4], @"k"[1,1,2], @"v"[1,1,2]) heads=4 scale=1.0"#, &[1., 1., 2., 2.]),
        (
            r#"attention(fill(0, [1,1,1]), @"k"[1,2,1], @"v"[1,2,1], bias=scale(@"b"[1,1,1,2], 1.0986123)) heads=1 scale=1.0"#,
            &[1.75],
        ),
        (
            r#"attention(fill(0, [1,3,1]), @"k"[1,3,1], @"v"[1,3,1], count=fill(2, [1])) heads=1 scale=1.0 causal=true"#,
            &[1., 1.5, 1.5],
        ),
        (r#"iota() shape=[2,2] axis=0 start=5"#, &[5., 5., 6., 6.]),
        // The angles are π and π/2.
        (r#"rotations(fill(3.1415927, [1,1])) widths=[4] theta=4.0"#, &[-1., 0., 0., 1.]),
        // These rotations are the complex numbers 1 + 2i and 3 + 4i.
        (r#"rope(@"x"[1,4], @"r"[1,4]) pairing=adjacent"#, &[-3., 4., -7., 24.]),
        (r#"rope(@"x"[1,4], @"r"[1,4]) pairing=halves"#, &[-5., -10., 5., 20.]),
        (r#"sub(@"x"[2], fill(3, [1])) |> div(fill(4, [1]))"#, &[-0.5, -0.25]),
        (r#"sub_from(@"x"[2], fill(3, [1])) |> div_into(fill(4, [1]))"#, &[2., 4.]),
        (r#"tanh(fill(1.0986123, [1]))"#, &[0.8]),
        (r#"sigmoid(fill(1.0986123, [1]))"#, &[0.75]),
        // These are PyTorch's.
        (r#"gelu_tanh(@"x"[2])"#, &[0.841_192, 1.954_597_7]),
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
