//! The names of DDPM's own checkpoints: LDM's paths, written as TensorFlow's scopes.

pub(super) const MOVING_AVERAGE: &str = "/ExponentialMovingAverage";

/// What the variables to read end with. DDPM samples with the moving averages, where it kept them.
pub(super) fn suffix<'a>(names: impl Iterator<Item = &'a str>, takes_averages: bool) -> String {
    let (mut average, mut output) = ("", "");
    for name in names.filter(|name| name.contains('/')) {
        let variable = name.strip_suffix(":0").inspect(|_| output = ":0").unwrap_or(name);
        if takes_averages && variable.ends_with(MOVING_AVERAGE) {
            average = MOVING_AVERAGE;
        }
    }
    format!("{average}{output}")
}

/// `down.0.block.1.` as `down_0/block_1/`. A level without its number is left open: `down_`.
pub(super) fn path(ldm: &str) -> String {
    let scope = |segment: &str| match segment {
        "dense" => segment.into(),
        "down" | "up" | "block" | "attn" => format!("{segment}_"),
        _ => format!("{segment}/"),
    };
    ldm.split_terminator('.').map(scope).collect()
}

/// A layer's `weight` or `bias`.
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
