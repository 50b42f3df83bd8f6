//! Threads of the rayon pool that help a caller, and wait briefly for its next call.
//!
//! A decoding step is a hundred calls that each take about as long as a sleeping thread takes to
//! wake, so a helper that slept between them would miss most of the work.

use std::{
    cell::Cell,
    hint::spin_loop,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Mutex, PoisonError, RwLock,
        atomic::{
            AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use rayon::Yield;

/// How long a helper polls for the next call, and the caller for its helpers, before they sleep.
const POLLING: Duration = Duration::from_micros(200);
/// How often a helper that calls keep busy gives way to the pool's other jobs.
const LONGEST_STAY: Duration = Duration::from_millis(20);

/// Where one calling thread meets its helpers.
#[derive(Default)]
struct Board {
    /// A helper holds it for reading while it works.
    work: RwLock<Option<&'static (dyn Fn() + Sync)>>,
    /// How many more helpers the work can use.
    vacancies: AtomicUsize,
    /// The helpers that are queued, polling or working.
    hired: AtomicUsize,
}

thread_local! {
    /// Empty during a call, so that a nested one gets a board of its own.
    static BOARD: Cell<Option<Arc<Board>>> = Cell::default();
    static TEAM: Cell<Option<Team>> = Cell::default();
}

/// Another library's threads: calls `work` on at least one of them, and on at most `threads`.
pub type Team = fn(threads: usize, work: &(dyn Fn() + Sync));

/// Runs `operators` with `team` as the helpers of this thread's CPU kernels.
///
/// A framework's threads poll between its own operators, and would take the cores of a second pool.
pub fn with_team<R>(team: Team, operators: impl FnOnce() -> R) -> R {
    let before = TEAM.replace(Some(team));
    let outcome = catch_unwind(AssertUnwindSafe(operators));
    TEAM.set(before);
    outcome.unwrap_or_else(|payload| resume_unwind(payload))
}

/// Whether this thread's helpers from an earlier call are still awake.
pub(super) fn are_awake() -> bool {
    let board = BOARD.take();
    let awake = board.as_ref().is_some_and(|board| board.hired.load(Relaxed) > 0);
    BOARD.set(board);
    awake
}

/// Runs `task` on each of `0..tasks`, taken in order by the calling thread and `threads - 1` helpers.
///
/// The caller works too, and never waits for a helper that has not started.
pub(crate) fn share(threads: usize, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let helpers = threads.min(tasks).saturating_sub(1);
    if helpers == 0 {
        return (0..tasks).for_each(task);
    }
    let (board, next, panic) =
        (BOARD.take().unwrap_or_default(), AtomicUsize::new(0), Mutex::new(None));
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let run = || indices.take_while(|&index| index < tasks).for_each(task);
        if let Err(payload) = catch_unwind(AssertUnwindSafe(run)) {
            *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    };
    // SAFETY: helpers use `work` only under the board's lock. `_posted` takes it off the board under
    // that lock, before `work` and what it borrows are dropped.
    let lent =
        unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(&work) };
    if let Some(team) = TEAM.get() {
        team(helpers + 1, &work);
    } else {
        let _posted = Posted(&board);
        board.replace(Some(lent));
        board.vacancies.store(helpers, SeqCst);
        for _ in board.hired.fetch_max(helpers, SeqCst)..helpers {
            let board = board.clone();
            rayon::spawn(move || board.help());
        }
        work();
    }
    BOARD.set(Some(board));
    if let Some(payload) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}

/// Takes the work off a board when it is dropped.
struct Posted<'a>(&'a Board);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        self.0.vacancies.store(0, Relaxed);
        self.0.replace(None);
    }
}

impl Board {
    /// Waits until no helper is working.
    fn replace(&self, work: Option<&'static (dyn Fn() + Sync)>) {
        let start = Instant::now();
        while start.elapsed() < POLLING {
            if let Ok(mut place) = self.work.try_write() {
                return *place = work;
            }
            spin_loop();
        }
        *self.work.write().unwrap_or_else(PoisonError::into_inner) = work;
    }

    fn help(&self) {
        loop {
            let is_wanted = self.stay();
            let others = self.hired.fetch_sub(1, SeqCst) - 1;
            // A call that has just counted on this helper has hired no other.
            self.try_work();
            // Returning to an idle pool would put this thread to sleep, only to be hired again.
            let goes_on = is_wanted
                && rayon::yield_now() == Some(Yield::Idle)
                && self.hired.compare_exchange(others, others + 1, SeqCst, SeqCst).is_ok();
            if !goes_on {
                return;
            }
        }
    }

    /// Works on each call that comes. Returns whether they still do.
    fn stay(&self) -> bool {
        let arrival = Instant::now();
        let mut last_work = arrival;
        loop {
            let (worked, now) = (self.try_work(), Instant::now());
            if worked {
                last_work = now;
            }
            if now - last_work > POLLING || now - arrival > LONGEST_STAY {
                return now - last_work <= POLLING;
            }
            spin_loop();
        }
    }

    fn try_work(&self) -> bool {
        let vacant =
            self.vacancies.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok();
        if vacant {
            // The guard must outlive the work.
            let posted = self.work.read().unwrap_or_else(PoisonError::into_inner);
            posted.inspect(|work| work());
        }
        vacant
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_in_nested_calls_from_many_threads() {
        let caller = || {
            for tasks in (0..600).map(|round| round % 9) {
                let runs: Vec<_> = (0..3 * tasks).map(|_| AtomicUsize::new(0)).collect();
                share(4, tasks, &|outer| {
                    share(2, 3, &|inner| _ = runs[3 * outer + inner].fetch_add(1, Relaxed));
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(caller)));
    }

    #[test]
    fn a_team_takes_the_pools_place_for_one_call() {
        let (caller, elsewhere) = (std::thread::current().id(), AtomicUsize::new(0));
        let team: Team = |_, work| std::thread::scope(|scope| _ = scope.spawn(work));
        let task =
            |_| _ = elsewhere.fetch_add((std::thread::current().id() != caller).into(), Relaxed);
        with_team(team, || share(2, 50, &task));
        assert_eq!(elsewhere.into_inner(), 50);
        assert!(TEAM.get().is_none());
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller() {
        let (caller, meeting) = (std::thread::current().id(), std::sync::Barrier::new(2));
        let task = |_| {
            meeting.wait();
            assert_eq!(std::thread::current().id(), caller);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| share(2, 2, &task))).is_err());
    }
}
