//! One kernel serves every sampler. Samplers differ only in the coefficients that the runtime gives it at
//! each step.

use diffc_runtime::internal::Coefficients;

use super::access::Bound;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::{loop_bound, offset, size};
use super::view::View;

/// The memory that the sampler reads and writes. Most fields are those of the plan's `sampler`.
///
/// The kernel treats each item of a batch as a flat list, so a state may have any number of axes.
pub(crate) struct SamplerViews {
    /// Whether `input` and `prediction` are batches of two.
    pub(crate) is_guided: bool,
    /// The sampled stage's input. Each item starts with the state, and anything after that stays as it is.
    pub(crate) input: View,
    /// The sampled stage's output.
    pub(crate) prediction: View,
    pub(crate) state: View,
    pub(crate) noise: View,
    pub(crate) history: View,
    pub(crate) edit: View,
    pub(crate) coefficients: View,
    pub(crate) fault: View,
}

/// The kernel that takes one sampling step.
pub(crate) fn sampler_update(views: &SamplerViews) -> Launch {
    let name = format!("sampler_update_{}", extents(&views.prediction.shape));
    let mut shader =
        Shader::new(name, "One sampling step: moves the sample on to the next timestep, in place.");
    bind(&mut shader, views);
    write_definitions(&mut shader);
    write_entry(&mut shader, views);
    shader.finish()
}

fn bind(shader: &mut Shader, views: &SamplerViews) {
    for (name, view, access) in [
        ("inputs", &views.input, Access::ReadWrite),
        ("predictions", &views.prediction, Access::Read),
        ("state", &views.state, Access::ReadWrite),
        ("noise", &views.noise, Access::Read),
        ("history", &views.history, Access::ReadWrite),
        ("edit", &views.edit, Access::Read),
    ] {
        Bound::elements(shader, name, view, access);
    }
    shader.bind("c", "Coefficients", &views.coefficients, Access::Read);
    shader.bind("fault", "atomic<u32>", &views.fault, Access::ReadWrite);
}

/// Writes the coefficients' types, and `predicted`, which reports a prediction that is not finite.
fn write_definitions(shader: &mut Shader) {
    let fields = |names: &[&str]| names.iter().map(|name| format!("{name}: f32,\n")).collect::<String>();
    let slots = Coefficients::SLOTS;
    wgsl!(
        shader,
        "
        struct Slot {{
            {}}}

        struct Coefficients {{
            {}slots: array<Slot, {slots}>,
        }}

        // The clamp would hide a NaN or an infinity, and a comparison need not see one.
        fn predicted(index: u32) -> f32 {{
            let value = predictions[index];
            if (bitcast<u32>(value) & 0x7f800000u) == 0x7f800000u {{ atomicStore(&fault, 1u); }}
            return value;
        }}",
        fields(&Coefficients::SLOT_NAMES),
        fields(&Coefficients::NAMES),
    );
}

/// Writes the entry point, which has a thread for each element of the state.
fn write_entry(shader: &mut Shader, views: &SamplerViews) {
    let count = views.state.columns();
    let slots = Coefficients::SLOTS;
    shader.thread_entry(count);
    shader.lines("let current = state[index];\nvar prediction = predicted(index);");
    if views.is_guided {
        wgsl!(shader, "prediction += c.guidance * (predicted({} + index) - prediction);", offset(count));
    }
    wgsl!(
        shader,
        "let clean = clamp(c.clean_from_sample * current + c.clean_from_prediction * prediction, -c.clip, c.clip);
        var next = c.sample * current + c.clean * clean + c.prediction * prediction + c.noise * noise[index];
        for (var number = 0u; number < {slots}; number++) {{
            let slot = c.slots[number];
            let kept = history[number * {count} + index];
            next += slot.weight * kept;
            history[number * {count} + index] = slot.keep * kept + slot.from_sample * current + slot.from_prediction * prediction;
        }}
        // Outside an inpainting's mask, the sample is the original with the next step's noise.
        let original = c.original * edit[{original} + index] + c.first_noise * edit[{first_noise} + index];
        next = select(next, original, edit[index] > 0.5);
        state[index] = next;
        inputs[index] = c.input * next;",
        slots = loop_bound(slots),
        count = size(count),
        original = offset(count),
        first_noise = offset(2 * count),
    );
    if views.is_guided {
        wgsl!(shader, "inputs[{} + index] = c.input * next;", offset(views.input.strides[0]));
    }
    shader.loop_turns += slots + 1;
}
