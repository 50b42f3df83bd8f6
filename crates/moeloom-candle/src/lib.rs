//! moeloom's mixture-of-experts layer as a differentiable candle module.
//!
//! It reads candle's tensors in place and writes its results to candle's memory. Shapes are written
//! with T tokens, H hidden width, I expert width, E experts and k experts for each token.
//!
//! ```
//! use candle_core::{Device, Module, Tensor, Var};
//! use moeloom_candle::Moe;
//!
//! let weight = |shape: &[usize]| Var::randn(0f32, 0.1, shape, &Device::Cpu).map(Var::into_inner);
//! // 8 experts of width 32 on tokens of width 64; each token takes 2.
//! let layer = Moe::new(weight(&[8, 64])?, weight(&[8, 2 * 32, 64])?, weight(&[8, 64, 32])?, 2);
//!
//! let output = layer.forward(&Tensor::randn(0f32, 1., (4, 25, 64), &Device::Cpu)?)?;
//! let gradients = output.sqr()?.mean_all()?.backward()?;
//! assert_eq!(gradients.get(&layer.down).unwrap().dims(), [8, 64, 32]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod call;
mod chain;
#[cfg(feature = "cuda")]
mod cuda;
mod module;
mod passes;

pub use module::{Moe, SharedExpert, SigmoidRouting};
pub use moeloom_autograd::{Activation, GroupScore};
