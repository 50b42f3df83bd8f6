//! The whole layer's forward pass, when nothing needs to be saved.

use moeloom_core::{Carver, DType, Result, Tensor, Workspace};

use crate::{
    Router, RoutingOptions, SharedExpert, SwiGluExperts, check,
    experts::RoutedScratch,
    layout::{aligned_rows, dense_rows, empty_like},
    scale_add_into,
};

/// A layer's parts, borrowed for forward passes that save nothing.
///
/// A token's output has the same bits alone, in any batch, and in the training forward pass.
#[derive(Clone, Copy, Debug)]
pub struct Inference<'a> {
    /// The router.
    pub router: &'a Router,
    /// The experts that it chooses from.
    pub experts: &'a SwiGluExperts,
    /// An expert whose output is added to theirs.
    pub shared: Option<&'a SharedExpert>,
}

/// The scratch of one stack of experts and its router. With no router, the stack has one expert.
struct Branch<'a> {
    router: Option<&'a Router>,
    experts: &'a SwiGluExperts,
    logits: Tensor,
    scratch: RoutedScratch,
}

impl<'a> Branch<'a> {
    fn carve(
        carver: &mut Carver<'_>,
        router: Option<&'a Router>,
        experts: &'a SwiGluExperts,
        tokens: usize,
    ) -> Result<Self> {
        let top_k = router.map_or(1, |router| router.routing().top_k());
        let scratch = RoutedScratch::carve(carver, experts, tokens, top_k)?;
        let logits = match router {
            Some(_) => aligned_rows(carver, [tokens, experts.count()], DType::F32)?,
            None => carver.take(&[tokens, 1], DType::F32)?,
        };
        Ok(Self { router, experts, logits, scratch })
    }

    fn run(self, tokens: &Tensor, output: &Tensor) -> Result<()> {
        let only_expert = RoutingOptions::ONLY_EXPERT.into();
        let routing = match self.router {
            Some(router) => router.write_logits(tokens, &self.logits).map(|()| router.routing())?,
            None => self.logits.fill_bytes(0).map(|()| &only_expert)?,
        };
        self.scratch.route_and_run(&self.logits, routing, self.experts, tokens, output)
    }
}

impl<'a> Inference<'a> {
    /// The output `[T,H]` for `tokens [T,H]`.
    pub fn forward(self, tokens: &Tensor) -> Result<Tensor> {
        let bytes = self.workspace_bytes(self.experts.check_tokens(tokens)?)?;
        let mut workspace = Workspace::new(bytes, tokens.device())?;
        let output = empty_like(tokens, tokens.shape())?;
        self.forward_into(tokens, &output, &mut workspace).map(|()| output)
    }

    /// The workspace that [`forward_into`](Self::forward_into) needs for up to `tokens` tokens.
    ///
    /// It is an error if the parts do not fit each other.
    pub fn workspace_bytes(self, tokens: usize) -> Result<usize> {
        Workspace::measure(self.experts.device(), |carver| self.carve(carver, tokens))
    }

    /// Like [`forward`](Self::forward), into `output [T,H]`.
    pub fn forward_into(
        self,
        tokens: &Tensor,
        output: &Tensor,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let count = self.experts.check_tokens(tokens)?;
        check::like("output", output, tokens, tokens.shape())?;
        let (routed, shared) = self.carve(&mut workspace.carver(tokens.device())?, count)?;
        let tokens = &dense_rows(tokens)?;
        let Some((shared, addend)) = shared else { return routed.run(tokens, output) };
        shared.run(tokens, &addend)?;
        routed.run(tokens, output)?;
        scale_add_into(output, 1.0, Some(&addend), output)
    }

    /// Checks that the parts fit, and lays out their scratch and the shared expert's output.
    fn carve(
        self,
        carver: &mut Carver<'_>,
        tokens: usize,
    ) -> Result<(Branch<'a>, Option<(Branch<'a>, Tensor)>)> {
        self.router.check_fits(self.experts)?;
        let routed = Branch::carve(carver, Some(self.router), self.experts, tokens)?;
        let Some(shared) = self.shared else { return Ok((routed, None)) };
        shared.check_fits(self.experts)?;
        let output = carver.take(&[tokens, self.experts.hidden()], self.experts.dtype())?;
        Ok((routed, Some((Branch::carve(carver, shared.gate(), shared.expert(), tokens)?, output))))
    }
}
