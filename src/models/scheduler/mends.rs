//! What a pipeline of diffusers overwrites in any scheduler that it is given, whatever the config says.

use std::collections::BTreeMap;

use diffc_runtime::Sampler;
use diffc_runtime::internal::{Offer, Spacing};

#[derive(Clone, Copy, Default)]
pub(crate) struct Mends {
    /// `steps_offset` becomes 1.
    pub(crate) offsets_steps: bool,
    /// `clip_sample` becomes false.
    pub(crate) never_clips: bool,
    /// With a mask, `skip_prk_steps` becomes true.
    pub(crate) inpaints_without_prk: bool,
}

impl Mends {
    /// Mends every sampler's schedule, and says what that changes for the default one.
    pub(super) fn apply(
        self,
        samplers: &mut BTreeMap<String, Offer>,
        default: Option<Sampler>,
        assumptions: &mut Vec<String>,
    ) {
        for (name, offer) in samplers {
            let Offer::Schedule(schedule) = offer else { continue };
            let mut changes = Vec::new();
            if self.offsets_steps && schedule.steps_offset != 1 {
                schedule.steps_offset = 1;
                changes.extend((schedule.spacing == Spacing::Leading).then_some("steps_offset is 1"));
            }
            if self.never_clips && schedule.clip.take().is_some() {
                changes.push("clip_sample is false");
            }
            schedule.inpaints_without_prk = self.inpaints_without_prk && !schedule.skip_prk_steps;
            if !changes.is_empty() && default.is_some_and(|default| default.to_string() == *name) {
                let changes = changes.join(" and ");
                assumptions
                    .push(format!("{changes}, since diffusers' pipeline overrules the scheduler's config"));
            }
        }
    }
}
