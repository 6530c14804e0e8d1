//! From a graph to a plan: gives each value a view, and collects the kernels' dispatches.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use diffc_ir::{DType, Graph, MAX_OPERANDS, Op, Value};
use diffc_runtime::internal::legacy::{PREDICTION, SAMPLE};
use diffc_runtime::internal::{
    self as format, Capabilities, Coefficients, Derived, Dispatch, Plan, Region, SamplerPlan, Storage,
};

use super::memory::{self, Allocation, Placement};
use super::pack::{Layout, Pack};
use super::platform::Platform;
use super::ports;
use super::rules::Rules;
use super::shaders::Shaders;
use super::sharing::{self, Text, Use};
use super::storage::Storing;
use crate::kernels::{self, Access, Binding, Launch, Memory, Operands, Queue, SamplerViews, Tuning, View};
use crate::{Error, Result};

type Ports<'a> = BTreeMap<&'a str, View>;

/// What a stage's plans do beyond computing its graph.
#[derive(Clone, Copy)]
pub(super) struct Role {
    /// It is a denoiser that paints, and gets the sampler's update too.
    pub(super) samples: bool,
    /// Its large activations may be stored as f16.
    pub(super) narrows: bool,
}

/// A graph's plan under one tuning, and what it needs of a device.
pub(super) fn plan(
    graph: &Graph,
    Role { samples, narrows }: Role,
    tuning: &Tuning,
    platform: &Platform,
    pack: &mut Pack,
    shaders: &mut Shaders,
) -> Result<(Plan, Capabilities)> {
    let mut lowering = Lowering {
        graph,
        tuning,
        pack,
        rules: Rules::new(graph, tuning, platform),
        storing: Storing::of(graph, tuning, narrows),
        views: HashMap::new(),
        allocations: Vec::new(),
        texts: HashMap::new(),
        derived: Vec::new(),
        dispatches: Vec::new(),
        label: String::new(),
    };

    let inputs: Ports<'_> = graph.inputs().map(|(name, value)| (name, lowering.input(value))).collect();
    let setup = lowering.nodes(true)?;
    let first_step = lowering.nodes(false)?.start;
    let outputs = graph
        .outputs()
        .map(|(name, value)| Ok((name, lowering.output(name, value)?)))
        .collect::<Result<Ports<'_>>>()?;
    let step = first_step..lowering.dispatches.len();
    let sampler = samples.then(|| lowering.sampler(&inputs[SAMPLE], &outputs[PREDICTION])).transpose()?;
    let update = step.end..lowering.dispatches.len();

    let placement = lowering.place(step.start)?;
    let (pipelines, uses) = lowering.pipelines(shaders)?;
    let whole = |view: &View| {
        let bytes = 4 * view.shape.iter().product::<usize>() as u64;
        lowering.region(
            &placement,
            Binding { memory: view.memory, offset: 0, bytes, access: Access::Read, is_packed: false },
        )
    };
    let ports =
        |ports: &Ports<'_>| ports.iter().map(|(name, view)| ((*name).to_owned(), whole(view))).collect();
    let dispatches = |range: Range<usize>| {
        lowering.dispatches[range]
            .iter()
            .map(|pending| lowering.dispatch(&placement, &uses, pending))
            .collect()
    };
    let derived = |(weight, bytes, pending): &(String, u64, Pending)| Derived {
        weight: weight.clone(),
        bytes: *bytes,
        dispatch: lowering.dispatch(&placement, &uses, pending),
    };
    let plan = Plan {
        buffers: placement.buffers.clone(),
        pipelines,
        enable: tuning.uses.subgroups.then(|| format::SUBGROUPS.into()).into_iter().collect(),
        inputs: ports(&inputs),
        outputs: ports(&outputs),
        derived: lowering.derived.iter().map(derived).collect(),
        setup: dispatches(setup),
        step: dispatches(step),
        sampler: sampler.map(|views| SamplerPlan {
            coefficients: whole(&views.coefficients),
            state: whole(&views.state),
            noise: whole(&views.noise),
            history: whole(&views.history),
            edit: whole(&views.edit),
            fault: whole(&views.fault),
            update: dispatches(update),
        }),
    };
    Ok((plan, lowering.rules.needs))
}

struct Lowering<'a> {
    graph: &'a Graph,
    tuning: &'a Tuning,
    pack: &'a mut Pack,
    rules: Rules<'a>,
    storing: Storing,
    /// Of every value so far that is not a weight.
    views: HashMap<Value, View>,
    allocations: Vec<Allocation>,
    /// Each distinct kernel's number.
    texts: HashMap<Text, usize>,
    /// Each derived weight's name and size, and what makes it.
    derived: Vec<(String, u64, Pending)>,
    dispatches: Vec<Pending>,
    /// Of the node being lowered.
    label: String,
}

