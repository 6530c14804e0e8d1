//! From an optimised graph to a plan, under one tuning.
//!
//! Lowering walks the graph twice: first the hoisted nodes, which become the plan's `setup`, and then the
//! rest, which become its `step`. Each value gets a view of some memory. A slice or a reshape is usually
//! just another view of its operand, and any other node asks its kernel for dispatches:
//!
//! ```text
//! %h = contract(%x, @"w")     a new allocation, and the dispatches that fill it
//! %k = slice(%h) axis=2 …     a view of the same allocation, and no dispatch
//! ```
//!
//! Only when all dispatches are known does `memory` place the allocations in buffers, and `sharing` turn
//! the kernels into pipelines.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use diffc_ir::{DType, Graph, MAX_OPERANDS, Node, Op, Value, WeightError};
use diffc_runtime::internal::recipe::SamplerPorts;
use diffc_runtime::internal::{
    self as format, Capabilities, Coefficients, Derived, Dispatch, Plan, ROWS_SUFFIX, Region, SamplerPlan,
    Storage,
};

use super::encoding::Layout;
use super::memory::{self, Allocation, Placement};
use super::pack::Pack;
use super::platform::Platform;
use super::rules::Rules;
use super::shaders::Shaders;
use super::sharing::{self, Use};
use super::storage::Storing;
use crate::kernels::{
    self, Access, Binding, Kernel, Launch, Memory, Operands, Queue, SamplerViews, Tuning, View,
};
use crate::{Error, Result};

type Ports = BTreeMap<String, View>;

/// What an instance's plans do beyond computing its graph.
#[derive(Clone, Copy)]
pub(super) struct Role<'a> {
    /// With these ports, the plan gets the sampler's update too.
    pub(super) sampler: Option<&'a SamplerPorts>,
    /// Whether that update mixes two predictions.
    pub(super) is_guided: bool,
    /// Whether large activations are stored as f16.
    pub(super) narrows: bool,
}

/// A plan, and what its variant says of it.
pub(super) struct Lowered {
    pub(super) plan: Plan,
    pub(super) needs: Capabilities,
    pub(super) may_overflow: bool,
}

/// A graph's plan under one tuning. Its weights are added to `pack`,
/// and its shaders to `shaders`.
pub(super) fn plan(
    graph: &Graph,
    role: Role<'_>,
    tuning: &Tuning,
    platform: &Platform,
    pack: &mut Pack,
    shaders: &mut Shaders,
) -> Result<Lowered> {
    let mut lowering = Lowering {
        graph,
        tuning,
        pack,
        rules: Rules::new(graph, tuning, platform),
        storing: Storing::of(graph, tuning, role.narrows),
        views: HashMap::new(),
        fetched_rows: HashMap::new(),
        allocations: Vec::new(),
        kernels: HashMap::new(),
        derived: Vec::new(),
        dispatches: Vec::new(),
        label: String::new(),
        fused: Vec::new(),
        gate: None,
    };

    let mut inputs = Ports::new();
    for (name, value) in graph.inputs() {
        inputs.insert(name.into(), lowering.input(value));
    }
    for value in graph.values().filter(|&value| graph[value].op == Op::Lookup) {
        if role.sampler.is_some() {
            return Err(
                WeightError::new("a stage that is sampled cannot have a `lookup`; use `gather`").into()
            );
        }
        inputs.extend(lowering.table_rows(value));
    }
    lowering.nodes(true)?;
    let setup = 0..lowering.dispatches.len();

    lowering.nodes(false)?;
    let mut outputs = Ports::new();
    for (name, value) in graph.outputs() {
        outputs.insert(name.into(), lowering.output(name, value)?);
    }
    let step = setup.end..lowering.dispatches.len();

    let sampler = match role.sampler {
        Some(ports) => Some(lowering.sampler(ports, role.is_guided, &inputs, &outputs)?),
        None => None,
    };
    let update = step.end..lowering.dispatches.len();

    let placement = lowering.place(step.start)?;
    let (pipelines, uses) = lowering.pipelines(shaders)?;
    let placed = Placed { lowering: &lowering, placement: &placement, uses: &uses };
    let plan = Plan {
        buffers: placement.buffers.clone(),
        pipelines,
        bundles: Vec::new(),
        enable: if tuning.uses.subgroups { vec![format::SUBGROUPS.into()] } else { Vec::new() },
        inputs: placed.ports(&inputs),
        outputs: placed.ports(&outputs),
        derived: placed.derived(),
        setup: placed.dispatches(setup),
        step: placed.dispatches(step),
        sampler: sampler.map(|views| placed.sampler(&views, update)),
        runs: Vec::new(),
    };
    Ok(Lowered { plan, needs: lowering.rules.needs, may_overflow: lowering.rules.may_overflow })
}

