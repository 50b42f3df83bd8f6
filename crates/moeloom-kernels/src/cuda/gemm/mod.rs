//! Turns each GEMM job into a [`Product`], and runs that on the kernel that [`choice`] picks.

mod choice;
mod hopper;
mod portable;
mod product;
mod quantized;
mod thin;

use moeloom_core::{
    DType, Result, Tensor, WeightsRef,
    cuda::{Access, Image, Launch},
};

use self::{
    choice::Kernel,
    product::{Epilogue, Form, Groups, Output, Product, Stack},
};
use super::Gpu;
use crate::{
    gemm::{Operand, Projection, SwiGlu, SwiGluBackward, WeightGradient},
    packing::Packing,
};

static PARTIAL_SUMS: Image = image!("gemm/partial_sums");

fn choose(gpu: Gpu<'_>, product: &Product) -> Kernel {
    choice::choose(
        product,
        gpu.properties().is_hopper(),
        gpu.multiprocessors(),
        gpu.tuning.gemm_path,
    )
}

/// Returns how many weight rows a block's tile has.
fn launch(gpu: Gpu<'_>, product: &Product, kernel: Kernel) -> Result<usize> {
    match kernel {
        Kernel::Hopper(tile) => hopper::launch(gpu, product, tile).map(|()| tile.features),
        Kernel::Portable => portable::launch(gpu, product).map(|()| portable::SIDE),
        Kernel::Thin(tile) => thin::launch(gpu, product, tile).map(|()| tile[1]),
    }
}

fn read_rows<'a>(access: &mut Access<'a>, rows: &'a Tensor) -> Result<Stack> {
    Ok(Stack::new(access.read(rows)?, rows, false))
}

/// An output that is `values`, or whose first `features` columns are.
fn write_output<'a>(
    access: &mut Access<'a>,
    kind: Epilogue,
    values: &'a Tensor,
    features: usize,
) -> Result<Output> {
    Ok(Output::new(
        kind,
        Stack::new(access.write(values)?, values, false),
        values.dtype(),
        features,
    ))
}

fn store_into(output: &Tensor) -> Epilogue {
    if output.dtype() == DType::F32 { Epilogue::StoreF32 } else { Epilogue::Store }
}

/// What a projection multiplies.
#[derive(Clone, Copy)]
struct Factors<'a> {
    packing: Option<&'a Packing>,
    input: Operand<'a>,
    first: WeightsRef<'a>,
    /// `up` in SwiGLU, and otherwise the rest of the sum.
    second: Option<WeightsRef<'a>>,
    /// Whether the weights are `[G,K,N]`.
    transposed: bool,
}

impl<'a> Factors<'a> {
    /// Returns how many weight rows a block's tile has.
    fn multiply(self, gpu: Gpu<'_>, output: Output) -> Result<usize> {
        let (Some(first), Some(second)) =
            (self.first.plain(), self.second.unwrap_or(self.first).plain())
        else {
            return quantized::project(gpu, self, output);
        };
        let (first, second) = (self.orient(first)?, self.orient(second)?);
        let access = &mut Access::new(gpu.cuda);
        let product = self.product(access, (&first, Some(&second)), output)?;
        launch(gpu, &product, choose(gpu, &product))
    }

    /// Weights as `[G,N,K]`.
    fn orient(self, weights: &Tensor) -> Result<Tensor> {
        if self.transposed { weights.transpose(1, 2) } else { Ok(weights.clone()) }
    }

    /// The product with these oriented weights.
    fn product(
        self,
        access: &mut Access<'a>,
        (first, second): (&'a Tensor, Option<&'a Tensor>),
        output: Output,
    ) -> Result<Product> {
        let (second, input) = (second.unwrap_or(first), self.input.values);
        let transposed = !(first.is_dense_along(2) && second.is_dense_along(2));
        let mut stack = |weights| Ok(Stack::new(access.read(weights)?, weights, transposed));
        let weights = [stack(first)?, stack(second)?];
        let depths = [first.shape()[2], input.shape()[1] - first.shape()[2]];
        Ok(Product {
            dtype: first.dtype(),
            form: Form::Projection {
                input: read_rows(access, input)?,
                weights,
                transposed,
                depths,
            },
            groups: Groups::read(access, self.packing, self.input)?,
            features: first.shape()[1],
            output,
        })
    }
}

pub(crate) fn project(gpu: Gpu<'_>, job: Projection<'_>) -> Result<()> {
    let Projection { packing, input, weights: first, more_weights: second, transposed, .. } = job;
    let access = &mut Access::new(gpu.cuda);
    let scatter = packing.filter(|_| job.output_by_slot).map(Packing::row_slots);
    let output = Output {
        row_slots: access.read_optional(scatter)?,
        ..write_output(access, store_into(job.output), job.output, job.output.shape()[1])?
    };
    Factors { packing, input, first, second, transposed }.multiply(gpu, output).map(drop)
}

