//! How SD 3 paints, which is what diffusers' `StableDiffusion3Pipeline` and its kin for edits do.

use diffc_codegen::Instance;
use diffc_ir::{Graph, Op, TypeError};
use diffc_runtime::internal::recipe::{GUIDED, NEGATIVE, Overflow, PROMPT, Sampling};
use serde_json::json;

use super::{CLIP_G, CLIP_L, LATENTS, Model, T5_ENCODER};
use crate::Result;
use crate::models::Stage;
use crate::models::canvas::Denoiser;
use crate::models::networks::blocks::Builder;
use crate::models::networks::clip::{HIDDEN_STATES, INPUT_IDS, POOLED};
use crate::models::networks::joint::{CONTEXT, POOLED_PROMPT, STATE, TIME};
use crate::models::networks::t5::T5;
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder};
use crate::models::scheduler::{self, Flow, Time};

const STEPS: u32 = 28;
const GUIDANCE: f64 = 7.0;
const SHIFT: f64 = 3.0;

/// The internal stage that puts T5's states after the CLIPs', and its inputs.
const JOIN: &str = "context";
const OF_CLIPS: &str = "clips";
const OF_T5: &str = "t5";

impl Model {
    /// Why the model cannot paint, if it cannot.
    pub(super) fn refusal(&self) -> Option<Painting> {
        let mut missing = Vec::new();
        for (key, name) in [(CLIP_L, "CLIP-L"), (CLIP_G, "bigG")] {
            if self.clips.iter().all(|clip| clip.name != key) {
                missing.push(format!("{name} (the option `{key}`: {})", LATENTS.repository));
            }
        }
        let mut misfit = self.clips.iter().try_for_each(|clip| clip.check_vocabulary());
        if let Some(t5) = &self.t5 {
            missing.extend(T5::lacking(Some(t5), T5_ENCODER));
            misfit = misfit.and(t5.vocabulary.iter().try_for_each(|own| own.check_fit(T5_ENCODER, t5.ids)));
        }
        self.canvas.refusal(missing).or(misfit.err().map(Painting::impossible))
    }

    pub(super) fn recipe(&self, parts: &Parts, stages: &[Stage], assumptions: &mut Vec<String>) -> Result<Painting> {
        assumptions.push(
            "the model is not a Turbo, which neither its shapes nor its configs tell; for one, give the option `steps` 4 \
             and the option `guidance` 0"
                .into(),
        );
        if self.t5.is_none() {
            assumptions.push(format!("the model has no T5, so zeros stand for its states; the option `{T5_ENCODER}` adds one"));
        }
        let config = parts.scheduler.clone().unwrap_or_else(|| scheduler::assumed_flow(json!({ "shift": SHIFT })));
        let sizes = &self.canvas.sizes;
        let flow = Flow { ends_at_last_timestep: true, ..Flow::new(Time::Timestep) };
        let process = flow.process(config.clone(), self.transformer.grid, sizes, assumptions)?;
        let mut recipe = RecipeBuilder::new(sizes.clone());
        recipe.sampling(Sampling::by_euler(process, STEPS, true), config);
        recipe.text_controls(GUIDANCE, GUIDANCE);
        recipe.glue(Stage::new(vec![Instance::new(self.join()?, None)], []));

        // Each encoder takes both prompts in turn, so that it is loaded only once.
        let clips = self.clips.iter().map(|clip| (clip.name, &clip.vocabulary, clip.length()));
        let t5 = self.t5.as_ref().and_then(|t5| Some((t5.name, t5.vocabulary.as_ref()?, t5.length)));
        for (encoder, vocabulary, length) in clips.chain(t5) {
            let tokenizer = recipe.tokenizer(encoder, vocabulary);
            for_each_prompt(&mut recipe, |recipe, prompt| {
                recipe.tokenize(Some(prompt), &tokenizer, vocabulary.frame(length, Overflow::Cut), "ids");
                let [states, pooled] = ["states", "pooled"].map(|kind| format!("{prompt}.{encoder}.{kind}"));
                let outputs = [(HIDDEN_STATES, states.as_str()), (POOLED, pooled.as_str())];
                recipe.run(encoder, &[(INPUT_IDS, "ids")], &outputs[..if encoder == T5_ENCODER { 1 } else { 2 }]);
            });
        }
        for_each_prompt(&mut recipe, |recipe, prompt| {
            let of_clips = |kind: &str| [CLIP_L, CLIP_G].map(|encoder| format!("{prompt}.{encoder}.{kind}"));
            recipe.join(&of_clips("pooled"), 1, &format!("{prompt}.pooled"));
            recipe.join(&of_clips("states"), 2, "clips");
            let of_t5 = format!("{prompt}.{T5_ENCODER}.states");
            let mut inputs = vec![(OF_CLIPS, "clips")];
            inputs.extend(t5.map(|_| (OF_T5, of_t5.as_str())));
            recipe.run(JOIN, &inputs, &[(CONTEXT, &format!("{prompt}.context"))]);
        });
        recipe.only(&[GUIDED], &[], |recipe| {
            recipe.join(&["negative.context", "prompt.context"], 0, "prompt.context");
            recipe.join(&["negative.pooled", "prompt.pooled"], 0, "prompt.pooled");
        });
        let inputs = vec![(CONTEXT, "prompt.context"), (POOLED_PROMPT, "prompt.pooled")];
        self.canvas.paint(recipe, stages, Denoiser { state: STATE, time: TIME, inputs, takes_tokens: false })
    }

    /// The CLIPs' states are filled up with zeros to T5's width.
    fn join(&self) -> Result<Graph, TypeError> {
        let width = self.transformer.context_width;
        let own_width = self.clips.iter().map(|clip| clip.width).sum();
        let mut b = Builder::new(JOIN);
        let clips = b.input(OF_CLIPS, &[1, self.clip_tokens(), own_width])?;
        let t5 = Op::Input { name: OF_T5.into(), shape: vec![1, self.t5_tokens, width], fixed: false, optional: true };
        let t5 = b.op(OF_T5, t5, &[])?;
        let clips = b.op("clips.filled", Op::Pad { before: vec![0; 3], after: vec![0, 0, width - own_width] }, &[clips])?;
        let context = b.op(CONTEXT, Op::Concat { axis: 1 }, &[clips, t5])?;
        b.graph.add_output(CONTEXT, context);
        Ok(b.graph)
    }
}

/// Adds actions for the prompt, and under guidance for the negative one.
fn for_each_prompt(recipe: &mut RecipeBuilder, add: impl Fn(&mut RecipeBuilder, &str)) {
    add(recipe, PROMPT);
    recipe.only(&[GUIDED], &[], |recipe| add(recipe, NEGATIVE));
}