/// A dispatch whose memory has no place yet.
struct Pending {
    label: String,
    text: usize,
    workgroups: [u32; 3],
    flops: u64,
    bindings: Vec<Binding>,
}

impl<'a> Lowering<'a> {
    /// Memory that the host writes, and so must be its own from start to end.
    fn host_written(&mut self, shape: &[usize]) -> View {
        let (index, view) = (self.allocations.len(), self.scratch(shape));
        self.allocations[index].host_writes = true;
        view
    }

    fn input(&mut self, value: Value) -> View {
        let view = self.host_written(self.graph.shape(value));
        self.views.insert(value, view.clone());
        view
    }

    /// Lowers the nodes that are hoisted, or those that are not, and returns their dispatches.
    fn nodes(&mut self, hoisted: bool) -> Result<Range<usize>> {
        let (graph, first) = (self.graph, self.dispatches.len());
        for value in graph.values() {
            let (node, absorbed) = (&graph[value], &self.storing.absorbed);
            if node.hoisted != hoisted
                || matches!(node.op, Op::Input { .. } | Op::Weight(_))
                || absorbed.contains(&value)
            {
                continue;
            }
            self.label.clone_from(&node.label);
            let source = node.args.first().filter(|source| absorbed.contains(source));
            let source = source.map(|&source| self.operands(source, 0));
            let operands = self.operands(value, source.iter().len());
            let alias = match &node.op {
                &Op::Slice { axis, start, len } => Some(operands.views[0].slice(axis, start, len)),
                Op::Reshape { shape } => operands.views[0].reshape(shape),
                _ => None,
            };
            let view = match alias {
                Some(view) => view,
                None => {
                    let output = self.result(value);
                    kernels::compute(&operands, source.as_ref(), &output, self.tuning, self)?;
                    output
                }
            };
            self.views.insert(value, view);
        }
        Ok(first..self.dispatches.len())
    }

