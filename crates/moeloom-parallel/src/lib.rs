//! Expert parallelism: a mixture-of-experts layer whose experts are spread over ranks.
//!
//! Each rank has its own tokens, a copy of the router, and a share of the experts. A token travels
//! as one [record](records) to each rank that holds one of its experts, over a [`Transport`]:
//! [`Fifo`] channels between the threads of one process, or a [`Collective`] such as NCCL between
//! processes.
//!
//! ```
//! use moeloom_autograd::{DType, Device, Result, RoutingOptions, SwiGluExperts, Tensor};
//! use moeloom_parallel::{Fifo, FifoOptions, ParallelMoeLayer, Transport};
//!
//! fn run_rank(mut transport: Fifo) -> Result<Tensor> {
//!     let device = transport.device().clone();
//!     let halves = |shape: &[usize]| {
//!         Tensor::from_f32(&vec![0.5; shape.iter().product()], shape, DType::F32, &device)
//!     };
//!     // Each of the two ranks holds 2 of the 4 experts, and can receive both ranks' 3 tokens.
//!     let experts = SwiGluExperts::from_fused(halves(&[2, 16, 8])?, halves(&[2, 8, 8])?)?;
//!     let routing = RoutingOptions { top_k: 3, renormalize: true };
//!     let layer = ParallelMoeLayer::new(halves(&[4, 8])?, experts, routing, &transport, 6)?;
//!     let (output, tape) = layer.forward(&mut transport, &halves(&[3, 8])?)?;
//!     Ok(tape.backward(&mut transport, &output)?.down)
//! }
//!
//! let group = Fifo::group(&[Device::cpu(), Device::cpu()], FifoOptions::default())?;
//! let ranks: Vec<_> = group.into_iter().map(|rank| std::thread::spawn(|| run_rank(rank))).collect();
//! for rank in ranks {
//!     assert_eq!(rank.join().unwrap()?.shape()[..], [2, 8, 8]);
//! }
//! # Ok::<(), moeloom_autograd::Error>(())
//! ```

mod collective;
mod experts;
mod fifo;
mod launcher;
mod layer;
#[cfg(feature = "cuda")]
mod nccl;
mod transport;
mod trip;

/// Token records: a token's slots, scales and payload fields, packed to travel as one.
pub mod records {
    pub use moeloom_kernels::records::{
        FieldLayout, MAX_FIELDS, MAX_RECORD_BYTES, RecordLayout, RecordRows, Workers, loopback,
        pack, unpack,
    };
}

pub use collective::{AllToAll, Collective, Shares};
pub use experts::{ParallelExperts, ParallelExpertsTape, SavedArrivals};
pub use fifo::{Fifo, FifoOptions};
pub use launcher::Placement;
pub use layer::{ParallelMoeLayer, ParallelTape};
pub use moeloom_kernels::{records::Exchange, sharding::Sharding};
#[cfg(feature = "cuda")]
pub use nccl::Nccl;
pub use transport::Transport;
