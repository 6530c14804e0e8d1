//! What an output does to whatever is already there.

use std::fs;
use std::process::Stdio;

use serde_json::json;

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
fn a_page_that_a_user_has_made_their_own_is_kept() {
    let sandbox = Sandbox::with_tiny_artifact();
    let page = std::fs::read_to_string(sandbox.path("tiny/index.html")).unwrap();
    for (edited, expected) in [
        (String::new(), &page[..]),
        (page.replace("Paint", "Draw"), &page[..]),
        ("<p>mine".into(), "<p>mine"),
    ] {
        sandbox.write("tiny/index.html", edited);
        sandbox.ok("compile tiny.ir --random-weights 1 -o tiny");
        assert_eq!(std::fs::read_to_string(sandbox.path("tiny/index.html")).unwrap(), expected);
    }
}

/// A sandbox whose `tiny` is an artifact as the first release wrote it, with no list of its files.
fn with_released_artifact() -> Sandbox {
    let sandbox = Sandbox::with_tiny_artifact();
    fs::remove_dir_all(sandbox.path("tiny")).unwrap();
    let released = in_repository("tests/released/format-1/artifact");
    for (file, bytes) in sandbox.tree(released.to_str().unwrap()) {
        if !bytes.is_empty() {
            sandbox.write(&format!("tiny/{}", file.display()), bytes);
        }
    }
    sandbox.write("tiny/diffc.js", "// diffc 0.1.0: the browser runtime, under the MIT licence.\n");
    sandbox
}

#[test]
fn files_that_only_look_like_diffcs_are_kept() {
    let mine = ["unet/my-experiment.wgsl", "unet/plan-mine.json", "unet/stage-mine.bin", ".diffc-notes/lock"];
    for sandbox in [Sandbox::with_tiny_artifact(), with_released_artifact()] {
        sandbox.ok("compile tiny.ir --random-weights 2 -o fresh");
        for file in mine {
            for folder in ["tiny", "fresh", "."] {
                sandbox.write(&format!("{folder}/{file}"), "mine");
            }
        }
        sandbox.ok("compile tiny.ir --random-weights 2 -o tiny");
        assert!(sandbox.tree("tiny") == sandbox.tree("fresh"));
        assert!(sandbox.path(".diffc-notes/lock").exists());
    }
}

#[test]
fn a_pack_loses_only_the_shards_that_it_lists() {
    let sandbox = Sandbox::new();
    for (name, case) in [("a", "one-level"), ("b", "class-defaults")] {
        sandbox.write(name, fs::read(crate::support::reference(&format!("{case}.safetensors"))).unwrap());
    }
    sandbox.ok("convert a --to trellis-webgpu-pack -o pack");
    sandbox.ok("convert b --to trellis-webgpu-pack -o fresh");
    for folder in ["pack", "fresh"] {
        sandbox.write(&format!("{folder}/stage-mine.bin"), "mine");
        sandbox.write(&format!("{folder}/index.html"), "mine");
    }
    sandbox.ok("convert b --to trellis-webgpu-pack -o pack");
    assert!(sandbox.tree("pack") == sandbox.tree("fresh"));
    sandbox.refuses("convert pack --to trellis-webgpu-pack -o pack", &["also an input"]);
}

#[test]
fn a_damaged_artifact_is_called_so_and_can_be_compiled_again() {
    let cut = |sandbox: &Sandbox, file: &str, share: f64| {
        let bytes = fs::read(sandbox.path(file)).unwrap();
        sandbox.write(file, &bytes[..(bytes.len() as f64 * share) as usize]);
    };
    // Format 1 has no bundles.
    let shaders = |sandbox: &Sandbox| {
        let plan = sandbox.json("tiny/unet/plan-6x4.software.json");
        let bundle = plan["bundles"][0]["file"].as_str();
        format!("tiny/{}", bundle.unwrap_or("unet/sampler_update_1x3x4x6.software.wgsl"))
    };
    let damages: [&dyn Fn(&Sandbox); 6] = [
        &|sandbox| cut(sandbox, "tiny/artifact.json", 0.5),
        &|sandbox| cut(sandbox, "tiny/artifact.json", 0.0),
        &|sandbox| sandbox.edit_json("tiny/artifact.json", |index| index["stages"][0]["sizes"] = json!([])),
        &|sandbox| cut(sandbox, "tiny/unet/plan-6x4.software.json", 0.5),
        &|sandbox| cut(sandbox, &shaders(sandbox), 0.5),
        &|sandbox| cut(sandbox, &shaders(sandbox), 0.0),
    ];
    for damage in damages {
        for mut sandbox in [Sandbox::with_tiny_artifact(), with_released_artifact()] {
            sandbox.set("DIFFC_VARIANT", "software");
            sandbox.write("tiny/unet/notes.txt", "mine");
            damage(&sandbox);
            sandbox.refuses("generate tiny -o out.png", &["is damaged", "compile it again"]);
            sandbox.ok("compile tiny.ir --random-weights 2 -o tiny");
            sandbox.ok("generate tiny --steps 1 -o out.png");
            assert!(sandbox.path("tiny/unet/notes.txt").exists());
        }
    }
}

