//! What an adapter does to one layer's matrix. A convolution's kernel counts among its matrix's columns.

use diffc_ir::{List, Tensor, WeightError};

use crate::source::Checkpoint;

/// The change to one layer. The strings are the names of tensors in the adapter's file.
#[derive(Debug)]
pub(super) struct Change {
    pub(super) layer: String,
    pub(super) delta: Delta,
    /// What the file's own alpha and rank multiply the delta by.
    pub(super) scale: f32,
    pub(super) magnitudes: Option<Magnitudes>,
}

/// What is added to the matrix.
#[derive(Debug)]
pub(super) enum Delta {
    /// A LoRA's, or a LoCon's.
    Plain(Factor),
    /// LoHa multiplies two factors element by element.
    Hadamard([Factor; 2]),
    /// LoKr takes their Kronecker product.
    Kronecker([Factor; 2]),
}

#[derive(Debug)]
pub(super) enum Factor {
    Whole(String),
    /// `up` is [out, rank], and `down` is [rank, in, …kernel].
    Product {
        up: String,
        down: String,
    },
    /// `core` is [rank, rank, …kernel], and `down` is [rank, in]. `up` is [out, rank], or else transposed.
    Tucker {
        up: String,
        core: String,
        down: String,
        is_up_transposed: bool,
    },
}

/// DoRA gives each row of the changed matrix a length of its own. Older LyCORIS does so for each input channel.
#[derive(Debug)]
pub(super) struct Magnitudes {
    pub(super) name: String,
    /// At a weight other than 1, PEFT scales the delta alone. ComfyUI, which reads the other spelling, blends the whole
    /// result with the matrix.
    pub(super) is_pefts: bool,
}

/// An extent for the outputs and one for the inputs. The kernel's is the product of its own.
#[derive(Clone, Copy, PartialEq)]
struct Extents {
    rows: usize,
    inputs: usize,
    kernel: usize,
}

impl Extents {
    fn of(shape: &[usize]) -> Option<Self> {
        let [rows, inputs, kernel @ ..] = shape else { return None };
        Some(Self { rows: *rows, inputs: *inputs, kernel: kernel.iter().product() })
            .filter(|_| !shape.contains(&0))
    }

    fn columns(self) -> usize {
        self.inputs * self.kernel
    }
}

fn read(file: &Checkpoint, name: &str) -> Result<Vec<f32>, WeightError> {
    file.weight(name, file.shape(name).unwrap_or_default().iter().product())
}

/// `left` is [rows, inner], and `right` is [inner, columns].
fn multiply(left: &[f32], right: &[f32], inner: usize) -> Vec<f32> {
    let columns = right.len() / inner;
    let mut product = vec![0.0; left.len() / inner * columns];
    for (row, left_row) in product.chunks_mut(columns).zip(left.chunks(inner)) {
        for (factor, right_row) in left_row.iter().zip(right.chunks(columns)) {
            for (total, value) in row.iter_mut().zip(right_row) {
                *total += factor * value;
            }
        }
    }
    product
}

fn transpose(matrix: &[f32], rows: usize) -> Vec<f32> {
    let columns = matrix.len() / rows;
    (0..matrix.len()).map(|index| matrix[index % rows * columns + index / rows]).collect()
}

pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()))
}

impl Factor {
    fn names(&self) -> Vec<&str> {
        match self {
            Self::Whole(name) => vec![name],
            Self::Product { up, down } => vec![up, down],
            Self::Tucker { up, core, down, .. } => vec![up, core, down],
        }
    }

    /// The rank of a factor that is a product.
    pub(super) fn rank(&self, file: &Checkpoint) -> Option<usize> {
        let (Self::Product { down, .. } | Self::Tucker { down, .. }) = self else { return None };
        Some(file.shape(down).and_then(<[_]>::first).copied().unwrap_or(0))
    }

    /// There are none if its tensors do not fit each other.
    fn extents(&self, file: &Checkpoint) -> Option<Extents> {
        let of = |name: &str| Extents::of(file.shape(name)?);
        match self {
            Self::Whole(name) => of(name),
            Self::Product { up, down } => {
                let (up, down) = (of(up)?, of(down)?);
                (up.kernel == 1 && up.inputs == down.rows).then_some(Extents { rows: up.rows, ..down })
            }
            Self::Tucker { up, core, down, is_up_transposed } => {
                let (up, core, down) = (of(up)?, of(core)?, of(down)?);
                let (rows, rank) =
                    if *is_up_transposed { (up.inputs, up.rows) } else { (up.rows, up.inputs) };
                let fits = (up.kernel, down.kernel, rank, down.rows) == (1, 1, core.rows, core.inputs);
                fits.then_some(Extents { rows, inputs: down.inputs, kernel: core.kernel })
            }
        }
    }