    /// A node with views of its operands, but for the first `skipped`.
    fn operands(&mut self, value: Value, skipped: usize) -> Operands<'a> {
        let node = &self.graph[value];
        let layout = |position| match node.op.window().filter(|_| position + 1 == node.args.len()) {
            Some(_) => Layout::Blocked { in_words: matches!(node.op, Op::IntContract(_)) },
            None => Layout::Dense,
        };
        let views = node
            .operands()
            .enumerate()
            .skip(skipped)
            .map(|(position, operand)| self.view(operand, layout(position)));
        let views: Vec<View> = views.collect();
        // It takes a binding.
        let length = node
            .args
            .first()
            .filter(|_| views.len() < MAX_OPERANDS)
            .and_then(|&first| ports::length_of(self.graph, first));
        Operands { node, views, length: length.map(|(_, length)| self.views[&length].clone()) }
    }

    fn result(&mut self, value: Value) -> View {
        let (shape, dtype) = (self.graph.shape(value), self.storing.dtype(self.graph, value));
        let spent = self.storing.overwrites.get(&value).map(|operand| &self.views[operand]);
        if let Some(view) = spent.filter(|view| view.dtype == dtype && view.is_dense_from_start()) {
            return View::dense(view.memory, shape).stored_as(dtype);
        }
        let (rows, columns) = shape.split_at(shape.len() - 1);
        let memory = self.scratch(&[rows, &[(columns[0] * dtype.bytes()).div_ceil(4)]].concat()).memory;
        if dtype == DType::I8 {
            View::bytes(memory, shape)
        } else {
            View::dense(memory, shape).stored_as(dtype)
        }
    }

    fn view(&mut self, value: Value, layout: Layout) -> View {
        let Some(weight) = self.graph.weight(value) else { return self.views[&value].clone() };
        let ty = self.graph.ty(value);
        View::dense(Memory::Weight(self.pack.add(weight, ty, layout)), &ty.shape).stored_as(ty.dtype)
    }

    /// The host reads an output as one range. The sampler needs it apart from the inputs.
    fn output(&mut self, name: &str, value: Value) -> Result<View> {
        let view = self.view(value, Layout::Dense);
        let (index, view) = match view.memory {
            Memory::Activation(index)
                if view.is_dense_from_start() && !self.allocations[index].host_writes =>
            {
                (index, view)
            }
            _ => {
                let (index, copy) = (self.allocations.len(), self.scratch(&view.shape));
                self.label = name.into();
                self.launch(kernels::copy("output", &view, &copy))?;
                (index, copy)
            }
        };
        self.allocations[index].host_reads = true;
        Ok(view)
    }

    fn sampler(&mut self, sample: &View, prediction: &View) -> Result<SamplerViews> {
        let count = prediction.shape[1..].iter().product();
        let views = SamplerViews {
            state: self.host_written(&[count]),
            noise: self.host_written(&[count]),
            history: self.host_written(&[Coefficients::SLOTS, count]),
            edit: self.host_written(&[3, count]),
            coefficients: self.host_written(&[Coefficients::LENGTH]),
            fault: self.host_written(&[1]),
            sample: sample.clone(),
            prediction: prediction.clone(),
        };
        self.label = "sampler".into();
        self.launch(kernels::sampler_update(&views))?;
        Ok(views)
    }

    fn admit(&mut self, launch: Launch) -> Result<Pending> {
        self.rules.admit(&self.label, &launch, self.pack)?;
        let Launch { name, source, bindings, workgroups, flops, .. } = launch;
        let next = self.texts.len();
        let text = *self.texts.entry(Text { name, source }).or_insert(next);
        Ok(Pending { label: self.label.clone(), text, workgroups, flops, bindings })
    }

    fn place(&mut self, first_step: usize) -> Result<Placement> {
        let uses: Vec<&[Binding]> = self.dispatches.iter().map(|pending| &pending.bindings[..]).collect();
        let placement = memory::place(&self.allocations, &uses, first_step);
        if let Some(pending) = self.dispatches.iter().find(|pending| placement.aliases(&pending.bindings)) {
            return Err(Error::Internal(format!("{} binds the buffer that it writes twice", pending.label)));
        }
        let largest = placement.buffers.iter().copied().max().unwrap_or(0);
        self.rules.require("the largest buffer", format::MAX_BUFFER_SIZE, largest)?;
        Ok(placement)
    }

    fn region(&self, placement: &Placement, binding: Binding) -> Region {
        let (storage, start) = match binding.memory {
            Memory::Activation(index) => {
                (Storage::Buffer(placement.places[index].buffer), placement.places[index].offset)
            }
            Memory::Weight(index) => (Storage::Weight(self.pack.name(index).into()), 0),
            Memory::Derived(index) => (Storage::Weight(self.derived[index].0.clone()), 0),
        };
        Region { storage, offset: start + binding.offset, bytes: binding.bytes }
    }

    /// The plan's shader files, and for each distinct kernel its file and its numbers.
    fn pipelines(&mut self, shaders: &mut Shaders) -> Result<(Vec<String>, Vec<Use>)> {
        let mut texts: Vec<(Text, usize)> = self.texts.drain().collect();
        texts.sort_by_key(|&(_, number)| number);
        let (shared, uses) =
            sharing::share(&texts.into_iter().map(|(text, _)| text).collect::<Vec<_>>(), self.tuning.kind);
        let mut files = Vec::new();
        for text in shared {
            let shader = shaders.add(&text, self.tuning)?;
            self.rules.require(&text.name, format::MAX_INVOCATIONS, shader.invocations)?;
            self.rules.require(&text.name, format::MAX_WORKGROUP_BYTES, shader.workgroup_bytes)?;
            files.push(shader.file);
        }
        Ok((files, uses))
    }

    fn dispatch(&self, placement: &Placement, uses: &[Use], pending: &Pending) -> Dispatch {
        let bindings = pending.bindings.iter().map(|&binding| self.region(placement, binding)).collect();
        Dispatch {
            label: pending.label.clone(),
            pipeline: uses[pending.text].0,
            numbers: uses[pending.text].1.clone(),
            workgroups: pending.workgroups,
            flops: pending.flops,
            result: pending.bindings.iter().position(|own| own.access == Access::ReadWrite && !own.is_packed),
            bindings,
        }
    }
}

impl Queue for Lowering<'_> {
    fn scratch(&mut self, shape: &[usize]) -> View {
        let bytes = shape.iter().map(|&extent| extent as u64).product::<u64>() * 4;
        self.allocations.push(Allocation { bytes, host_writes: false, host_reads: false });
        View::dense(Memory::Activation(self.allocations.len() - 1), shape)
    }

    fn launch(&mut self, launch: Launch) -> Result<()> {
        let pending = self.admit(launch)?;
        self.dispatches.push(pending);
        Ok(())
    }

    fn derive(
        &mut self,
        source: &View,
        layout: &str,
        shape: &[usize],
        make: &dyn Fn(&View) -> Launch,
    ) -> Result<View> {
        let Memory::Weight(index) = source.memory else {
            return Err(Error::Internal(format!("{} derives a weight from something else", self.label)));
        };
        // The pack's own names have no `#` but before a number.
        let name = format!("{}#{layout}", self.pack.name(index));
        let number = self.derived.iter().position(|(own, ..)| *own == name).unwrap_or(self.derived.len());
        let view = View::dense(Memory::Derived(number), shape);
        if number == self.derived.len() {
            let (bytes, pending) = (4 * shape.iter().product::<usize>() as u64, self.admit(make(&view))?);
            self.rules.require(&self.label, format::MAX_BUFFER_SIZE, bytes)?;
            self.derived.push((name, bytes, pending));
        }
        Ok(view)
    }
}
