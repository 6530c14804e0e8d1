//! The names of DDPM's own checkpoints: LDM's paths, written as TensorFlow's scopes.

pub(super) const MOVING_AVERAGE: &str = "/ExponentialMovingAverage";

/// The suffix of the variables that are read. DDPM samples with the moving averages, if the checkpoint has them.
pub(super) fn suffix<'a>(names: impl Iterator<Item = &'a str>, takes_averages: bool) -> String {
    let mut average = "";
    let mut output = "";
    for name in names.filter(|name| name.contains('/')) {
        if name.ends_with(":0") {
            output = ":0";
        }
        let variable = name.strip_suffix(":0").unwrap_or(name);
        if takes_averages && variable.ends_with(MOVING_AVERAGE) {
            average = MOVING_AVERAGE;
        }
    }
    format!("{average}{output}")
}

/// Respells a path of LDM's: `down.0.block.1.` becomes `down_0/block_1/`, and `down.` alone becomes `down_`.
pub(super) fn path(ldm: &str) -> String {
    let mut path = String::new();
    for segment in ldm.split_terminator('.') {
        let separator = match segment {
            "dense" => "",
            "down" | "up" | "block" | "attn" => "_",
            _ => "/",
        };
        path.push_str(segment);
        path.push_str(separator);
    }
    path
}

/// TensorFlow's name for a layer's `weight` or `bias`.
pub(super) fn parameter<'a>(layer: &str, parameter: &'a str) -> &'a str {
    match (layer.contains("norm"), parameter) {
        (false, "weight") => "W",
        (false, "bias") => "b",
        (true, "weight") => "gamma",
        (true, "bias") => "beta",
        _ => parameter,
    }
}

pub(super) fn is_parameter(variable: &str) -> bool {
    ["/W", "/b", "/gamma", "/beta"].iter().any(|end| variable.ends_with(end))
}