    /// Its tensors must [fit](Self::extents).
    fn matrix(&self, file: &Checkpoint) -> Result<Vec<f32>, WeightError> {
        if let Self::Whole(name) = self {
            return read(file, name);
        }
        let [up, down] = self.split(file)?;
        Ok(multiply(&up.data, &down.data, down.shape[0]))
    }

    /// The rank of its [split](Self::split).
    fn split_rank(&self, file: &Checkpoint) -> usize {
        let (Self::Whole(name) | Self::Product { down: name, .. } | Self::Tucker { core: name, .. }) = self;
        file.shape(name).and_then(<[_]>::first).copied().unwrap_or(0)
    }

    /// The two matrices whose product it is, likewise.
    fn split(&self, file: &Checkpoint) -> Result<[Tensor; 2], WeightError> {
        let rank = self.split_rank(file);
        let (up, down) = match self {
            Self::Whole(name) => {
                let identity = Tensor::from_fn(&[rank, rank], |index| f32::from(index[0] == index[1]));
                (identity.data, read(file, name)?)
            }
            Self::Product { up, down } => (read(file, up)?, read(file, down)?),
            Self::Tucker { up, core, down, is_up_transposed } => {
                let down_rank = self.rank(file).unwrap_or(1);
                let (core, down) = (read(file, core)?, transpose(&read(file, down)?, down_rank));
                // Each of the core's first rows becomes a row of a `down` with a kernel.
                let rows = core.chunks(core.len() / rank).flat_map(|row| multiply(&down, row, down_rank));
                let up = read(file, up)?;
                (if *is_up_transposed { transpose(&up, rank) } else { up }, rows.collect())
            }
        };
        Ok([
            Tensor { shape: vec![up.len() / rank, rank], data: up },
            Tensor { shape: vec![rank, down.len() / rank], data: down },
        ])
    }
}

/// The products of two matrices' elements. Along an axis that is `crossed`, each index of the first meets each of the
/// second. Along any other, each meets only itself.
fn products(first: &Tensor, second: &Tensor, crossed: [bool; 2]) -> Tensor {
    let shape = [0, 1].map(|axis| second.shape[axis] * if crossed[axis] { first.shape[axis] } else { 1 });
    Tensor::from_fn(&shape, |index| {
        let outer =
            [0, 1].map(|axis| if crossed[axis] { index[axis] / second.shape[axis] } else { index[axis] });
        let inner = [0, 1].map(|axis| index[axis] % second.shape[axis]);
        first.data[outer[0] * first.shape[1] + outer[1]] * second.data[inner[0] * second.shape[1] + inner[1]]
    })
}

impl Delta {
    pub(super) fn factors(&self) -> &[Factor] {
        match self {
            Self::Plain(factor) => std::slice::from_ref(factor),
            Self::Hadamard(factors) | Self::Kronecker(factors) => factors,
        }
    }

    /// The rank of its [split](Self::split).
    pub(super) fn rank(&self, file: &Checkpoint) -> usize {
        self.factors().iter().fold(1, |rank, factor| rank.saturating_mul(factor.split_rank(file)))
    }

    /// The two matrices whose product it is. It must [fit](Self::fits) a layer.
    pub(super) fn split(&self, file: &Checkpoint) -> Result<[Tensor; 2], WeightError> {
        let ([first, second], is_kronecker) = match self {
            Self::Plain(factor) => return factor.split(file),
            Self::Hadamard(factors) => (factors, false),
            Self::Kronecker(factors) => (factors, true),
        };
        let ([first_up, first_down], [second_up, second_down]) = (first.split(file)?, second.split(file)?);
        Ok([
            products(&first_up, &second_up, [is_kronecker, true]),
            products(&first_down, &second_down, [true, is_kronecker]),
        ])
    }

    /// LoHa and LoKr store a kernel flat among their inputs, so only a plain LoRA's is compared.
    fn fits(&self, file: &Checkpoint, layer: Extents) -> Option<bool> {
        let flat = |extents: Extents| (extents.rows, extents.columns());
        Some(match self {
            Self::Plain(factor) => factor.extents(file)? == layer,
            Self::Hadamard([first, second]) => {
                flat(first.extents(file)?) == flat(layer) && flat(second.extents(file)?) == flat(layer)
            }
            Self::Kronecker([outer, inner]) => {
                let (outer, inner) = (flat(outer.extents(file)?), flat(inner.extents(file)?));
                (outer.0.checked_mul(inner.0)?, outer.1.checked_mul(inner.1)?) == flat(layer)
            }
        })
    }