struct Lowering<'a> {
    graph: &'a Graph,
    tuning: &'a Tuning,
    pack: &'a mut Pack,
    rules: Rules<'a>,
    storing: Storing,
    /// The view of every value so far that is not a weight.
    views: HashMap<Value, View>,
    /// For each `lookup`, the rows that the runtime has fetched for it.
    fetched_rows: HashMap<Value, View>,
    allocations: Vec<Allocation>,
    /// Each distinct kernel's number, in order of first use.
    kernels: HashMap<Kernel, usize>,
    derived: Vec<DerivedWeight>,
    dispatches: Vec<Pending>,
    /// The label of the node being lowered, which its dispatches take.
    label: String,
    /// The labels of the nodes that are fused into that node.
    fused: Vec<String>,
    /// The input that gates that node, if one does.
    gate: Option<String>,
}

/// A dispatch whose memory has no place yet.
struct Pending {
    label: String,
    fused: Vec<String>,
    gate: Option<String>,
    kernel: usize,
    workgroups: [u32; 3],
    flops: u64,
    effort: u64,
    bindings: Vec<Binding>,
}

/// A weight that a dispatch makes from one of the pack's, when the stage is loaded.
struct DerivedWeight {
    name: String,
    bytes: u64,
    maker: Pending,
}

impl<'a> Lowering<'a> {
    /// Memory that the host writes. No other allocation ever shares its bytes.
    fn host_written(&mut self, shape: &[usize]) -> View {
        let index = self.allocations.len();
        let view = self.scratch(shape);
        self.allocations[index].host_writes = true;
        view
    }

    fn input(&mut self, value: Value) -> View {
        let view = self.host_written(self.graph.shape(value));
        self.views.insert(value, view.clone());
        view
    }

    /// Adds the table of a `lookup` to the pack. Gives the plan's input for its rows, by name and as words.
    fn table_rows(&mut self, value: Value) -> Option<(String, View)> {
        let graph = self.graph;
        let &[ids, table] = &graph[value].args[..] else { return None };
        let Op::Input { name, shape, .. } = &graph[ids].op else { return None };
        let ty = graph.ty(table);
        self.pack.add_table(name, graph.weight(table)?, ty);
        let count = shape.iter().product();
        let words = self.host_written(&[count, kernels::table_row_bytes(ty.dtype, ty.shape[1]) / 4]);
        self.fetched_rows.insert(value, View::dense(words.memory, &[count, ty.shape[1]]).stored_as(ty.dtype));
        Some((format!("{name}{ROWS_SUFFIX}"), words))
    }

    /// Lowers either the nodes that are hoisted, or those that are not.
    fn nodes(&mut self, hoisted: bool) -> Result<()> {
        let graph = self.graph;
        let gates = graph.gates();
        for value in graph.values() {
            let node = &graph[value];
            // An input has its view already, and so do moments that their source's kernel has taken.
            let is_given = matches!(node.op, Op::Weight(_)) || self.views.contains_key(&value);
            if node.hoisted == hoisted && !is_given && !self.storing.absorbed.contains(&value) {
                self.label.clone_from(&node.label);
                self.fused = self.fused_into(node);
                self.gate = match gates[value.index()].map(|input| &graph[input].op) {
                    Some(Op::Input { name, fixed: false, .. }) if !hoisted => Some(name.clone()),
                    _ => None,
                };
                let view = self.node(value)?;
                self.views.insert(value, view);
            }
        }
        (self.fused, self.gate) = (Vec::new(), None);
        Ok(())
    }

