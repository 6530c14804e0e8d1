//! All WGSL is written through a [`Shader`]. It indents the code, numbers the bindings, and records the holes
//! that `template` describes.

use diffc_runtime::internal::ALIGNMENT;

use super::arithmetic::{quotient, remainder};
use super::template::{Gap, Template, size};
use super::view::{Memory, View};

/// WebGPU's default limit on workgroups in one dimension. Larger grids continue in a second.
const GRID_WIDTH: usize = 65_535;

/// Mesa 22.3 silently ends a thread's loops after this many turns in all.
pub(crate) const LOOP_BUDGET: usize = 65_535;

/// The workgroup size of kernels whose threads share nothing.
const INDEPENDENT_THREADS: usize = 64;

const THREAD: &str = "@builtin(local_invocation_index) thread: u32";

/// Appends formatted lines to a [`Shader`].
macro_rules! wgsl {
    ($shader:expr, $($format:tt)+) => {{
        let text = format!($($format)+);
        $shader.lines(&text)
    }};
}
pub(super) use wgsl;

/// A shader whose holes are not filled yet. Equal layers give equal kernels.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    /// It says what the shader computes, and is safe as a file name.
    pub(crate) name: String,
    /// Comment lines, which spell out the shapes.
    pub(crate) heading: String,
    /// The `enable` directives and the bindings.
    pub(crate) declarations: String,
    pub(crate) binding_count: usize,
    pub(crate) code: Template,
}

/// A kernel and one dispatch of it.
#[derive(Debug)]
pub(crate) struct Launch {
    pub(crate) kernel: Kernel,
    pub(crate) bindings: Vec<Binding>,
    pub(crate) workgroups: [u32; 3],
    /// An upper bound on the loop tests that one thread makes, over all its loops.
    pub(crate) loop_turns: usize,
    /// Only products count their arithmetic, since that of other kernels is small beside theirs.
    pub(crate) flops: u64,
    /// The f32 FLOP that a GPU could do at its peak in the time that this takes, by the estimates. It counts
    /// ragged tiles and the instructions that are not products, and no wait. It is zero without `flops`.
    pub(crate) effort: u64,
    /// Whether it keeps values in f16 that may not fit.
    pub(crate) may_overflow: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding {
    pub(crate) memory: Memory,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
    pub(crate) access: Access,
    /// Whether its words are bytes, and not floats.
    pub(crate) is_packed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    ReadWrite,
}

pub(super) struct Shader {
    name: String,
    heading: String,
    directives: String,
    declarations: String,
    code: Template,
    /// The functions that [`Self::define`] has appended.
    definitions: Vec<&'static str>,
    /// How many brackets are open at the end of the code.
    depth: usize,
    bindings: Vec<Binding>,
    workgroups: [u32; 3],
    /// Kernels add to this for each loop that they write.
    pub(super) loop_turns: usize,
    has_f16: bool,
    /// Kernels set this where they store or multiply activations as f16.
    pub(super) may_overflow: bool,
}

impl Shader {
    pub(super) fn new(name: String, summary: &str) -> Self {
        let mut shader = Self {
            name,
            heading: String::new(),
            directives: String::new(),
            declarations: String::new(),
            code: Template::default(),
            definitions: Vec::new(),
            depth: 0,
            bindings: Vec::new(),
            workgroups: [1; 3],
            loop_turns: 0,
            has_f16: false,
            may_overflow: false,
        };
        shader.describe(summary);
        shader
    }

    /// Adds to the heading comment.
    pub(super) fn describe(&mut self, text: &str) {
        for line in text.lines() {
            self.heading += &format!("// {}\n", line.trim());
        }
    }

    /// Enables an extension of WGSL.
    pub(super) fn enable(&mut self, extension: &str) {
        self.directives += &format!("enable {extension};\n");
    }

    /// Enables the type f16, for products. Views of f16 that are bound from now on are read as that type.
    pub(super) fn enable_f16(&mut self) {
        self.enable("f16");
        self.has_f16 = true;
        self.may_overflow = true;
    }

    pub(super) fn has_f16(&self) -> bool {
        self.has_f16
    }

    /// Lets operations of a whole subgroup stand in a branch that not all of the workgroup takes.
    pub(super) fn allow_divergence(&mut self) {
        self.directives += "diagnostic(off, derivative_uniformity);\n";
    }

    /// Appends a function that several bindings may ask for, unless it is there already.
    pub(super) fn define(&mut self, function: &'static str) {
        if !self.definitions.contains(&function) {
            self.definitions.push(function);
            self.lines(function);
        }
    }

