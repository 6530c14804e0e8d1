//! Mesa's software driver has only 8×8 matrices. So that it can run the shaders for 16×16, this module replaces
//! each of their matrix operations with the same operation on four quarters. Everything else stays as it is.

use diffc_runtime::internal::matrices_feature;

use super::*;

const MULTIPLY: &str = "
    alias Lefts = array<coop_mat8x8<f16, A>, 4>;
    alias Rights = array<coop_mat8x8<f16, B>, 4>;
    alias Sums = array<coop_mat8x8<f32, C>, 4>;
    fn multiply_quarters(a: Lefts, b: Rights, c: Sums) -> Sums {
        return Sums(
            coopMultiplyAdd(a[1], b[1], coopMultiplyAdd(a[0], b[0], c[0])),
            coopMultiplyAdd(a[1], b[3], coopMultiplyAdd(a[0], b[2], c[1])),
            coopMultiplyAdd(a[3], b[1], coopMultiplyAdd(a[2], b[0], c[2])),
            coopMultiplyAdd(a[3], b[3], coopMultiplyAdd(a[2], b[2], c[3])),
        );
    }";

/// Where each quarter starts in a matrix's array of quads, which has four quads in a line.
const STARTS: [usize; 4] = [0, 2, 32, 34];

pub(super) fn has_matrices(side: usize) -> bool {
    native().offered.features.contains(&matrices_feature(side))
}

/// Rewrites an artifact whose one stage is named `s`.
pub(super) fn rewrite_in_quarters(artifact: &Path) {
    let edit = |file: &Path, change: &dyn Fn(&str) -> String| {
        std::fs::write(file, change(&std::fs::read_to_string(file).unwrap())).unwrap();
    };
    edit(&artifact.join("artifact.json"), &|text| text.replace(&matrices_feature(16), &matrices_feature(8)));
    for entry in std::fs::read_dir(artifact.join("s")).unwrap() {
        let file = entry.unwrap().path();
        if file.extension().is_some_and(|extension| extension == "wgsl") {
            edit(&file, &shader_in_quarters);
        }
    }
}

fn shader_in_quarters(source: &str) -> String {
    if !source.contains("coop_mat16x16") {
        return source.into();
    }
    let lines: Vec<String> = source.lines().map(line_in_quarters).collect();
    lines.join("\n") + MULTIPLY
}

/// A shader has at most one matrix operation in a line.
fn line_in_quarters(line: &str) -> String {
    let at_each_start = |call: &str| {
        STARTS.map(|start| call.replace("16x16", "8x8").replace("[0], 4u)", &format!("[{start}], 4u)")))
    };
    if let Some(start) = line.find("coopLoad") {
        let (before, call) = line.split_at(start);
        format!("{before}array({});", at_each_start(call.trim_end_matches(';')).join(", "))
    } else if line.contains("coopStore") {
        let mut stores = String::new();
        for (quarter, store) in at_each_start(line).iter().enumerate() {
            stores += &store.replacen(',', &format!("[{quarter}],"), 1);
        }
        stores
    } else {
        line.replace("coopMultiplyAdd", "multiply_quarters").replace("coop_mat16x16<f32, C>()", "Sums()")
    }
}
