//! A rehearsal of a request's actions on shapes alone.
//!
//! It finds the shape of every value and the size at which every stage will run, and checks that the device
//! can take each of those stages. So a damaged recipe is refused before anything is loaded or allocated, and
//! the interpreter can rely on the shapes.

use std::collections::BTreeMap;

use super::inconsistent;
use super::request::Request;
use crate::Failure;
use crate::artifact::Artifact;
use crate::format::recipe::{Action, PortOf, Sample};
use crate::format::{MAX_SIDE, PromptSyntax, Stage, StageSize, spell_size};
use crate::inputs::{self, Shapes};
use crate::stages::Stages;

/// Values only carry data between ports. A recipe whose values together are this many times larger than the
/// ports of its stages is damaged, and could exhaust the host's memory.
const MOST_VALUES_PER_PORT: u64 = 64;

/// An action, with what the rehearsal found out about it.
pub(super) enum Task<'a> {
    /// An action that the host computes, and the shape of its value.
    Host {
        action: &'a Action,
        into: &'a str,
        shape: Vec<usize>,
    },
    Run(Run<'a>),
    Sample {
        sample: &'a Sample,
        stage: &'a Stage,
        size: &'a StageSize,
    },
}

pub(super) struct Run<'a> {
    pub(super) stage: &'a Stage,
    pub(super) size: &'a StageSize,
    /// The name of each port's value.
    pub(super) inputs: &'a BTreeMap<String, String>,
    pub(super) outputs: &'a BTreeMap<String, String>,
    /// It is set if the stage runs once for each index of axis 0.
    pub(super) rows: Option<usize>,
}

struct Rehearsal<'a, 'b> {
    artifact: &'a Artifact,
    stages: &'b mut Stages,
    request: &'b Request<'a>,
    picture: (u32, u32),
    shapes: BTreeMap<&'a str, Vec<usize>>,
    /// The sizes that the device is known to take.
    admitted: Vec<&'a StageSize>,
    /// The elements of those sizes' ports, and of all values so far.
    port_elements: u64,
    value_elements: u64,
}

/// The request's actions as tasks, for a picture of this width and height.
pub(super) fn rehearse<'a>(
    artifact: &'a Artifact,
    stages: &mut Stages,
    request: &Request<'a>,
    picture: (u32, u32),
) -> Result<Vec<Task<'a>>, Failure> {
    let mut rehearsal = Rehearsal {
        artifact,
        stages,
        request,
        picture,
        shapes: BTreeMap::new(),
        admitted: Vec::new(),
        port_elements: 0,
        value_elements: 0,
    };
    // A denoiser is usually the largest stage, so its refusal tells the caller the most.
    for action in &request.actions {
        if let Action::Sample(sample) = action {
            let (stage, size) = rehearsal.at_picture_size(&sample.stage, request.is_guided)?;
            rehearsal.admit(stage, size)?;
        }
    }
    let mut tasks = Vec::new();
    for action in &request.actions {
        tasks.push(rehearsal.task(action)?);
    }

    const LONGEST: usize = MAX_SIDE as usize;
    if !matches!(rehearsal.shape(&request.recipe.picture)?, [1, 1..=4, 1..=LONGEST, 1..=LONGEST]) {
        return Err(inconsistent("gives something that is not a picture"));
    }
    let given_elements = request.settings.image.as_ref().map_or(0, |bytes| bytes.len() as u64);
    let allowed = rehearsal.port_elements.saturating_add(given_elements).saturating_mul(MOST_VALUES_PER_PORT);
    if rehearsal.value_elements > allowed {
        return Err(inconsistent("makes values far larger than its stages take"));
    }
    Ok(tasks)
}

/// The number of elements in a shape. It saturates, since the shape may be damaged.
fn elements(shape: &[usize]) -> u64 {
    shape.iter().fold(1, |count, &extent| count.saturating_mul(extent as u64))
}