    /// Appends code, indented by the brackets that its lines open and close.
    pub(super) fn lines(&mut self, text: &str) {
        for line in text.split('\n').map(str::trim) {
            if line.starts_with(['}', ')']) {
                self.depth -= 1;
            }
            if !line.is_empty() {
                self.code.push(&"    ".repeat(self.depth));
            }
            self.code.push(line);
            self.code.push("\n");
            if line.ends_with(['{', '(']) {
                self.depth += 1;
            }
        }
    }

    /// Declares the next binding over the memory that `view` reaches. Returns the index, in the
    /// view's own elements, at which the view starts in the binding.
    ///
    /// The binding takes as much of the offset as alignment allows, so that views which differ
    /// only in place share a shader.
    pub(super) fn bind(&mut self, name: &str, ty: &str, view: &View, access: Access) -> usize {
        let element = view.dtype.bytes(1);
        let start = view.offset % (ALIGNMENT as usize / element);
        let first = view.offset - start;
        let mode = if access == Access::Read { "read" } else { "read_write" };
        let number = self.bindings.len();
        self.declarations += &format!("@group(0) @binding({number}) var<storage, {mode}> {name}: {ty};\n");
        self.bindings.push(Binding {
            memory: view.memory,
            offset: (first * element) as u64,
            bytes: ((view.end() - first) * element).next_multiple_of(4) as u64,
            access,
            is_packed: ty == "array<u32>",
        });
        start
    }

    /// Opens an entry point with one workgroup of `threads` for each of `count` values of `index`.
    /// A thread's number in its workgroup is `thread`.
    pub(super) fn workgroup_entry(&mut self, index: &str, count: usize, threads: usize) {
        self.entry(index, count, threads, THREAD);
    }

    /// Opens an entry point like [`Self::workgroup_entry`], whose workgroup is one subgroup. `thread` is the
    /// lane.
    pub(super) fn subgroup_entry(&mut self, index: &str, count: usize, lanes: usize) {
        self.entry(index, count, lanes, "@builtin(subgroup_invocation_id) thread: u32");
    }

    /// Opens an entry point like [`Self::workgroup_entry`], where `subgroup` numbers a thread's subgroup
    /// and `lanes` is its size.
    pub(super) fn subgroups_entry(&mut self, index: &str, count: usize, threads: usize) {
        let builtins = "@builtin(subgroup_id) subgroup: u32, @builtin(subgroup_size) lanes: u32";
        self.entry(index, count, threads, &format!("{THREAD}, {builtins}"));
    }

    fn entry(&mut self, index: &str, count: usize, threads: usize, builtins: &str) {
        let group = self.open(count, threads, builtins);
        wgsl!(self, "let {index} = {group};");
        if self.workgroups[1] > 1 {
            wgsl!(self, "if {index} >= {} {{ return; }}", size(count));
        }
    }

    /// Opens an entry point with one thread for each of `count` values of `index`.
    pub(super) fn thread_entry(&mut self, count: usize) {
        let group = self.open(count.div_ceil(INDEPENDENT_THREADS), INDEPENDENT_THREADS, THREAD);
        wgsl!(
            self,
            "let index = {group} * {INDEPENDENT_THREADS}u + thread;\nif index >= {} {{ return; }}",
            size(count)
        );
    }

    /// Opens an entry point with one thread for each `row` and `quad` of a view.
    pub(super) fn quad_entry(&mut self, view: &View) {
        let quads = view.quads();
        self.thread_entry(view.rows() * quads);
        wgsl!(self, "let row = {};\nlet quad = {};", quotient("index", quads), remainder("index", quads));
    }

    /// Opens `main`, and returns an expression for the workgroup's number.
    fn open(&mut self, workgroups: usize, threads: usize, builtins: &str) -> String {
        let height = workgroups.div_ceil(GRID_WIDTH);
        let width = workgroups.div_ceil(height);
        self.workgroups = [width as u32, height as u32, 1];
        wgsl!(
            self,
            "
            @compute @workgroup_size({threads})
            fn main(@builtin(workgroup_id) group: vec3u, {builtins}) {{"
        );
        self.code.push_gap(Gap::Prologue);
        if height == 1 { "group.x".into() } else { format!("(group.y * {} + group.x)", size(width)) }
    }

    /// Closes the entry point.
    pub(super) fn finish(mut self) -> Launch {
        self.lines("}");
        let kernel = Kernel {
            name: self.name,
            heading: self.heading,
            declarations: self.directives + &self.declarations,
            binding_count: self.bindings.len(),
            code: self.code,
        };
        Launch {
            kernel,
            bindings: self.bindings,
            workgroups: self.workgroups,
            loop_turns: self.loop_turns,
            flops: 0,
            effort: 0,
            may_overflow: self.may_overflow,
        }
    }
}

/// Extents as part of a name: `32x32x128`.
pub(super) fn extents(shape: &[usize]) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}
