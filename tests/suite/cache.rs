//! The cache heals itself, and clears only what diffc wrote.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::support::{Sandbox, description, psnr, reference, seed};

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

/// The shards of all entries.
fn shards(sandbox: &Sandbox) -> Vec<PathBuf> {
    let files = sandbox.tree("cache").into_keys();
    let shards = files.filter(|path| path.extension().is_some_and(|end| end == "bin"));
    shards.map(|path| sandbox.path("cache").join(path)).collect()
}

#[cfg(unix)]
#[test]
fn sizes_share_one_pack_and_other_weights_do_not() {
    use std::collections::BTreeSet;
    use std::os::unix::fs::MetadataExt;

    let sandbox = Sandbox::new();
    sandbox.write("model.json", description("one-level", &json!({})));
    let generate = |seed: u64, size: &str| {
        let flags = format!("--random-weights {seed} --precision f32 --size {size}");
        sandbox.ok(&format!("generate model.json {flags} --sampler ddpm --seed 3 --steps 7 -o out.png"));
        let files: BTreeSet<u64> =
            shards(&sandbox).iter().map(|path| path.metadata().unwrap().ino()).collect();
        (shards(&sandbox).len(), files.len())
    };
    assert_eq!(generate(seed(), "2x3"), (1, 1));
    assert_eq!(generate(seed(), "7x5"), (2, 1));
    assert!(psnr(&sandbox.path("out.png"), &reference("defaults-ddpm.png")) > 45.0);
    assert_eq!(generate(seed() + 1, "7x5"), (3, 2));
}

#[test]
fn the_entries_that_were_used_longest_ago_go_once_the_cache_is_full() {
    let mut sandbox = Sandbox::with_tiny_artifact();
    // Its weights take 1.5 MiB, and its other files much less.
    let wide = r#"%up = conv2d(%sample, @"up"[432,3,1,1])
        %mixed = conv2d(%up, @"mixed"[864,432,1,1])
        %out = conv2d(%mixed, @"down"[3,864,1,1])"#;
    let graph = format!(
        r#"diffc-ir 1 stage unet {{
        %sample = input "sample" : f32[1,3,2,2]
        %timestep = input "timestep" : f32[1]
        {wide}
        output "out_sample" = %out }}"#
    );
    sandbox.write("wide.ir", graph);
    sandbox.set("DIFFC_CACHE_SIZE", "4");
    let compiles = |sandbox: &Sandbox, seed: u32| {
        let command =
            format!("generate wide.ir --random-weights {seed} --precision f32 --steps 1 -o out.png");
        sandbox.ok(&command).stderr.contains("compiling")
    };
    let outcomes = [1, 2, 1, 3, 1, 2].map(|seed| compiles(&sandbox, seed));
    assert_eq!((outcomes, shards(&sandbox).len()), ([true, true, false, true, false, true], 2));

    sandbox.set("DIFFC_CACHE_SIZE", "0");
    assert!(compiles(&sandbox, 4) && shards(&sandbox).len() == 1);
    sandbox.set("DIFFC_CACHE_SIZE", "4GB");
    sandbox.refuses(GENERATE, &["DIFFC_CACHE_SIZE", "whole number of MiB"]);
}
