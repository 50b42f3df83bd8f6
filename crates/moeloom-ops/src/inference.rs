//! The whole layer's forward pass, when nothing needs to be saved.

use moeloom_core::{Carver, DType, Result, Tensor, Workspace};

use crate::{
    Router, SwiGluExperts, check,
    experts::RoutedScratch,
    layout::{aligned_rows, dense_rows, empty_like},
};

/// Routes `tokens [T,H]` through `router` and `experts`, giving `[T,H]`.
///
/// A token's output has the same bits alone, in any batch, and in the training forward pass.
pub fn moe_forward(router: &Router, experts: &SwiGluExperts, tokens: &Tensor) -> Result<Tensor> {
    let bytes = moe_workspace_bytes(router, experts, experts.check_tokens(tokens)?)?;
    let mut workspace = Workspace::new(bytes, tokens.device())?;
    let output = empty_like(tokens, tokens.shape())?;
    moe_forward_into(router, experts, tokens, &output, &mut workspace).map(|()| output)
}

/// The workspace that [`moe_forward_into`] needs for up to `tokens` tokens.
///
/// It is an error if `router` and `experts` do not fit each other.
pub fn moe_workspace_bytes(
    router: &Router,
    experts: &SwiGluExperts,
    tokens: usize,
) -> Result<usize> {
    Workspace::measure(experts.device(), |carver| carve(carver, router, experts, tokens))
}

/// Like [`moe_forward`], into `output [T,H]`.
pub fn moe_forward_into(
    router: &Router,
    experts: &SwiGluExperts,
    tokens: &Tensor,
    output: &Tensor,
    workspace: &mut Workspace,
) -> Result<()> {
    let count = experts.check_tokens(tokens)?;
    check::like("output", output, tokens, tokens.shape())?;
    let (logits, scratch) = carve(&mut workspace.carver(tokens.device())?, router, experts, count)?;
    let tokens = &dense_rows(tokens)?;
    router.write_logits(tokens, &logits)?;
    scratch.route_and_run(&logits, router.routing(), experts, tokens, output)
}

/// Checks that the router fits the experts, and lays out the logits and the experts' scratch.
fn carve(
    carver: &mut Carver<'_>,
    router: &Router,
    experts: &SwiGluExperts,
    tokens: usize,
) -> Result<(Tensor, RoutedScratch)> {
    router.check_fits(experts)?;
    let scratch = RoutedScratch::carve(carver, experts, tokens, router.routing().top_k())?;
    Ok((aligned_rows(carver, [tokens, experts.count()], DType::F32)?, scratch))
}
