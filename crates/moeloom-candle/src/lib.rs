//! moeloom's mixture-of-experts layer as a differentiable candle module.
//!
//! It reads candle's tensors in place and writes its results to candle's memory. Shapes are written
//! with T tokens, H hidden width, I expert width, E experts and k experts for each token.
//! [`Moe`] has the options.

mod call;
mod chain;
#[cfg(feature = "cuda")]
mod cuda;
mod module;
mod passes;

pub use module::{Moe, SharedExpert, SigmoidRouting};
pub use moeloom_autograd::{Activation, GroupScore};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;
