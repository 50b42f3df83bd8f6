//! Checkpoint readers for moeloom.
//!
//! ```no_run
//! use moeloom_core::{DType, Device};
//! use moeloom_models::Checkpoint;
//!
//! let mut checkpoint = Checkpoint::open("granite-3.1-1b-a400m-instruct")?;
//! let weights = checkpoint.moe_weights(12, DType::BF16, &Device::auto())?;
//! assert_eq!(weights.gate_up.shape()[..], [32, 1024, 1024]);
//! # Ok::<(), moeloom_models::Error>(())
//! ```

mod checkpoint;
mod config;
mod error;
mod moe_weights;
mod tensor_file;

pub use checkpoint::{Checkpoint, Files};
pub use config::MoeConfig;
pub use error::{Error, Result};
pub use moe_weights::MoeWeights;
pub use tensor_file::{TensorFile, write_tensors};
