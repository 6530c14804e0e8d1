//! The one kernel behind every sampler. Samplers differ only in the coefficients that the runtime
//! gives it at each step.

use diffc_runtime::internal::Coefficients;

use super::access::Bound;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;

/// `sample`, `prediction` and `noise` have one shape.
pub(crate) struct SamplerViews {
    pub(crate) sample: View,
    pub(crate) prediction: View,
    pub(crate) noise: View,
    pub(crate) coefficients: View,
    pub(crate) fault: View,
}

pub(crate) fn sampler_update(views: &SamplerViews) -> Launch {
    let name = format!("sampler_update_{}", extents(&views.sample.shape));
    let mut shader =
        Shader::new(name, "One sampling step: moves the sample on to the next timestep, in place.");
    let count = views.sample.rows() * views.sample.columns();
    for (name, view, access) in [
        ("samples", &views.sample, Access::ReadWrite),
        ("predictions", &views.prediction, Access::Read),
        ("noise", &views.noise, Access::Read),
    ] {
        Bound::elements(&mut shader, name, view, access);
    }
    shader.bind("c", "Coefficients", &views.coefficients, Access::Read);
    shader.bind("fault", "atomic<u32>", &views.fault, Access::ReadWrite);
    wgsl!(
        shader,
        "\nstruct Coefficients {{\n{}\n}}",
        Coefficients::NAMES.map(|name| format!("{name}: f32,")).join("\n")
    );
    shader.thread_entry(count);
    shader.lines(
        "let current = samples[index];
        let prediction = predictions[index];
        // The clamp would hide a NaN or an infinity, and a comparison need not see one.
        if (bitcast<u32>(prediction) & 0x7f800000u) == 0x7f800000u { atomicStore(&fault, 1u); }
        let clean = clamp(c.clean_from_sample * current + c.clean_from_prediction * prediction, -c.clip, c.clip);
        samples[index] = c.sample * current + c.clean * clean + c.prediction * prediction + c.noise * noise[index];",
    );
    shader.finish()
}