    /// What the passes fused into a node, and any norm that its kernel applies as it reads.
    fn fused_into(&self, node: &Node) -> Vec<String> {
        let mut whole = node.clone();
        if let Some(&norm) = node.args.first().filter(|source| self.storing.absorbed.contains(source)) {
            whole.note_fusion(&self.graph[norm]);
        }
        whole.fused
    }

    /// Queues the dispatches for one node, if it needs any, and gives the view of its result.
    fn node(&mut self, value: Value) -> Result<View> {
        let node = &self.graph[value];
        // An absorbed norm is never stored, so the kernel gets the norm's operands in place of its view.
        let absorbed = match node.args.first() {
            Some(&source) if self.storing.absorbed.contains(&source) => Some(self.operands(source, 0)),
            _ => None,
        };
        let mut operands = self.operands(value, usize::from(absorbed.is_some()));
        let alias = match &node.op {
            &Op::Slice { axis, start, len } => Some(operands.views[0].slice(axis, start, len)),
            Op::Reshape { shape } => operands.views[0].reshape(shape),
            _ => None,
        };
        if let Some(view) = alias {
            return Ok(view);
        }
        let output = self.result(value);
        if let Some(&moments) = self.storing.moments.get(&value) {
            let view = self.result(moments);
            self.views.insert(moments, view.clone());
            operands.moments = Some(view);
        }
        kernels::compute(&operands, absorbed.as_ref(), &output, self.tuning, self)?;
        Ok(output)
    }

    /// A node with the views of its operands, except for the first `skipped` of them.
    fn operands(&mut self, value: Value, skipped: usize) -> Operands<'a> {
        let node = &self.graph[value];
        let mut views = Vec::new();
        for (position, operand) in node.operands().enumerate().skip(skipped) {
            if let Some(rows) = self.fetched_rows.get(&value).filter(|_| position == 1) {
                views.push(rows.clone());
                continue;
            }
            views.push(self.view(operand, Layout::of(node, position)));
        }

