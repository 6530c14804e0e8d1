//! Listings that stop early.

use safetensors::Dtype;

use super::{EXACT, safetensors, sandbox, values};

#[test]
fn a_cut_anywhere_is_completed_rightly_or_refused() {
    let (sandbox, text) = sandbox("whole");
    let whole = sandbox.inspect("listing")["stages"][0].clone();
    let middle_ends = text.find("mid_block.resnets.1.norm1.bias").unwrap();
    let last_lines = text.rmatch_indices('\n').map(|(at, _)| at).skip(2).take(18);
    for cut in (1500..text.len() - 200).step_by(487).chain(last_lines) {
        sandbox.write("cut", &text[..cut]);
        if cut < middle_ends - 30 {
            sandbox.refuses("inspect cut", &["stops after", "unknown"]);
            continue;
        }
        let (stage, listed) = (
            &sandbox.inspect("cut")["stages"][0],
            text[..cut].lines().filter(|line| line.contains("load") && line.ends_with('>')),
        );
        assert_eq!(
            [&stage["tensors"], &stage["parameters"]],
            [&whole["tensors"], &whole["parameters"]],
            "at {cut}"
        );
        assert_eq!(stage["inferred"], whole["tensors"].as_u64().unwrap() - listed.count() as u64, "at {cut}");
    }
}

#[test]
fn a_hole_is_no_cut() {
    let (sandbox, text) = sandbox("whole");
    let lines = text[..text.find("up_blocks.1").unwrap()].lines();
    sandbox.write(
        "cut",
        lines
            .filter(|line| !line.contains("up_blocks.0.resnets.0.norm2.bias"))
            .collect::<Vec<_>>()
            .join("\n"),
    );
    sandbox.refuses("inspect cut", &["up_blocks.0.resnets.0.norm2.bias", "missing"]);
}

#[test]
fn weights_settle_what_a_cut_leaves_open_and_are_checked_against_the_rest() {
    let (sandbox, text) = sandbox("mixed");
    sandbox.write("cut", &text[..text.find("up_blocks.0.attentions.0.proj_in").unwrap()]);
    sandbox.refuses("inspect cut", &["is cut", "attn1.to_k", "--weights"]);

    let mut tensors = values(&text, Dtype::I8);
    sandbox.write("values", safetensors(&tensors));
    sandbox.ok(&format!("compile cut --weights values {EXACT}"));
    assert!(sandbox.step_error("out", "int8/mixed") < 1e-2);

    tensors.get_mut("conv_out.weight").unwrap().1 = vec![8, 32, 3, 3];
    sandbox.write("values", safetensors(&tensors));
    sandbox
        .refuses("compile cut --weights values -o other", &["conv_out.weight", "[8,32,3,3]", "[4,64,3,3]"]);
}
