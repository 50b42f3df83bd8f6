//! Cuts a grouped product into tasks. No cut changes the bits of a sum.

use std::{cmp::Reverse, ops::Range};

use super::{
    block::{Arithmetic, LEADING_ROWS, TRANSPOSED_ROWS},
    pack::PANEL,
};
use crate::cpu::parallel::share;

/// The packed right side of a task fills about half of a second-level cache: this many columns
/// at a whole block of depth, and more at less.
const COLUMNS: usize = 256;
const MOST_COLUMNS: usize = 1024;
const MOST_ROWS: usize = 1056;
/// Enough that the last to finish keeps the others waiting only briefly.
const TASKS_PER_THREAD: usize = 8;
/// Each task starts with cold caches and a message between cores, so none should cost less.
const SMALLEST_TASK: usize = 1 << 24;
/// Multiply-adds that take about as long as a sleeping thread takes to wake.
const WORTH_A_THREAD: usize = 1 << 22;
/// Packing a right side costs about as much as multiplying it by this many rows.
const PACKING_ROWS: usize = 16;

/// Some of the output of one group.
#[derive(Clone)]
pub(super) struct Task {
    pub group: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
}

impl Task {
    fn cost(&self) -> usize {
        ((self.rows.len() + PACKING_ROWS) * self.columns.len())
            .saturating_mul(self.depth.len() + PANEL)
    }
}

/// What a kernel asks of its tasks.
#[derive(Clone, Copy)]
pub(super) struct Cuts {
    /// How many right sides there are.
    pub sides: usize,
    /// Whether their lines run along the depth.
    pub along_depth: bool,
    pub most_rows: usize,
    /// For each side, and a multiple of [`PANEL`].
    pub most_columns: usize,
}

impl Cuts {
    /// For right sides that are read in place.
    pub(super) fn new(sides: usize, along_depth: bool) -> Self {
        Self { sides, along_depth, most_rows: MOST_ROWS, most_columns: MOST_COLUMNS / sides }
    }
}

/// Calls `run` on tasks that cover each of `wholes` once. Their columns start on a [`PANEL`].
pub(super) fn for_each_task(
    arithmetic: Arithmetic,
    Cuts { sides, along_depth, most_rows, most_columns }: Cuts,
    wholes: impl Iterator<Item = Task>,
    run: &(dyn Fn(Task) + Sync),
) {
    let mut wholes: Vec<Task> =
        wholes.filter(|task| !task.rows.is_empty() && !task.columns.is_empty()).collect();
    let cost = wholes.iter().map(Task::cost).fold(0, usize::saturating_add);
    let threads = (cost / WORTH_A_THREAD * sides).clamp(1, rayon::current_num_threads());
    let per_thread = (cost / SMALLEST_TASK * sides / threads).clamp(1, TASKS_PER_THREAD);
    let task_cost = if threads == 1 { usize::MAX } else { cost.div_ceil(threads * per_thread) };

    // The longest go first, so that the short ones fill the gaps at the end.
    wholes.sort_by_key(|task| Reverse(task.cost()));
    let mut tasks = Vec::new();
    for whole in &wholes {
        let depth = whole.depth.len().clamp(1, arithmetic.block_depth());
        let keeps_nothing = along_depth && whole.rows.len() <= LEADING_ROWS;
        let cached =
            if keeps_nothing { usize::MAX } else { COLUMNS * arithmetic.block_depth() / depth };
        let fitting = (cached / sides).min(most_columns) / PANEL * PANEL;
        let panels = whole.columns.len().div_ceil(PANEL);
        let wanted = whole.cost().div_ceil(task_cost);
        // Cutting columns repacks the left side and cutting rows the right, so the smaller is repacked.
        let least_down = whole.rows.len().div_ceil(most_rows);
        let balanced = (wanted * whole.columns.len() / whole.rows.len()).isqrt();
        let across = balanced
            .min(wanted.div_ceil(least_down))
            .max(whole.columns.len().div_ceil(fitting))
            .min(panels);
        let down = wanted.div_ceil(across).max(least_down);
        for rows in pieces(&whole.rows, down, TRANSPOSED_ROWS) {
            let cuts = pieces(&whole.columns, across, PANEL);
            tasks.extend(cuts.map(|columns| Task { rows: rows.clone(), columns, ..whole.clone() }));
        }
    }

    share(threads, tasks.len(), &|index| run(tasks[index].clone()));
}

/// At most `count` ranges that cover `whole`. All but the last are one multiple of `unit` long.
fn pieces(whole: &Range<usize>, count: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let length = whole.len().div_ceil(count).next_multiple_of(unit);
    whole.clone().step_by(length).map(move |start| start..whole.end.min(start + length))
}
