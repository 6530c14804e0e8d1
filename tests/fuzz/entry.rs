//! libFuzzer's way into the target that `FUZZ_TARGET` names. `tests/fuzz/run` builds and starts it.

#![no_main]

mod targets;

use targets::{TARGETS, Target, sample};

fn name() -> String {
    std::env::var("FUZZ_TARGET").unwrap()
}

thread_local!(static TARGET: Target = Target::new(&name()));

libfuzzer_sys::fuzz_target!(
    init: {
        let (_, samples) = TARGETS.iter().find(|(own, _)| *own == name()).unwrap();
        for (number, path) in samples.iter().enumerate() {
            std::fs::write(format!("corpus/sample-{number}"), sample(path)).unwrap();
        }
    },
    |bytes: &[u8]| {
        TARGET.with(|target| target.run(bytes));
    }
);
