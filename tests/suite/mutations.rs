//! The fuzzers' targets, on seeded changes to their samples.

#[path = "../fuzz/targets.rs"]
mod targets;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

use self::targets::{TARGETS, Target, sample};

const INSERTIONS: [&[u8]; 9] =
    [b"", b"0", b"9", b"99999999999", b"-", b"\"", b"[", b"\xff\xff\xff\xff", b"\n"];

#[test]
fn no_change_to_a_sample_makes_a_parser_panic() {
    for (name, samples) in TARGETS {
        let target = Target::new(name);
        assert!(
            ["irpa", "pickle"].contains(&name) || samples.iter().any(|path| target.run(&sample(path))),
            "{name}"
        );
        let edits = prop::collection::vec((any::<Index>(), 0..3usize, select(&INSERTIONS[..])), 1..4);
        let config = ProptestConfig {
            cases: 100,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        };
        let outcome = TestRunner::new(config).run(&(select(samples), edits), |(path, edits)| {
            let mut bytes = sample(path);
            for (place, removed, inserted) in edits {
                // A binary format's offsets stay right only if its length does.
                let (start, removed) =
                    (place.index(bytes.len()), if bytes.contains(&0) { inserted.len() } else { removed });
                bytes.splice(start..bytes.len().min(start + removed), inserted.iter().copied());
            }
            target.run(&bytes);
            Ok(())
        });
        outcome.unwrap();
    }
}
