//! Matrix products in which each row picks its own weights.

use moeloom_core::{Carver, DType, Device, Result, Tensor, Workspace};
use moeloom_kernels::{
    gemm::{self, Operand, Projection},
    packing::{Packing, PackingBuffers, pack},
    rows,
};

use crate::{
    check,
    layout::{
        aligned_rows, allocate, contiguous, dense_rows, dense_weights, empty_like, write_rows,
    },
};

/// The gradients of [`grouped_matmul_nt`].
#[derive(Clone, Debug)]
pub struct GroupedMatmulGradients {
    /// `[M,K]`, with zeros for padding rows.
    pub input: Tensor,
    /// `[G,N,K]`, exactly 0 for a group with no rows.
    pub weights: Tensor,
}

/// Row m of `input [M,K]` times the transpose of `weights[groups[m]]`, from `weights [G,N,K]`.
///
/// `groups` is u32 `[M]`, in any order. `u32::MAX`, like any other value from G on, marks a padding
/// row, which gives zeros. G is at most [`MAX_EXPERTS`](crate::MAX_EXPERTS).
///
/// ```
/// use moeloom_ops::{Device, Tensor, grouped_matmul_nt};
///
/// let device = Device::auto();
/// let input = Tensor::from_slice(&[1f32, 2., 3., 4.], &[2, 2], &device)?;
/// let weights = Tensor::from_slice(&[1f32, 1., 1., -1.], &[2, 1, 2], &device)?;
/// let groups = Tensor::from_slice(&[1u32, 0], &[2], &device)?;
/// assert_eq!(grouped_matmul_nt(&input, &weights, &groups)?.to_vec::<f32>()?, [-1., 7.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn grouped_matmul_nt(input: &Tensor, weights: &Tensor, groups: &Tensor) -> Result<Tensor> {
    let (shape, device) = (check_product(input, weights, groups)?, input.device());
    let bytes = grouped_matmul_nt_workspace_bytes(shape[0], weights.shape()[0], device)?;
    let output = empty_like(input, &shape)?;
    grouped_matmul_nt_into(input, weights, groups, &output, &mut Workspace::new(bytes, device)?)?;
    Ok(output)
}

/// The workspace that [`grouped_matmul_nt_into`] needs for up to `rows` rows in `groups` groups.
pub fn grouped_matmul_nt_workspace_bytes(
    rows: usize,
    groups: usize,
    device: &Device,
) -> Result<usize> {
    Workspace::measure(device, |carver| PackingBuffers::carve(carver, rows, 1, groups))
}

/// Like [`grouped_matmul_nt`], into `output [M,N]`.
pub fn grouped_matmul_nt_into(
    input: &Tensor,
    weights: &Tensor,
    groups: &Tensor,
    output: &Tensor,
    workspace: &mut Workspace,
) -> Result<()> {
    let shape = check_product(input, weights, groups)?;
    check::like("output", output, input, &shape)?;
    let mut carver = workspace.carver(input.device())?;
    let buffers = PackingBuffers::carve(&mut carver, shape[0], 1, weights.shape()[0])?;
    let packing = sort_rows(groups, buffers)?;
    write_rows(output, |output| {
        multiply(&packing, Operand::by_token(&dense_rows(input)?), weights, output)
    })
}

/// The gradients of [`grouped_matmul_nt`], given `grad [M,N]`.
pub fn grouped_matmul_nt_backward(
    input: &Tensor,
    weights: &Tensor,
    groups: &Tensor,
    grad: &Tensor,
) -> Result<GroupedMatmulGradients> {
    let shape = check_product(input, weights, groups)?;
    check::like("grad", grad, input, &shape)?;
    let (buffers, packed_grad) = allocate(input.device(), |carver: &mut Carver<'_>| {
        let buffers = PackingBuffers::carve(carver, shape[0], 1, weights.shape()[0])?;
        Ok((buffers, aligned_rows(carver, shape, input.dtype())?))
    })?;
    let gradients = GroupedMatmulGradients {
        input: empty_like(input, input.shape())?,
        weights: empty_like(input, weights.shape())?,
    };
    let packing = sort_rows(groups, buffers)?;
    rows::gather(&packing, &dense_rows(grad)?, &packed_grad)?;
    let packed_grad = Operand::in_order(&packed_grad);
    multiply(&packing, packed_grad, &weights.transpose(1, 2)?, &gradients.input)?;
    gemm::weight_gradient(gemm::WeightGradient {
        packing: Some(&packing),
        left: packed_grad,
        right: Operand::by_token(&dense_rows(input)?),
        output: &gradients.weights,
        accumulate: false,
        scratch: None,
    })?;
    Ok(gradients)
}

/// Returns `[M,N]`.
fn check_product(input: &Tensor, weights: &Tensor, groups: &Tensor) -> Result<[usize; 2]> {
    let [rows, depth] = check::float("input", input)?;
    let [count, features, _] = weights.dims("weights")?;
    check::like("weights", weights, input, &[count, features, depth])?;
    check::exactly("groups", groups, input.device(), DType::U32, &[rows])?;
    Ok([rows, features])
}

/// Treats each row as a token with one slot.
fn sort_rows(groups: &Tensor, buffers: PackingBuffers) -> Result<Packing> {
    pack(&contiguous(groups)?.unsqueeze(1)?, buffers)
}

/// Writes the product in the rows' original order.
fn multiply(
    packing: &Packing,
    input: Operand<'_>,
    weights: &Tensor,
    output: &Tensor,
) -> Result<()> {
    gemm::project(Projection {
        packing: Some(packing),
        input,
        weights: (&dense_weights(weights)?).into(),
        transposed: false,
        more_weights: None,
        output,
        output_by_slot: true,
    })?;
    rows::zero_padding(packing, true, output)
}
