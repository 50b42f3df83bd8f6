//! A differentiable mixture-of-experts layer for CPUs and NVIDIA GPUs.
//!
//! [`MoeLayer::forward`] gives the output and a [`MoeTape`], whose backward pass gives the gradients
//! of the tokens and of all three weights. To stack layers, pass one tape's gradient of the tokens
//! to the tape before it. Everything in `moeloom-ops` is re-exported.
//!
//! ```
//! use moeloom_autograd::{DType, Device, MoeLayer, RoutingOptions, SwiGluExperts, Tensor};
//!
//! let device = Device::auto();
//! let wave = |shape: &[usize]| {
//!     let values: Vec<f32> = (0..shape.iter().product()).map(|i| (i as f32).sin() / 4.).collect();
//!     Tensor::from_f32(&values, shape, DType::BF16, &device)
//! };
//! // 8 experts of width 32 on tokens of width 64; each token takes 2.
//! let experts = SwiGluExperts::from_fused(wave(&[8, 2 * 32, 64])?, wave(&[8, 64, 32])?)?;
//! let routing = RoutingOptions { top_k: 2, renormalize: true };
//! let layer = MoeLayer::new(wave(&[8, 64])?, experts, routing)?;
//!
//! let tokens = wave(&[100, 64])?;
//! let (output, tape) = layer.forward(&tokens)?;
//! let gradients = tape.backward(&output)?;
//! assert_eq!(gradients.gate_up.shape()[..], [8, 64, 64]);
//!
//! // One token decoded alone has the bits that it had in the training batch.
//! let alone = layer.infer(&tokens.narrow(0, 7, 1)?)?;
//! assert_eq!(alone.to_bytes()?, output.narrow(0, 7, 1)?.to_bytes()?);
//! # Ok::<(), moeloom_autograd::Error>(())
//! ```

mod layer;
mod tape;

pub use layer::MoeLayer;
pub use moeloom_ops::*;
pub use tape::{GradientRequest, MoeGradients, MoeTape, SavedForward};