impl<'a> Rehearsal<'a, '_> {
    fn task(&mut self, action: &'a Action) -> Result<Task<'a>, Failure> {
        let request = self.request;
        let (into, shape) = match action {
            Action::Run { stage, inputs, outputs, each_row } => {
                return self.run(stage, inputs, outputs, *each_row);
            }
            Action::Sample(sample) => return self.sample(sample),
            Action::Tokenize { frame, into, .. } => (into, vec![request.prompts.rows(frame), frame.length]),
            Action::Weigh { of, empty, into, .. } => {
                let &[rows, tokens, width] = self.shape(of)? else {
                    return Err(inconsistent(format!("weighs {of:?}, which has no rows of tokens")));
                };
                if request.prompts.syntax == PromptSyntax::Comfy && self.shape(empty)? != [1, tokens, width] {
                    return Err(inconsistent(format!(
                        "blends {of:?} with {empty:?}, which is not one of its rows"
                    )));
                }
                (into, vec![rows, tokens, width])
            }
            Action::Number { control, into } => {
                if request.number(control).is_none() {
                    return Err(inconsistent(format!("reads {control:?}, which has no number")));
                }
                (into, vec![1])
            }
            Action::Pixels { control, hidden_by, into } => {
                let (_, channels) = request.picture(control)?;
                if let Some(mask) = hidden_by {
                    request.mask(mask)?;
                }
                (into, vec![1, channels, self.picture.1 as usize, self.picture.0 as usize])
            }
            Action::Reference { index, into } => {
                let (width, height) = request.reference(*index)?.size(request.recipe)?;
                (into, vec![1, 3, height as usize, width as usize])
            }
            Action::Hint { index, into } => {
                let _ = request.hint(*index)?;
                (into, vec![1, 3, self.picture.1 as usize, self.picture.0 as usize])
            }
            Action::Mask { control, like, into } => {
                request.mask(control)?;
                let &[.., rows, columns] = self.port_shape(like)? else {
                    return Err(inconsistent(format!("gives the mask {into:?} no rows")));
                };
                (into, vec![1, 1, rows, columns])
            }
            Action::Noise { like, into } => (into, self.port_shape(like)?.to_vec()),
            Action::Zeros { like, into } => (into, self.shape(like)?.to_vec()),
            Action::Join { parts, axis, into } => (into, self.joined_shape(parts, *axis)?),
            Action::Slice { of, axis, start, length, into } => {
                let mut shape = self.shape(of)?.to_vec();
                if shape.get(*axis).is_none_or(|&extent| start.saturating_add(*length) > extent) {
                    return Err(inconsistent(format!("slices outside {of:?}")));
                }
                shape[*axis] = *length;
                (into, shape)
            }
            Action::Chain { of, into } => {
                let [rows, tokens, rest @ ..] = self.shape(of)? else {
                    return Err(inconsistent(format!("chains {of:?}, which has no rows of tokens")));
                };
                (into, [&[1, rows.saturating_mul(*tokens)], rest].concat())
            }
            Action::Affine { of, divisor, shift, into } => {
                let shape = self.shape(of)?;
                let fits = |numbers: &[f32]| numbers.len() == 1 || shape.get(1) == Some(&numbers.len());
                if !fits(divisor) || !fits(shift) || divisor.contains(&0.0) {
                    return Err(inconsistent(format!("scales {of:?} by numbers that do not fit it")));
                }
                (into, shape.to_vec())
            }
            Action::Start { noise, original, into } => {
                request.stepping()?;
                let shape = self.shape(noise)?;
                if let Some(original) = original
                    && self.shape(original)? != shape
                {
                    return Err(inconsistent(format!("mixes {original:?} with noise of another shape")));
                }
                (into, shape.to_vec())
            }
        };
        self.define(into, shape.clone())?;
        Ok(Task::Host { action, into, shape })
    }

    fn joined_shape(&self, parts: &[String], axis: usize) -> Result<Vec<usize>, Failure> {
        let mismatch =
            || inconsistent(format!("joins {parts:?}, whose shapes do not meet along axis {axis}"));
        let mut joined = self.shape(parts.first().ok_or_else(mismatch)?)?.to_vec();
        if axis >= joined.len() {
            return Err(mismatch());
        }
        for part in &parts[1..] {
            let shape = self.shape(part)?;
            if shape.len() != joined.len()
                || shape[..axis] != joined[..axis]
                || shape[axis + 1..] != joined[axis + 1..]
            {
                return Err(mismatch());
            }
            joined[axis] = joined[axis].saturating_add(shape[axis]);
        }
        Ok(joined)
    }

    fn run(
        &mut self,
        name: &str,
        inputs: &'a BTreeMap<String, String>,
        outputs: &'a BTreeMap<String, String>,
        each_row: bool,
    ) -> Result<Task<'a>, Failure> {
        let stage = self.stage(name)?;
        let mut shapes = self.input_shapes(inputs)?;
        let mut rows = None;
        if each_row {
            let uneven = || inconsistent(format!("gives {name:?} inputs without a common number of rows"));
            let count = *shapes.values().next().and_then(|shape| shape.first()).ok_or_else(uneven)?;
            for shape in shapes.values_mut() {
                if shape.first() != Some(&count) {
                    return Err(uneven());
                }
                shape[0] = 1;
            }
            rows = Some(count);
        }

        // The inputs' shapes choose the size. Where several sizes take them, the request does.
        let fitting = stage.sizes.iter().filter(|size| mismatch(size, &shapes).is_none());
        let distance =
            |size: &&StageSize| (size.picture != Some(self.picture), size.guided != self.request.is_guided);
        let Some(size) = fitting.min_by_key(distance) else {
            return Err(unfit(stage, mismatch(&stage.sizes[0], &shapes).unwrap_or_default()));
        };
        self.admit(stage, size)?;

        for (port, value) in outputs {
            let Some(output) = size.output(port) else {
                return Err(unfit(stage, format!("there is no output {port:?}")));
            };
            let mut shape = output.shape.clone();
            if let Some(rows) = rows {
                let first = shape.first_mut().ok_or_else(|| unfit(stage, format!("{port:?} has no rows")))?;
                *first = first.saturating_mul(rows);
            }
            self.define(value, shape)?;
        }
        Ok(Task::Run(Run { stage, size, inputs, outputs, rows }))
    }

    fn sample(&mut self, sample: &'a Sample) -> Result<Task<'a>, Failure> {
        self.request.stepping()?;
        let (stage, first) = self.at_picture_size(&sample.stage, self.request.is_guided)?;
        let mut misfit = None;
        for size in
            stage.sizes.iter().filter(|size| (size.picture, size.guided) == (first.picture, first.guided))
        {
            match self.state_shape(sample, stage, size) {
                Ok(state) => {
                    self.admit(stage, size)?;
                    self.define(&sample.into, state)?;
                    return Ok(Task::Sample { sample, stage, size });
                }
                Err(failure) => misfit = misfit.or(Some(failure)),
            }
        }
        Err(misfit.unwrap_or_else(|| unfit(stage, "it has no plan".into())))
    }

    /// The shape of the state, if the stage can sample at this size.
    fn state_shape(
        &self,
        sample: &'a Sample,
        stage: &Stage,
        size: &'a StageSize,
    ) -> Result<Vec<usize>, Failure> {
        let ports = &sample.ports;
        let (Some(state_port), Some(time_port), Some(prediction)) =
            (size.input(&ports.state), size.input(&ports.time), size.output(&ports.prediction))
        else {
            return Err(unfit(stage, "it lacks a port that sampling needs".into()));
        };

        let state = self.shape(&sample.state)?.to_vec();
        let batch = if self.request.is_guided { 2 } else { 1 };
        let mut item_elements = elements(&state);
        if let Some(extra) = &sample.extra {
            item_elements = item_elements.saturating_add(elements(self.shape(extra)?));
        }
        let is_predicted = state.first() == Some(&1) && prediction.shape == [&[batch], &state[1..]].concat();
        let fills_port =
            state_port.shape.first() == Some(&batch) && elements(&state_port.shape[1..]) == item_elements;
        if !is_predicted || !fills_port {
            return Err(unfit(stage, format!("the state has shape {state:?}")));
        }
        if let Some(edit) = &sample.edit
            && elements(self.shape(edit)?) != elements(&state).saturating_mul(3)
        {
            return Err(inconsistent(format!(
                "blends with {edit:?}, which is not three planes of the state"
            )));
        }

        let mut shapes = self.input_shapes(&sample.inputs)?;
        for port in [state_port, time_port] {
            if shapes.insert(&port.name, port.shape.clone()).is_some() {
                return Err(unfit(stage, format!("input {:?} has two values", port.name)));
            }
        }
        if let Some(problem) = mismatch(size, &shapes) {
            return Err(unfit(stage, problem));
        }
        Ok(state)
    }

    fn input_shapes(&self, inputs: &'a BTreeMap<String, String>) -> Result<Shapes<'a>, Failure> {
        let mut shapes = Shapes::new();
        for (port, value) in inputs {
            shapes.insert(port, self.shape(value)?.to_vec());
        }
        Ok(shapes)
    }

    fn stage(&self, name: &str) -> Result<&'a Stage, Failure> {
        let found = self.artifact.index.stages.iter().find(|stage| stage.name == name);
        found.ok_or_else(|| inconsistent(format!("names the unknown stage {name:?}")))
    }

    /// A stage at the size being painted. One that has nothing to do with a picture serves every size.
    fn at_picture_size(&self, name: &str, is_guided: bool) -> Result<(&'a Stage, &'a StageSize), Failure> {
        let stage = self.stage(name)?;
        for size in &stage.sizes {
            if size.guided == is_guided && size.picture.is_none_or(|picture| picture == self.picture) {
                return Ok((stage, size));
            }
        }
        let purpose = if is_guided { "guidance at " } else { "" };
        Err(unfit(stage, format!("it has no plan for {purpose}{}", spell_size(self.picture))))
    }

    fn port_shape(&self, PortOf { stage, port }: &PortOf) -> Result<&'a [usize], Failure> {
        let (stage, size) = self.at_picture_size(stage, false)?;
        match size.output(port).or(size.input(port)) {
            Some(port) => Ok(&port.shape),
            None => Err(unfit(stage, format!("there is no port {port:?}"))),
        }
    }

    fn admit(&mut self, stage: &Stage, size: &'a StageSize) -> Result<(), Failure> {
        if !self.admitted.iter().any(|&admitted| std::ptr::eq(admitted, size)) {
            self.stages.admit(self.artifact, stage, size)?;
            self.admitted.push(size);
            for port in size.inputs.iter().chain(&size.outputs) {
                self.port_elements = self.port_elements.saturating_add(elements(&port.shape));
            }
        }
        Ok(())
    }

    fn shape(&self, value: &str) -> Result<&[usize], Failure> {
        match self.shapes.get(value) {
            Some(shape) => Ok(shape),
            None => Err(inconsistent(format!("reads the unknown value {value:?}"))),
        }
    }

    fn define(&mut self, value: &'a str, shape: Vec<usize>) -> Result<(), Failure> {
        if shape.contains(&0) {
            return Err(inconsistent(format!("makes the empty value {value:?}")));
        }
        self.value_elements = self.value_elements.saturating_add(elements(&shape));
        self.shapes.insert(value, shape);
        Ok(())
    }
}

/// Why a size does not take inputs of these shapes, once its presets are added to them.
fn mismatch(size: &StageSize, shapes: &Shapes<'_>) -> Option<String> {
    let mut shapes = shapes.clone();
    for port in &size.inputs {
        let Some(preset) = &port.preset else { continue };
        if preset.len() as u64 != elements(&port.shape) {
            return Some(format!("the preset of input {:?} does not fill it", port.name));
        }
        shapes.entry(&port.name).or_insert_with(|| port.shape.clone());
    }
    inputs::mismatch(size, &shapes).map(|mismatch| mismatch.problem)
}

fn unfit(stage: &Stage, problem: String) -> Failure {
    inconsistent(format!("does not fit the stage {:?}: {problem}", stage.name)).in_stage(&stage.name)
}
