//! What is said of prompts and of textual inversions. `pictures.rs` has what they paint.

use diffc_ir::Tensor;
use safetensors::Dtype;

use super::{against, sandbox, seeded};
use crate::support::{Tensors, encode, in_repository, reference};

#[test]
fn what_a_prompt_asks_for_in_vain_is_noted_and_what_cannot_be_read_is_refused() {
    let sandbox = sandbox("sd1");
    sandbox.ok(&format!("compile {} --target native -o site", seeded()));
    let generate = "generate site --steps 1 --spacing trailing -o out.png";
    for (flags, phrase) in [
        (
            "--prompt (a␣cat:1.4)",
            "the prompt looks weighted, but is read as plain text; give --prompt-syntax",
        ),
        ("--prompt a --negative ((dull))", "the negative prompt looks weighted"),
        ("--prompt a␣<lora:b:1> --prompt-syntax a1111", "names a LoRA"),
        ("--prompt a␣BREAK␣b --prompt-syntax comfy", "BREAK"),
    ] {
        let notes = sandbox.ok(&format!("{generate} {flags}")).stderr;
        assert!(notes.contains(phrase), "{notes}");
    }
    assert!(!sandbox.ok(&format!("{generate} --prompt a␣cat␣(small),␣at␣3:15")).stderr.contains("note:"));

    let weighted = format!("{generate} --prompt-syntax a1111 --prompt");
    sandbox.refuses(&format!("{weighted} (a:1.2.3)"), &["weight", "not a finite number"]);
    sandbox.refuses(&format!("{weighted} a␣BREAK␣b␣BREAK␣c␣BREAK␣d"), &["4 chunks", "--max-tokens"]);
    sandbox.refuses(&format!("{weighted} {}", "(".repeat(20_000)), &["20000 bytes"]);
    let released = in_repository("tests/released/format-1/sd1");
    sandbox.refuses(
        &format!("generate {} --prompt-syntax comfy -o out.png", released.display()),
        &["compile it again"],
    );
}

#[test]
fn an_inversion_is_a_whole_word_in_any_case_and_in_comfys_spelling() {
    let sandbox = sandbox("sd1");
    let file = reference("stable-diffusion/Wispy.pt");
    let notes = sandbox
        .ok(&format!("compile {} --embedding {} --target native -o site", seeded(), file.display()))
        .stderr;
    assert!(notes.contains("takes 3 tokens") && notes.contains("\"wispy\""), "{notes}");
    for (flags, is_called) in [
        ("a␣WISPY␣kite", true),
        ("a␣embedding:Wispy␣kite --prompt-syntax comfy", true),
        ("a␣wispykite", false),
    ] {
        sandbox.ok(&format!("generate site --negative dull --steps 5 -o out.png --prompt {flags}"));
        assert_eq!(against(&sandbox, "inversion-pickle") > 45.0, is_called, "{flags}");
    }
}

#[test]
fn an_inversion_that_does_not_fit_is_refused_by_its_cause() {
    let (sd1, sdxl) = (sandbox("sd1"), sandbox("sdxl"));
    for (sandbox, tensors, phrases) in [
        (&sd1, &[("emb_params", [2, 1024])][..], ["width 1024", "width 24"]),
        (&sdxl, &[("emb_params", [2, 24])], ["width 24", "width 40"]),
        (&sd1, &[("clip_l", [2, 24]), ("clip_g", [2, 40])], ["SDXL", "width 24"]),
        (&sd1, &[("emb_params", [76, 24])], ["[76, 24]", "1 to 75"]),
        (&sd1, &[("a.lora_up.weight", [2, 24]), ("a.lora_down.weight", [2, 24])], ["2 tensors", "--lora"]),
    ] {
        let tensors: Tensors =
            tensors.iter().map(|(name, shape)| ((*name).into(), Tensor::from_fn(shape, |_| 0.5))).collect();
        sandbox.write("word.safetensors", encode(&tensors, Dtype::F16));
        sandbox.refuses("inspect model.json --embedding word.safetensors", &phrases);
    }
}

#[test]
fn clip_skip_counts_as_in_a1111() {
    for (job, clip_skip, skipped) in
        [("sd1", 1, 0), ("sd2", 2, 0), ("sd2", 3, 1), ("sdxl", 1, 1), ("sdxl", 2, 1)]
    {
        let sandbox = sandbox(job);
        sandbox.ok(&format!("inspect model.json --clip-skip {clip_skip} --write-description out.json"));
        assert_eq!(sandbox.json("out.json")["text_encoder"]["skipped_layers"], skipped, "{job} {clip_skip}");
    }
    for clip_skip in [0, 3] {
        sandbox("sd1")
            .refuses(&format!("inspect model.json --clip-skip {clip_skip}"), &["--clip-skip must be 1 to 2"]);
    }
}