#[test]
#[cfg(unix)]
fn modes_and_owners_are_kept_and_what_is_read_only_is_refused() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("tiny/.git/objects/pack", "mine");
    sandbox.write("out.png", "old");
    fs::create_dir(sandbox.path("empty")).unwrap();
    symlink("nowhere", sandbox.path("tiny/link")).unwrap();
    let set_mode =
        |name: &str, mode| fs::set_permissions(sandbox.path(name), PermissionsExt::from_mode(mode)).unwrap();
    let modes = [
        ("tiny", 0o2750),
        ("tiny/unet", 0o750),
        ("tiny/artifact.json", 0o640),
        ("tiny/.git", 0o700),
        ("tiny/.git/objects", 0o500),
        ("tiny/.git/objects/pack", 0o400),
        ("empty", 0o700),
        ("out.png", 0o600),
    ];
    for (name, mode) in modes {
        // Only the superuser can give a file away.
        let _ = chown(sandbox.path(name), Some(65534), Some(65534));
        set_mode(name, mode);
    }
    let access = |(name, _): (&str, u32)| {
        let metadata = sandbox.path(name).metadata().unwrap();
        (metadata.mode(), metadata.uid(), metadata.gid())
    };
    let before = modes.map(access);
    sandbox.ok("compile tiny.ir --random-weights 2 -o tiny");
    sandbox.ok("compile tiny.ir --random-weights 2 -o empty");
    sandbox.ok("generate tiny --steps 1 -o out.png");
    assert_eq!(modes.map(access), before);
    assert_eq!(fs::read_link(sandbox.path("tiny/link")).unwrap().to_str(), Some("nowhere"));
    assert!(sandbox.tree("").keys().all(|path| !path.to_str().unwrap().starts_with(".diffc-")));

    for (name, command) in [
        ("out.png", "generate tiny -o out.png"),
        ("empty", "compile tiny.ir -o empty"),
        ("tiny/artifact.json", "compile tiny.ir -o tiny"),
    ] {
        set_mode(name, 0o555);
        sandbox.refuses(command, &[name, "is read-only"]);
        set_mode(name, 0o755);
    }
    set_mode("tiny/.git/objects", 0o700);
}

#[test]
fn every_place_is_checked_before_the_work() {
    let sandbox = Sandbox::with_tiny_artifact();
    fs::create_dir(sandbox.path("p-2.png")).unwrap();
    let long = "n".repeat(300);
    let mut cases = vec![
        ("--count 3 -o p.png".to_owned(), "is a folder"),
        ("-o new/".to_owned(), "is a folder"),
        (format!("-o {long}.png"), "cannot write"),
    ];
    if cfg!(target_os = "linux") {
        // No one can make a file there, not even the superuser.
        cases.push(("-o /proc/out.png".to_owned(), "cannot write"));
    }
    for (flags, phrase) in cases {
        // The model is missing, so an error about the place shows that the place came first.
        sandbox.refuses(&format!("generate missing.json {flags}"), &[phrase]);
    }
    sandbox.refuses(&format!("compile missing.json -o {long}"), &["cannot write"]);
}

#[test]
#[cfg(unix)]
fn a_picture_on_standard_output_is_only_the_picture() {
    let sandbox = Sandbox::with_tiny_artifact();
    assert!(sandbox.ok("generate tiny --steps 1 -o out.avif").stderr.contains("written as a PNG"));
    let piped = sandbox.command("generate tiny --steps 1 -o /dev/stdout").output().unwrap();
    assert!(piped.stdout == fs::read(sandbox.path("out.avif")).unwrap());
}

#[test]
fn compiles_at_once_all_succeed_and_lose_no_file_that_is_saved_meanwhile() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("tiny/pictures/first", "mine");
    let mut saved = 0;
    for _ in 0..5 {
        let compile = || {
            sandbox
                .command("compile tiny.ir -o tiny")
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        };
        let mut compiles = [compile(), compile(), compile()];
        while compiles.iter_mut().any(|compile| compile.try_wait().unwrap().is_none()) {
            // A save that is told of a failure has lost nothing silently.
            if fs::write(sandbox.path(&format!("tiny/pictures/{saved}")), "mine").is_ok() {
                saved += 1;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert!(compiles.iter_mut().all(|compile| compile.wait().unwrap().success()));
    }
    assert_eq!(sandbox.path("tiny/pictures").read_dir().unwrap().count(), saved + 1);
}

#[test]
#[cfg(unix)]
fn a_stage_that_is_a_link_is_refused_before_the_work() {
    let sandbox = Sandbox::with_tiny_artifact();
    fs::rename(sandbox.path("tiny/unet"), sandbox.path("elsewhere")).unwrap();
    std::os::unix::fs::symlink("../elsewhere", sandbox.path("tiny/unet")).unwrap();
    sandbox.refuses("compile missing.json -o tiny", &["tiny/unet", "is in the way"]);
}
