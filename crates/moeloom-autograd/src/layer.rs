//! The layer and its forward passes.

use moeloom_ops::{
    Result, Router, RouterTape, Routing, SwiGluExperts, Tensor, Workspace, moe_forward,
    moe_forward_into, moe_workspace_bytes,
};

use crate::{MoeTape, SavedForward};

/// A router and its experts. It shares its weights, so updates in place take effect.
#[derive(Clone, Debug)]
pub struct MoeLayer {
    router: Router,
    experts: SwiGluExperts,
}

impl MoeLayer {
    /// A layer from the router's weight `[E,H]`, the experts, and either kind of routing options.
    pub fn new(
        router: Tensor,
        experts: SwiGluExperts,
        routing: impl Into<Routing>,
    ) -> Result<Self> {
        let router = Router::new(router, routing)?;
        router.check_fits(&experts).map(|()| Self { router, experts })
    }

    /// The router.
    pub fn router(&self) -> &Router {
        &self.router
    }

    /// The experts.
    pub fn experts(&self) -> &SwiGluExperts {
        &self.experts
    }

    /// The output `[T,H]` for `tokens [T,H]`, with the bits of [`forward`](Self::forward).
    pub fn infer(&self, tokens: &Tensor) -> Result<Tensor> {
        moe_forward(&self.router, &self.experts, tokens)
    }

    /// Like [`infer`](Self::infer), into `output` and allocating nothing.
    pub fn infer_into(
        &self,
        tokens: &Tensor,
        output: &Tensor,
        workspace: &mut Workspace,
    ) -> Result<()> {
        moe_forward_into(&self.router, &self.experts, tokens, output, workspace)
    }

    /// The workspace that [`infer_into`](Self::infer_into) needs for up to `tokens` tokens.
    pub fn workspace_bytes(&self, tokens: usize) -> Result<usize> {
        moe_workspace_bytes(&self.router, &self.experts, tokens)
    }

    /// The output `[T,H]` for `tokens [T,H]`, and the tape for its backward pass.
    ///
    /// The tape shares `tokens` and the weights, which must not change before that pass.
    pub fn forward(&self, tokens: &Tensor) -> Result<(Tensor, MoeTape)> {
        self.finish_forward(tokens, self.router.forward_training(tokens)?)
    }

    /// Like [`forward`](Self::forward), replaying recorded `ids [T,k]` with the live router's weights.
    pub fn forward_with_ids(&self, tokens: &Tensor, ids: &Tensor) -> Result<(Tensor, MoeTape)> {
        self.finish_forward(tokens, self.router.replay_training(tokens, ids)?)
    }

    /// The tape of an earlier forward pass over `tokens`, from [`MoeTape::saved`].
    pub fn restore_tape(&self, tokens: &Tensor, saved: &SavedForward) -> Result<MoeTape> {
        let router = self.router.restore_tape(tokens, &saved.logits, &saved.ids)?;
        let experts =
            self.experts.restore_tape(tokens, router.routing(), &saved.pre_activations)?;
        Ok(MoeTape { router, experts })
    }

    fn finish_forward(&self, tokens: &Tensor, router: RouterTape) -> Result<(Tensor, MoeTape)> {
        let (output, experts) = self.experts.forward_training(tokens, router.routing())?;
        Ok((output, MoeTape { router, experts }))
    }
}
