//! A model as the back end takes it.

use std::rc::Rc;

use diffc_codegen::{self as codegen, Program, Traits};
use diffc_ir::Weights;
use diffc_runtime::internal::legacy::{DECODER, DENOISER, ENCODER, PREDICTION, SAMPLE, TIMESTEP};
use diffc_runtime::internal::recipe::SamplerPorts;

use super::stage::Values;
use super::{Instance, Model, Stage};

impl Model {
    pub(crate) fn program(&self) -> Program {
        let outline = self.outline();
        Program {
            architecture: self.architecture.into(),
            assumptions: self.report.assumptions.clone(),
            unused: self.report.unused.clone(),
            stages: self.stages.iter().map(|stage| self.stage(stage)).collect(),
            recipe: outline.recipe,
            cannot_paint: outline.cannot_paint,
            files: self.tables.clone(),
        }
    }

    fn stage(&self, stage: &Stage) -> codegen::Stage {
        let is_denoiser = stage.name() == DENOISER;
        let ports =
            SamplerPorts { state: SAMPLE.into(), time: TIMESTEP.into(), prediction: PREDICTION.into() };
        let weights: Option<Rc<dyn Weights>> = match &stage.values {
            Values::None { .. } => None,
            Values::Seeded(weights) => Some(Rc::new(*weights)),
            Values::File(tensors) => Some(tensors.clone()),
            Values::Merged(merged) => Some(merged.clone()),
        };
        let (tensors, parameters) = stage.counts();
        codegen::Stage {
            instances: stage.instances.iter().map(instance).collect(),
            weights,
            sampler: (is_denoiser && self.sampling.is_some()).then_some(ports),
            traits: Traits {
                fits_f16: is_denoiser,
                has_large_activations: [ENCODER, DECODER].contains(&stage.name()),
                runs_every_step: is_denoiser,
            },
            is_internal: false,
            tensors,
            parameters,
            inferred: stage.inferred,
        }
    }
}

fn instance(instance: &Instance) -> codegen::Instance {
    codegen::Instance {
        graph: instance.graph.clone(),
        picture: instance.picture.map(|size| (size.width, size.height)),
        is_guided: instance.suffix().ends_with("-guided"),
        presets: instance.presets.iter().map(|(&name, values)| (name.into(), values.clone())).collect(),
    }
}
