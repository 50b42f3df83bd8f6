//! The layer's weights and options.

use candle_core::{Module, Result, Tensor};
use moeloom_autograd::{Activation, GroupScore};

/// A router and its experts, in f32, f16 or bf16. Its [`Module::forward`] takes `[.., H]`.
///
/// Every tensor that candle tracks gets a gradient, and the others cost no work for one. Options are
/// set as in `Moe { renormalize: false, ..Moe::new(router, gate_up, down, 8) }`.
#[derive(Clone, Debug)]
pub struct Moe {
    /// `[E,H]`.
    pub router: Tensor,
    /// `[E,2I,H]`, or `[E,I,H]` for an activation with no gate. It may be a transposed view.
    pub gate_up: Tensor,
    /// `[E,H,I]`. It may be a transposed view.
    pub down: Tensor,
    /// Experts for each token.
    pub top_k: usize,
    /// Divides a token's routing weights by their sum.
    pub renormalize: bool,
    /// Routes by sigmoids in place of a softmax.
    pub sigmoid: Option<SigmoidRouting>,
    /// What an expert computes between its two products.
    pub activation: Activation,
    /// Whether gate rows are at the even places of `gate_up`, and not first.
    pub interleaved: bool,
    /// `[E,2I]`, in the order of the rows of `gate_up`.
    pub gate_up_bias: Option<Tensor>,
    /// `[E,H]`.
    pub down_bias: Option<Tensor>,
    /// An expert whose output is added to every token's.
    pub shared: Option<SharedExpert>,
}

/// Routing by `sigmoid(logit)`, as in DeepSeek-V3. The default has one group, no bias and scale 1.
#[derive(Clone, Debug)]
pub struct SigmoidRouting {
    /// f32 `[E]`, added to the scores for the choice but not for the weights. It has no gradient.
    pub bias: Option<Tensor>,
    /// Multiplies the weights last.
    pub scale: f32,
    /// The number of equal groups of neighbouring experts.
    pub groups: usize,
    /// How many groups a token may use.
    pub top_groups: usize,
    /// How groups are ranked.
    pub group_score: GroupScore,
}

impl Default for SigmoidRouting {
    fn default() -> Self {
        Self { bias: None, scale: 1.0, groups: 1, top_groups: 1, group_score: GroupScore::BestTwo }
    }
}

/// An expert of any width S, with the activation and the row order of the routed ones.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    /// `[2S,H]`.
    pub gate_up: Tensor,
    /// `[H,S]`.
    pub down: Tensor,
    /// `[1,H]`. The sigmoid of a token's product with it multiplies the expert's output.
    pub gate: Option<Tensor>,
}

impl Moe {
    /// SwiGLU experts under a renormalised softmax. Each forward pass checks the tensors.
    pub fn new(router: Tensor, gate_up: Tensor, down: Tensor, top_k: usize) -> Self {
        Self {
            router,
            gate_up,
            down,
            top_k,
            renormalize: true,
            sigmoid: None,
            activation: Activation::SwiGlu,
            interleaved: false,
            gate_up_bias: None,
            down_bias: None,
            shared: None,
        }
    }
}

impl Module for Moe {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        match tokens.dims() {
            [] | [_, _] => self.forward_rows(tokens),
            [leading @ .., width] => {
                let rows = tokens.reshape((leading.iter().product::<usize>(), *width))?;
                self.forward_rows(&rows)?.reshape(tokens.shape())
            }
        }
    }
}
