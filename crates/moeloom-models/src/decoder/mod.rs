//! One decoder for every supported architecture, made of parts.

mod attention;
mod config;
mod delta;
mod feed_forward;
mod memory;
mod model;
mod projection;
mod seeded;
mod seeded_blocks;
mod sequence;

pub use config::ModelConfig;
pub use model::Model;
pub use seeded_blocks::SeededBlocks;
pub use sequence::Sequence;

use moeloom_ops::{Result, Tensor};

/// Where the tokens of one pass through the layers stand in their sequence.
struct Pass<'a> {
    /// u32 `[T]`.
    positions: &'a Tensor,
    /// How many positions of a cache attention is shown.
    visible: usize,
    /// How many of those are filled, if not all. It is read on the device, so a graph can be reused.
    length: Option<&'a Tensor>,
    /// If present, it collects each layer's expert ids.
    chosen_experts: Option<&'a mut Vec<Tensor>>,
}

/// Cuts the columns of a fused projection `[T,N]` into consecutive views.
struct Columns<'a> {
    matrix: &'a Tensor,
    used: usize,
}

impl<'a> Columns<'a> {
    fn new(matrix: &'a Tensor) -> Self {
        Self { matrix, used: 0 }
    }

    fn take(&mut self, count: usize) -> Result<Tensor> {
        self.used += count;
        self.matrix.narrow(1, self.used - count, count)
    }

    /// The next columns, as `[T,heads,width]`.
    fn take_heads(&mut self, heads: usize, width: usize) -> Result<Tensor> {
        let columns = self.take(heads * width)?;
        columns.as_strided(
            &[columns.shape()[0], heads, width],
            &[columns.strides()[0], width, 1],
            0,
        )
    }
}

/// `[T,heads,width]` with no gaps between its heads, as `[T, heads·width]`.
fn merge_heads(heads: &Tensor) -> Result<Tensor> {
    let [tokens, count, width] = heads.dims("heads")?;
    heads.as_strided(&[tokens, count * width], &[heads.strides()[0], 1], 0)
}
