//! Matrices in blocks, which every loader unpacks. The formats that are only read have their own test in the root
//! package, where a GGUF brings them.

use super::convolutions::forcing;
use super::*;

/// A layer that is ragged in its rows and its columns.
pub(super) fn layer(format: &str, inputs: usize) -> String {
    stage(&format!(
        "%x = input \"x\" : f32[1,37,{inputs}]\n%y = contract(%x, cast(@\"w\"[70,1,1,{inputs}], {format}))"
    ))
}

#[test]
fn layers_under_every_schedule() {
    // 72 is not a whole number of blocks.
    let cases = [("int4", 96), ("q8_0", 72), ("int4", 72)];
    for (tuning, (format, inputs)) in each_schedule().iter().zip(cases.into_iter().cycle()) {
        check(&layer(format, inputs), tuning);
    }
}

#[test]
fn convolutions_by_every_algorithm() {
    let direct: fn(&Algorithm) -> bool = |algorithm| matches!(algorithm, Algorithm::Direct { shares: 1 });
    let [software, hardware] = [Tuning::software(), Tuning::hardware()];
    // A software adapter would keep the transformed weights, so for blocks it has only the direct way.
    for (family, window, is_wanted) in [
        (&software, "", direct),
        (&hardware, "", direct),
        (&hardware, "", |algorithm| matches!(algorithm, Algorithm::Winograd { .. })),
        (&hardware, "upsample=2", |algorithm| matches!(algorithm, Algorithm::Phases)),
    ] {
        let text = stage(&format!(
            "%x = input \"x\" : f32[1,9,8,40]\n%y = contract(%x, cast(@\"w\"[36,3,3,40], int4)) {window} pad=[1,1,1,1]"
        ));
        let tuning = forcing(&text, family, |choice| is_wanted(&choice.algorithm));
        check_with(&text, &tuning, &[], 5e-5, |value| value);
    }
}

#[test]
fn tables_on_the_device_and_off_it() {
    for (operation, format) in [("gather", "q8_0"), ("lookup", "int4"), ("lookup", "f16")] {
        let body = format!(
            "%ids = input \"ids\" : f32[2,9]\n%y = {operation}(%ids, cast(@\"table\"[600,40], {format}))"
        );
        check_with(&stage(&body), &Tuning::hardware(), &[], 1e-6, |value| (299.0 * value + 299.0).round());
    }
}
