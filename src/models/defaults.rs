//! Writes an artifact's defaults into its recipe, whatever its family.

use diffc_runtime::Settings;
use diffc_runtime::internal::recipe::{
    ControlKind, GUIDANCE, IMAGE, MASK, NEGATIVE, PROMPT, Process, Recipe,
};
use diffc_runtime::internal::{Offer, SAMPLERS, respaced};

use super::Model;
use crate::{Defaults, Result};

/// Fails if a request that gave the defaults would be refused.
pub(super) fn apply(model: &mut Model, defaults: &Defaults) -> Result<()> {
    if *defaults != Defaults::default() {
        let notes = model.check(&with_required_pictures(model.recipe.as_ref(), defaults.settings()))?;
        model.report.notes.extend(notes);
    }
    let Some(recipe) = &mut model.recipe else { return Ok(()) };
    set_controls(recipe, defaults);
    let Some(sampling) = &mut recipe.sampling else { return Ok(()) };
    sampling.default_steps = defaults.steps.unwrap_or(sampling.default_steps);
    if let Some(sampler) = defaults.sampler {
        sampling.default_sampler = sampler.to_string();
    }

    let Process::Diffusion { samplers, .. } = &mut sampling.process else { return Ok(()) };
    if let Some(Offer::Refusal(why)) = samplers.get(&sampling.default_sampler) {
        model.report.assumptions.push(format!("every picture will name its sampler, since {why}"));
    }
    let own = samplers.clone();
    for sampler in SAMPLERS {
        let name = sampler.to_string();
        // A request for Karras's σ by name gets them, whatever the default.
        let sigmas =
            defaults.sigmas.filter(|_| !name.ends_with("karras") || name == sampling.default_sampler);
        if let Some(Offer::Schedule(schedule)) = samplers.get_mut(&name) {
            *schedule = respaced(&own, sampler, schedule.clone(), defaults.spacing, sigmas);
        }
    }
    Ok(())
}

/// Settings are checked without their pictures' sizes, so empty ones serve.
fn with_required_pictures(recipe: Option<&Recipe>, mut settings: Settings) -> Settings {
    let is_required =
        |name| recipe.and_then(|recipe| recipe.controls.get(name)).is_some_and(|own| own.required);
    if is_required(IMAGE) {
        settings = settings.image(Vec::new());
    }
    if is_required(MASK) {
        settings = settings.mask(Vec::new());
    }
    settings
}

fn set_controls(recipe: &mut Recipe, defaults: &Defaults) {
    // A recipe without a syntax weighs nothing, and must stay so.
    recipe.prompt_syntax = recipe.prompt_syntax.map(|own| defaults.prompt_syntax.unwrap_or(own));
    let text = |text: &Option<String>| text.clone().map(|default| ControlKind::Text { default });
    // The shortest decimal is the one that was typed, which widening to f64 would not keep.
    let guidance = defaults.guidance.and_then(|guidance| guidance.to_string().parse().ok());
    let guidance = guidance.map(|default| ControlKind::Number { default, default_with: Default::default() });
    for (name, kind) in
        [(PROMPT, text(&defaults.prompt)), (NEGATIVE, text(&defaults.negative)), (GUIDANCE, guidance)]
    {
        if let Some((control, kind)) = recipe.controls.get_mut(name).zip(kind) {
            control.kind = kind;
        }
    }
}
