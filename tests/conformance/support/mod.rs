//! What the tests share: backends, seeded inputs, awkward layouts and comparisons.

#[macro_use]
mod backends;
mod compare;
mod layer_case;
mod quantized;
mod random;
mod views;

pub use backends::*;
pub use compare::*;
pub use layer_case::*;
pub use moeloom_autograd::{DType::*, *};
pub use moeloom_reference as reference;
pub use quantized::*;
pub use random::*;
pub use views::*;