pub(crate) fn swiglu(gpu: Gpu<'_>, job: SwiGlu<'_>) -> Result<()> {
    let access = &mut Access::new(gpu.cuda);
    let output = write_output(access, Epilogue::SwiGlu, job.activations, job.gate.shape()[1])?
        .with_activations(access.write_optional(job.pre_activations)?, 0);
    let (packing, input) = (Some(job.packing), job.input);
    Factors { packing, input, first: job.gate, second: Some(job.up), transposed: false }
        .multiply(gpu, output)
        .map(drop)
}

/// A part of each row's ⟨G, A⟩ for every tile across it, at the narrowest tile.
pub(crate) fn swiglu_backward_scratch(_: Gpu<'_>, rows: usize, width: usize) -> [usize; 2] {
    [width.div_ceil(portable::SIDE), rows]
}

pub(crate) fn swiglu_backward(gpu: Gpu<'_>, job: SwiGluBackward<'_>) -> Result<()> {
    let access = &mut Access::new(gpu.cuda);
    let width = job.down.shape()[2];
    let output = Output {
        row_slots: access.read(job.packing.row_slots())?,
        slot_weights: access.read(job.weights)?,
        dots: access.write_optional(job.grad_weights.and(Some(job.scratch)))?,
        ..write_output(access, Epilogue::SwiGluBackward, job.grad_pre_activations, width)?
    };
    let weighted = access.write_optional(job.weighted_activations)?;
    let output = output.with_activations(access.read(job.pre_activations)?, weighted);
    let (packing, input) = (Some(job.packing), job.grad);
    let factors = Factors { packing, input, first: job.down, second: None, transposed: true };
    let tile_features = factors.multiply(gpu, output)?;
    let Some(grad_weights) = job.grad_weights else { return Ok(()) };
    let parts = Parts {
        address: output.dots,
        places: access.read(job.packing.slot_rows())?,
        count: width.div_ceil(tile_features),
    };
    sum_parts(gpu, access, parts, grad_weights, false)
}

pub(crate) fn dense_partials(gpu: Gpu<'_>, rows: usize, shape: [usize; 2]) -> usize {
    choice::dense_partials(rows, shape, gpu.properties().multiprocessors)
}

pub(crate) fn weight_gradient(gpu: Gpu<'_>, job: WeightGradient<'_>) -> Result<()> {
    let access = &mut Access::new(gpu.cuda);
    let (left, right) = (read_rows(access, job.left.values)?, read_rows(access, job.right.values)?);
    let gathers_right = job.right.by_token;
    let mut groups =
        Groups::read(access, job.packing, if gathers_right { job.right } else { job.left })?;
    let partials = job.scratch.filter(|scratch| job.packing.is_none() && scratch.elements() > 0);
    if let Some(partials) = partials {
        groups.count = partials.shape()[0];
        groups.uniform_rows = groups.rows.div_ceil(groups.count);
    }
    let (target, features) = (partials.unwrap_or(job.output), right.extents[0]);
    let kind =
        if job.accumulate && partials.is_none() { Epilogue::AddF32 } else { store_into(target) };
    let output = write_output(access, kind, target, features)?;
    if target.elements() > 0 {
        let form = Form::Gradient { left, right, gathers_right };
        let product = Product { dtype: job.left.values.dtype(), form, groups, features, output };
        launch(gpu, &product, choose(gpu, &product))?;
    }
    if partials.is_none() {
        return Ok(());
    }
    let parts = Parts { address: output.values, places: 0, count: groups.count };
    sum_parts(gpu, access, parts, job.output, job.accumulate)
}

/// `count` f32 arrays as long as their sum's output.
struct Parts {
    address: u64,
    /// Where each sum's terms are in an array, or null for in order.
    places: u64,
    count: usize,
}

fn sum_parts<'a>(
    gpu: Gpu<'_>,
    access: &mut Access<'a>,
    parts: Parts,
    output: &'a Tensor,
    accumulate: bool,
) -> Result<()> {
    #[repr(C)]
    struct Params {
        parts: u64,
        places: u64,
        output: u64,
        length: u64,
        row_stride: u64,
        width: u32,
        count: u32,
        accumulate: u32,
    }
    let rows = Stack::new(access.write(output)?, output, false);
    let params = Params {
        parts: parts.address,
        places: parts.places,
        output: rows.address,
        length: output.elements() as u64,
        row_stride: rows.strides[0] as u64,
        width: rows.extents[0] as u32,
        count: parts.count as u32,
        accumulate: accumulate.into(),
    };
    let launch = Launch::new(output.elements().div_ceil(256), 256);
    // SAFETY: the entry point sized the scratch for the parts, and a packing's rows index them.
    unsafe { gpu.launch(&PARTIAL_SUMS, &format!("sum_parts_{}", output.dtype()), launch, &params) }
}
