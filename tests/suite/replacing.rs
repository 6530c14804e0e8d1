//! What `compile -o` does to whatever is already there.

use std::process::Stdio;

use crate::support::{Sandbox, in_repository};

#[test]
fn what_is_not_an_artifact_is_never_replaced() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("photos/cat.png", "purr");
    sandbox.write("other/artifact.json", r#"{ "format": "someone else's", "version": 1 }"#);
    for folder in ["photos", "other", ".", "tiny/unet"] {
        sandbox.refuses(&format!("compile tiny.ir -o {folder}"), &["not a diffc artifact", "-o"]);
    }
    sandbox.refuses("compile tiny.ir -o photos/cat.png", &["is a file"]);
    sandbox.refuses("compile tiny.ir -o photos/cat.png/out", &["cannot write"]);
    sandbox.refuses("compile tiny.ir -o tiny --dump-ir tiny/ir", &["--dump-ir"]);
}

#[test]
fn replacing_an_artifact_drops_its_old_files_and_keeps_the_users() {
    let sandbox = Sandbox::with_tiny_artifact();
    std::fs::create_dir(sandbox.path("fresh")).unwrap();
    sandbox.ok("compile tiny.ir --random-weights 2 --precision f32 -o fresh/");
    for folder in ["tiny", "fresh"] {
        sandbox.write(&format!("{folder}/notes/todo.txt"), "paint");
        sandbox.write(&format!("{folder}/unet/licence.txt"), "mine");
    }
    sandbox.ok("compile tiny.ir --random-weights 2 --precision f32 -o tiny");
    assert!(sandbox.tree("tiny") == sandbox.tree("fresh"));
}

#[test]
fn a_compile_that_fails_late_leaves_the_old_artifact() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write(
        "late.ir",
        r#"diffc-ir 1 stage s { %y = add(@"a"[4], scale(scale(@"b"[4], 1e30), 1e30)) output "y" = %y }"#,
    );
    for folder in ["tiny", "new/deeper"] {
        sandbox.refuses(&format!("compile late.ir --random-weights 1 -o {folder}"), &["\"b\" overflows"]);
    }
}

#[test]
fn a_killed_compile_leaves_the_old_artifact_and_the_next_clears_up() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("large.json", std::fs::read(in_repository("examples/ddpm-cifar10.json")).unwrap());
    let before = sandbox.tree("");
    let is_packing = || {
        sandbox
            .path("")
            .read_dir()
            .unwrap()
            .any(|entry| entry.unwrap().path().join("new/unet/unfinished.bin").exists())
    };

    let mut compile = sandbox
        .command("compile large.json --random-weights 1 -o tiny")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    while !is_packing() {
        assert!(compile.try_wait().unwrap().is_none(), "the compile ended before it could be killed");
        std::thread::yield_now();
    }
    compile.kill().unwrap();
    compile.wait().unwrap();

    let mut visible = sandbox.tree("");
    visible.retain(|path, _| !path.to_str().unwrap().starts_with('.'));
    assert!(visible == before);
    sandbox.ok("compile tiny.ir --random-weights 1 -o tiny");
    assert!(sandbox.tree("") == before);
}

#[test]
fn a_page_that_a_user_has_made_their_own_is_kept() {
    let sandbox = Sandbox::with_tiny_artifact();
    let page = std::fs::read_to_string(sandbox.path("tiny/index.html")).unwrap();
    for (edited, expected) in [(page.replace("Paint", "Draw"), &page[..]), ("<p>mine".into(), "<p>mine")] {
        sandbox.write("tiny/index.html", edited);
        sandbox.ok("compile tiny.ir --random-weights 1 -o tiny");
        assert_eq!(std::fs::read_to_string(sandbox.path("tiny/index.html")).unwrap(), expected);
    }
}
