//! Checkpoint readers, and a decoder for granite and Qwen models that is built on `moeloom-ops`.
//!
//! ```no_run
//! use moeloom_models::{Checkpoint, Model, Sequence, Tokenizer};
//! use moeloom_ops::{DType, Device};
//!
//! let mut checkpoint = Checkpoint::open("granite-3.1-1b-a400m-instruct")?;
//! let tokenizer = Tokenizer::read(&checkpoint)?;
//! let model = Model::load(&mut checkpoint, DType::BF16, &Device::auto(), &mut |_, _| {})?;
//!
//! let mut sequence = Sequence::new(&model, 1024)?;
//! sequence.extend(&tokenizer.encode_chat("What is the capital of France?")?)?;
//! let answer: Vec<u32> = (0..8).map(|_| sequence.next_token()).collect::<Result<_, _>>()?;
//! println!("{}", tokenizer.decode(&answer)?);
//! # Ok::<(), moeloom_models::Error>(())
//! ```

mod checkpoint;
mod config;
mod decoder;
mod error;
mod expert_weights;
mod folder;
mod gguf;
mod loader;
mod moe_weights;
mod tensor_file;
mod text;

pub use checkpoint::Checkpoint;
pub use config::MoeConfig;
pub use decoder::{Model, ModelConfig, SeededBlocks, Sequence};
pub use error::{Error, Result};
pub use expert_weights::ExpertWeights;
pub use folder::Files;
pub use moe_weights::MoeWeights;
pub use tensor_file::{TensorFile, write_tensors};
pub use text::{TextStream, Tokenizer};
