//! Embeddings and caches, whose indices stay on the device so that one graph serves every step.

use moeloom_core::{Result, Tensor};
pub use moeloom_kernels::indexed::increment;
use moeloom_kernels::indexed::{Direction, move_rows};

use crate::{
    check,
    layout::{dense_rows, empty_like},
    row_maps::{read_parameters, update_through},
};

/// The rows of `table [S,W]` at the i32 or u32 `indices [T]`. An index out of range gives NaN.
///
/// ```
/// use moeloom_ops::{Device, Tensor, put_rows, take_rows};
///
/// let device = Device::auto();
/// let table = Tensor::from_slice(&[10f32, 11., 12.], &[3, 1], &device)?;
/// let index = |index: u32| Tensor::from_slice(&[index], &[1], &device);
/// put_rows(&table, &index(0)?, &take_rows(&table, &index(2)?)?)?;
/// assert_eq!(table.to_vec::<f32>()?, [12., 11., 12.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn take_rows(table: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let ([_, width], [count]) = (check::float("table", table)?, indices.dims("indices")?);
    let (rows, indices) =
        (empty_like(table, &[count, width])?, read_parameters("indices", indices, table)?);
    move_rows(Direction::Take, &dense_rows(table)?, &indices, &rows).map(|()| rows)
}

/// Writes `rows [T,W]` into `table [S,W]` at the distinct `indices [T]`, skipping any out of range.
pub fn put_rows(table: &Tensor, indices: &Tensor, rows: &Tensor) -> Result<()> {
    check::on_device("rows", rows, table.device())?;
    let (rows, indices) = (dense_rows(rows)?, read_parameters("indices", indices, table)?);
    update_through(table, &dense_rows(table)?, |table| {
        move_rows(Direction::Put, table, &indices, &rows)
    })
}
