//! Rows of a table, by index.

use moeloom_core::{Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output},
    parallel::for_each_row,
};
use crate::indexed::Direction;

pub(crate) fn move_rows(
    tuning: Tuning,
    direction: Direction,
    table: &Tensor,
    indices: &Tensor,
    rows: &Tensor,
) -> Result<()> {
    let ([table_rows, width], bytes) = (table.dims("table")?, indices.host_bytes()?);
    let index = |row: usize| {
        Some(u32::from_ne_bytes(bytes.as_chunks().0[row]) as usize)
            .filter(|&index| index < table_rows)
    };
    if direction == Direction::Take {
        let table = Input::new(table)?;
        for_each_row([Output::new(rows)?], width, 0, |row, [mut line], _| match index(row) {
            Some(index) => line.copy_from(table.row(index)),
            None => line.store(Isa::new(tuning), &vec![f32::NAN; width]),
        });
        return Ok(());
    }
    let (table, rows) = (Output::new(table)?, Input::new(rows)?);
    for (row, index) in (0..indices.elements()).filter_map(|row| Some((row, index(row)?))) {
        // SAFETY: indices may repeat, so one thread writes the rows, one at a time.
        unsafe { table.part(index, 0, width) }.copy_from(rows.row(row));
    }
    Ok(())
}

pub(crate) fn increment(_: Tuning, counters: &Tensor) -> Result<()> {
    for counter in counters.host_bytes_mut()?.as_chunks_mut().0 {
        *counter = u32::from_ne_bytes(*counter).wrapping_add(1).to_ne_bytes();
    }
    Ok(())
}