        // An input's length only saves work, and it takes a binding. So a node with none to spare goes without.
        let mut length = None;
        if views.len() < MAX_OPERANDS
            && let Some(&first) = node.args.first()
            && let Some((_, input)) = self.graph.length_of(first)
        {
            length = Some(self.views[&input].clone());
        }
        Operands { node, views, length, moments: None }
    }

    /// The memory for a node's result: that of an operand which it may overwrite, or else a new allocation.
    fn result(&mut self, value: Value) -> View {
        let shape = self.graph.shape(value);
        let dtype = self.storing.dtype(self.graph, value);
        if let Some(operand) = self.storing.overwrites.get(&value) {
            let spent = &self.views[operand];
            if spent.dtype == dtype && spent.is_dense_from_start() {
                return View::dense(spent.memory, shape).stored_as(dtype);
            }
        }

        // Each row takes a whole number of four-byte words.
        let mut in_words = shape.to_vec();
        let last = shape.len() - 1;
        in_words[last] = dtype.bytes(shape[last]).div_ceil(4);
        let memory = self.scratch(&in_words).memory;
        if dtype == DType::I8 {
            View::bytes(memory, shape)
        } else {
            View::dense(memory, shape).stored_as(dtype)
        }
    }

    /// The view of a value. A weight is added to the pack in the given layout.
    fn view(&mut self, value: Value, layout: Layout) -> View {
        let Some(weight) = self.graph.weight(value) else { return self.views[&value].clone() };
        let ty = self.graph.ty(value);
        let index = self.pack.add(weight, ty, layout);
        View::dense(Memory::Weight(index), &ty.shape).stored_as(ty.dtype)
    }

    /// The view that the host reads an output from. A value is copied if it is not one range of memory, or
    /// if it lies in an input, which the sampler writes while it reads the output.
    fn output(&mut self, name: &str, value: Value) -> Result<View> {
        let view = self.view(value, Layout::Dense);
        if let Memory::Activation(index) = view.memory
            && view.is_dense_from_start()
            && !self.allocations[index].host_writes
        {
            self.allocations[index].host_reads = true;
            return Ok(view);
        }
        let index = self.allocations.len();
        let copy = self.scratch(&view.shape);
        self.allocations[index].host_reads = true;
        self.label = name.into();
        self.launch(kernels::copy("output", &view, &copy))?;
        Ok(copy)
    }

    /// Queues the sampler's update, and gives the memory that it uses.
    fn sampler(
        &mut self,
        ports: &SamplerPorts,
        is_guided: bool,
        inputs: &Ports,
        outputs: &Ports,
    ) -> Result<SamplerViews> {
        let stage = self.graph.stage();
        let misfit = || Error::Internal(format!("stage `{stage}` does not fit its sampler's {ports:?}"));
        let input = inputs.get(ports.state.as_str()).ok_or_else(misfit)?;
        let prediction = outputs.get(ports.prediction.as_str()).ok_or_else(misfit)?;
        let batch = if is_guided { 2 } else { 1 };
        let count: usize = prediction.shape[1..].iter().product();
        let room: usize = input.shape[1..].iter().product();
        if input.shape[0] != batch || prediction.shape[0] != batch || room < count {
            return Err(misfit());
        }

        let views = SamplerViews {
            state: self.host_written(&[count]),
            noise: self.host_written(&[count]),
            history: self.host_written(&[Coefficients::SLOTS, count]),
            edit: self.host_written(&[3, count]),
            coefficients: self.host_written(&[Coefficients::LENGTH]),
            fault: self.host_written(&[1]),
            is_guided,
            input: input.clone(),
            prediction: prediction.clone(),
        };
        self.label = "sampler".into();
        self.launch(kernels::sampler_update(&views))?;
        Ok(views)
    }

    /// Checks a launch against the device's rules, and gives its kernel a number.
    fn pending(&mut self, launch: Launch) -> Result<Pending> {
        self.rules.admit(&self.label, &launch, self.pack)?;
        let Launch { kernel, bindings, workgroups, flops, effort, .. } = launch;
        let next = self.kernels.len();
        let kernel = *self.kernels.entry(kernel).or_insert(next);
        Ok(Pending {
            label: self.label.clone(),
            fused: self.fused.clone(),
            gate: self.gate.clone(),
            kernel,
            workgroups,
            flops,
            effort,
            bindings,
        })
    }

    /// Places every allocation in a buffer. The dispatches from `first_step` on run repeatedly.
    fn place(&mut self, first_step: usize) -> Result<Placement> {
        let bindings: Vec<&[Binding]> = self.dispatches.iter().map(|pending| &pending.bindings[..]).collect();
        let placement = memory::place(&self.allocations, &bindings, first_step);
        for pending in &self.dispatches {
            if placement.aliases(&pending.bindings) {
                return Err(Error::Internal(format!(
                    "{} binds the buffer that it writes twice",
                    pending.label
                )));
            }
        }
        let largest = placement.buffers.iter().copied().max().unwrap_or(0);
        self.rules.require("the largest buffer", format::MAX_BUFFER_SIZE, largest)?;
        Ok(placement)
    }

    /// The plan's shader files, and how each distinct kernel uses one of them.
    fn pipelines(&mut self, shaders: &mut Shaders) -> Result<(Vec<String>, Vec<Use>)> {
        let mut numbered: Vec<(Kernel, usize)> = self.kernels.drain().collect();
        numbered.sort_by_key(|&(_, number)| number);
        let kernels: Vec<Kernel> = numbered.into_iter().map(|(kernel, _)| kernel).collect();
        let (shared, uses) = sharing::share(&kernels, self.tuning.kind);

        let mut files = Vec::new();
        for text in shared {
            let shader = shaders.add(&text, self.tuning)?;
            self.rules.require(&text.name, format::MAX_INVOCATIONS, shader.invocations)?;
            self.rules.require(&text.name, format::MAX_WORKGROUP_BYTES, shader.workgroup_bytes)?;
            files.push(shader.file);
        }
        Ok((files, uses))
    }
}

