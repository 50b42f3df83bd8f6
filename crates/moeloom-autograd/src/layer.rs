//! The layer and its forward passes.

use moeloom_ops::{
    Error, Inference, Result, Router, RouterTape, Routing, SharedExpert, SwiGluExperts, Tensor,
    Workspace, scale_add_into,
};

use crate::{MoeTape, SavedForward};

/// A router and its experts. It shares its weights, so updates in place take effect.
#[derive(Clone, Debug)]
pub struct MoeLayer {
    router: Router,
    experts: SwiGluExperts,
    shared: Option<SharedExpert>,
}

impl MoeLayer {
    /// A layer from the router's weight `[E,H]`, the experts, and either kind of routing options.
    pub fn new(
        router: Tensor,
        experts: SwiGluExperts,
        routing: impl Into<Routing>,
    ) -> Result<Self> {
        let router = Router::new(router, routing)?;
        router.check_fits(&experts).map(|()| Self { router, experts, shared: None })
    }

    /// The same layer, with the output of `shared` added to that of the chosen experts.
    pub fn with_shared_expert(self, shared: SharedExpert) -> Result<Self> {
        shared.check_fits(&self.experts).map(|()| Self { shared: Some(shared), ..self })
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
        self.parts().forward(tokens)
    }

    /// Like [`infer`](Self::infer), into `output` and allocating nothing.
    pub fn infer_into(
        &self,
        tokens: &Tensor,
        output: &Tensor,
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.parts().forward_into(tokens, output, workspace)
    }

    /// The workspace that [`infer_into`](Self::infer_into) needs for up to `tokens` tokens.
    pub fn workspace_bytes(&self, tokens: usize) -> Result<usize> {
        self.parts().workspace_bytes(tokens)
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
        let shared = match (&self.shared, &saved.shared) {
            (Some(shared), Some(saved)) => Some(shared.restore_tape(tokens, saved)?),
            (None, None) => None,
            _ => {
                return Err(Error::invalid(
                    "saved",
                    "this layer's",
                    "of a layer that differs in its shared expert",
                ));
            }
        };
        Ok(MoeTape { router, experts, shared })
    }

    fn parts(&self) -> Inference<'_> {
        Inference { router: &self.router, experts: &self.experts, shared: self.shared.as_ref() }
    }

    fn finish_forward(&self, tokens: &Tensor, router: RouterTape) -> Result<(Tensor, MoeTape)> {
        let (output, experts) = self.experts.forward_training(tokens, router.routing())?;
        let add_shared = |shared: &SharedExpert| {
            let (addend, tape) = shared.forward(tokens)?;
            scale_add_into(&output, 1.0, Some(&addend), &output).map(|()| tape)
        };
        let shared = self.shared.as_ref().map(add_shared).transpose()?;
        Ok((output, MoeTape { router, experts, shared }))
    }
}
