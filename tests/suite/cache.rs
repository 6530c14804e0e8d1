//! The cache heals itself, and clears only what diffc wrote.

use std::fs;
use std::path::PathBuf;

use crate::support::Sandbox;

const GENERATE: &str = "generate tiny.ir --random-weights 1 --steps 2 -o out.png";

fn entry(sandbox: &Sandbox) -> String {
    let index = sandbox.tree("cache").into_keys().find(|path| path.ends_with("artifact.json")).unwrap();
    format!("cache/{}", index.parent().unwrap().display())
}

#[test]
fn a_damaged_entry_is_compiled_again() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.ok(GENERATE);
    let entry = entry(&sandbox);
    let (whole, picture) = (sandbox.tree(&entry), sandbox.tree("out.png"));
    let heals = |is_damaged: &dyn Fn(&str) -> bool, damage: &dyn Fn(&[u8]) -> Vec<u8>| {
        for (file, bytes) in whole.iter().filter(|(_, bytes)| !bytes.is_empty()) {
            if is_damaged(file.to_str().unwrap()) {
                sandbox.write(&format!("{entry}/{}", file.display()), damage(bytes));
            }
        }
        assert!(sandbox.ok(GENERATE).stderr.contains("in the cache is damaged"));
        assert!(sandbox.tree(&entry) == whole && sandbox.tree("out.png") == picture);
    };
    for end in [".wgsl", ".hardware.wgsl", "artifact.json", "diffc-files.json", "manifest.json", ".bin", ""] {
        heals(&|file| file.ends_with(end), &|_| Vec::new());
    }
    // This shader still parses.
    heals(&|file| file.contains("sampler_update"), &|bytes| {
        str::from_utf8(bytes).unwrap().replace(" + ", " - ").into()
    });
    assert!(!sandbox.ok(GENERATE).stderr.contains("compiling"));
}

#[test]
fn clearing_leaves_everything_that_is_the_users() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.ok("compile tiny.ir -o cache/site");
    for file in
        ["pipelines/train.py", "0123456789abcdef0123456789abcdef/photo.jpg", ".diffc-compiling-mine/lock"]
    {
        sandbox.write(&format!("cache/{file}"), "mine");
    }
    let mut expected = sandbox.tree("cache");
    sandbox.ok(GENERATE);
    let entry = PathBuf::from(entry(&sandbox));
    fs::write(sandbox.path("").join(&entry).join("unet/mine.wgsl"), "mine").unwrap();
    let name = entry.strip_prefix("cache").unwrap();
    expected.extend([
        (name.into(), vec![]),
        (name.join("unet"), vec![]),
        (name.join("unet/mine.wgsl"), "mine".into()),
    ]);

    // This is what the first release left when it was killed.
    sandbox.write("cache/.diffc-compiling-Ab12Cd/lock", "");
    sandbox.write("cache/.diffc-compiling-Ab12Cd/new/unet/unfinished.bin", "weights");
    sandbox.ok("cache --clear");
    assert!(sandbox.tree("cache") == expected, "{:?}", sandbox.tree("cache").keys());
}