impl Queue for Lowering<'_> {
    fn scratch(&mut self, shape: &[usize]) -> View {
        self.allocations.push(Allocation { bytes: f32_bytes(shape), host_writes: false, host_reads: false });
        View::dense(Memory::Activation(self.allocations.len() - 1), shape)
    }

    fn launch(&mut self, launch: Launch) -> Result<()> {
        let pending = self.pending(launch)?;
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
        // In the pack's names a `#` is always followed by a number, so this name is none of theirs.
        let name = format!("{}#{layout}", self.pack.name(index));
        if let Some(number) = self.derived.iter().position(|earlier| earlier.name == name) {
            return Ok(View::dense(Memory::Derived(number), shape));
        }
        let view = View::dense(Memory::Derived(self.derived.len()), shape);
        let maker = self.pending(make(&view))?;
        let bytes = f32_bytes(shape);
        self.rules.require(&self.label, format::MAX_BUFFER_SIZE, bytes)?;
        self.derived.push(DerivedWeight { name, bytes, maker });
        Ok(view)
    }
}

fn f32_bytes(shape: &[usize]) -> u64 {
    4 * shape.iter().map(|&extent| extent as u64).product::<u64>()
}

/// A finished lowering whose memory has been placed. It spells out the parts of the plan.
struct Placed<'a> {
    lowering: &'a Lowering<'a>,
    placement: &'a Placement,
    /// By the kernels' numbers.
    uses: &'a [Use],
}

impl Placed<'_> {
    fn region(&self, memory: Memory, offset: u64, bytes: u64) -> Region {
        let weight = match memory {
            Memory::Activation(index) => {
                let place = self.placement.places[index];
                return Region {
                    storage: Storage::Buffer(place.buffer),
                    offset: place.offset + offset,
                    bytes,
                };
            }
            Memory::Weight(index) => self.lowering.pack.name(index),
            Memory::Derived(index) => &self.lowering.derived[index].name,
        };
        Region { storage: Storage::Weight(weight.into()), offset, bytes }
    }

    /// The region of a dense f32 view.
    fn whole(&self, view: &View) -> Region {
        self.region(view.memory, 0, f32_bytes(&view.shape))
    }

    fn ports(&self, ports: &Ports) -> BTreeMap<String, Region> {
        ports.iter().map(|(name, view)| (name.clone(), self.whole(view))).collect()
    }

    fn dispatch(&self, pending: &Pending) -> Dispatch {
        let Use { shader, numbers } = self.uses[pending.kernel].clone();
        let mut bindings = Vec::new();
        for binding in &pending.bindings {
            bindings.push(self.region(binding.memory, binding.offset, binding.bytes));
        }
        let writes_floats = |binding: &Binding| binding.access == Access::ReadWrite && !binding.is_packed;
        Dispatch {
            label: pending.label.clone(),
            fused: pending.fused.clone(),
            gate: pending.gate.clone(),
            pipeline: shader,
            numbers,
            workgroups: pending.workgroups,
            flops: pending.flops,
            effort: Some(pending.effort).filter(|&effort| effort > 0),
            result: pending.bindings.iter().position(writes_floats),
            bindings,
        }
    }

    fn dispatches(&self, range: Range<usize>) -> Vec<Dispatch> {
        self.lowering.dispatches[range].iter().map(|pending| self.dispatch(pending)).collect()
    }

    fn derived(&self) -> Vec<Derived> {
        let mut derived = Vec::new();
        for DerivedWeight { name, bytes, maker } in &self.lowering.derived {
            derived.push(Derived { weight: name.clone(), bytes: *bytes, dispatch: self.dispatch(maker) });
        }
        derived
    }

    fn sampler(&self, views: &SamplerViews, update: Range<usize>) -> SamplerPlan {
        SamplerPlan {
            coefficients: self.whole(&views.coefficients),
            state: self.whole(&views.state),
            noise: self.whole(&views.noise),
            history: self.whole(&views.history),
            edit: self.whole(&views.edit),
            fault: self.whole(&views.fault),
            update: self.dispatches(update),
        }
    }
}