    fn matrix(&self, file: &Checkpoint) -> Result<Vec<f32>, WeightError> {
        match self {
            Self::Plain(factor) => factor.matrix(file),
            Self::Hadamard([first, second]) => {
                Ok(first.matrix(file)?.into_iter().zip(second.matrix(file)?).map(|(a, b)| a * b).collect())
            }
            Self::Kronecker([outer, inner]) => {
                let columns = |factor: &Factor| factor.extents(file).map_or(1, Extents::columns);
                let (outer_values, inner_values) = (outer.matrix(file)?, inner.matrix(file)?);
                let mut product = Vec::with_capacity(outer_values.len() * inner_values.len());
                for outer_row in outer_values.chunks(columns(outer)) {
                    for inner_row in inner_values.chunks(columns(inner)) {
                        for factor in outer_row {
                            product.extend(inner_row.iter().map(|value| factor * value));
                        }
                    }
                }
                Ok(product)
            }
        }
    }
}

impl Magnitudes {
    /// PEFT's own for a convolution has the rows on its second axis.
    fn is_for_inputs(&self, file: &Checkpoint) -> bool {
        !self.is_pefts && matches!(file.shape(&self.name), Some([1, inputs, ..]) if *inputs > 1)
    }

    /// How many consecutive elements share a magnitude, if there is one for each row or for each input channel.
    fn run_length(&self, file: &Checkpoint, layer: Extents) -> Option<usize> {
        let shape = file.shape(&self.name)?;
        let count: usize = shape.iter().product();
        match self.is_for_inputs(file) {
            true => (count == layer.inputs).then_some(layer.kernel),
            false => (count == layer.rows).then_some(layer.columns()),
        }
    }
}

impl Change {
    /// Whether it suits a layer of this shape. A 1×1 convolution may be stored as a matrix, and the reverse.
    pub(super) fn fits(&self, file: &Checkpoint, shape: &[usize]) -> bool {
        let Some(layer) = Extents::of(shape) else { return false };
        let has_magnitudes = self.magnitudes.as_ref().is_none_or(|own| own.run_length(file, layer).is_some());
        has_magnitudes && self.delta.fits(file, layer) == Some(true)
    }

    /// Whether it sets the length of each input channel, which spans all of a layer's rows.
    pub(super) fn spans_rows(&self, file: &Checkpoint) -> bool {
        self.magnitudes.as_ref().is_some_and(|own| own.is_for_inputs(file))
    }

    /// The shapes of its tensors, for a message.
    pub(super) fn shapes(&self, file: &Checkpoint) -> String {
        let names = self.delta.factors().iter().flat_map(Factor::names);
        let names = names.chain(self.magnitudes.iter().map(|own| own.name.as_str()));
        let shapes: Vec<String> =
            names.map(|name| List(file.shape(name).unwrap_or_default()).to_string()).collect();
        shapes.join(" by ")
    }

    /// Changes a matrix that it [fits](Self::fits). `weight` is the user's.
    pub(super) fn apply(
        &self,
        file: &Checkpoint,
        weight: f32,
        matrix: &mut [f32],
        shape: &[usize],
    ) -> Result<(), WeightError> {
        let blends = self.magnitudes.as_ref().is_some_and(|own| !own.is_pefts);
        let (scale, share) = if blends { (self.scale, weight) } else { (weight * self.scale, 1.0) };
        let mut changed = self.delta.matrix(file)?;
        for (value, original) in changed.iter_mut().zip(&*matrix) {
            *value = original + scale * *value;
        }
        if let Some(own) = &self.magnitudes
            && let Some(run_length) = Extents::of(shape).and_then(|layer| own.run_length(file, layer))
        {
            rescale(&mut changed, &read(file, &own.name)?, run_length);
        }
        for (original, value) in matrix.iter_mut().zip(changed) {
            *original = if share == 1.0 { value } else { *original + share * (value - *original) };
        }
        Ok(())
    }

    /// A bound on what a plain LoRA adds to any element, which is found without multiplying its matrices.
    pub(super) fn bound(&self, file: &Checkpoint, weight: f32) -> Result<Option<f32>, WeightError> {
        let (Delta::Plain(factor @ Factor::Product { up, down }), None) = (&self.delta, &self.magnitudes)
        else {
            return Ok(None);
        };
        let largest_term = largest_magnitude(&read(file, up)?) * largest_magnitude(&read(file, down)?);
        Ok(Some((weight * self.scale).abs() * factor.rank(file).unwrap_or(0) as f32 * largest_term))
    }
}

/// Gives each group of elements its length. Runs of elements belong to the groups in turn.
fn rescale(matrix: &mut [f32], lengths: &[f32], run_length: usize) {
    let mut squares = vec![0.0; lengths.len()];
    for (index, run) in matrix.chunks(run_length).enumerate() {
        squares[index % lengths.len()] += run.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    }
    for (index, run) in matrix.chunks_mut(run_length).enumerate() {
        let group = index % lengths.len();
        let factor = lengths[group] / (squares[group].sqrt() as f32).max(f32::MIN_POSITIVE.sqrt());
        run.iter_mut().for_each(|value| *value *= factor);
    }
}
