//! Several matrices that read the same tokens, applied in as few products as their formats allow.

use moeloom_ops::{Tensor, Weights, linear_into};

use crate::{
    Result,
    loader::{Loader, divides_at},
};

/// Matrices whose outputs stand side by side.
pub(super) struct Projection {
    runs: Vec<Weights>,
}

fn rows(parts: &[Weights]) -> usize {
    parts.iter().map(|part| part.shape()[0]).sum()
}

impl Projection {
    /// Joins each run of neighbours in `parts` that are stored alike.
    pub(super) fn load(loader: &mut Loader<'_>, parts: &[Weights]) -> Result<Self> {
        let joins = |first: &Weights, second: &Weights| {
            first.format() == second.format() && divides_at(first, first.shape()[0])
        };
        let runs =
            parts.chunk_by(joins).map(|run| loader.joined(run, &[rows(run), run[0].shape()[1]]));
        Ok(Self { runs: runs.collect::<Result<_>>()? })
    }

    /// The columns of the output.
    pub(super) fn width(&self) -> usize {
        rows(&self.runs)
    }

    pub(super) fn apply(&self, x: &Tensor) -> moeloom_ops::Result<Tensor> {
        let output = Tensor::empty(&[x.shape()[0], self.width()], x.dtype(), x.device())?;
        self.apply_into(x, &output).map(|()| output)
    }

    pub(super) fn apply_into(&self, x: &Tensor, output: &Tensor) -> moeloom_ops::Result<()> {
        let mut columns = super::Columns::new(output);
        self.runs.iter().try_for_each(|run| linear_into(x, run, &columns.take(run.shape()[0])?))
    }
}
