//! A barrier between threads that gives up at a deadline.

use std::{
    sync::{Condvar, Mutex, PoisonError},
    time::Duration,
};

use moeloom_autograd::Result;

use crate::transport::Deadline;

pub(super) struct Meeting {
    members: u64,
    /// All arrivals so far, or the error that ended the meetings.
    arrivals: Mutex<Result<u64>>,
    changed: Condvar,
}

impl Meeting {
    pub(super) fn new(members: usize) -> Self {
        Self { members: members as u64, arrivals: Mutex::new(Ok(0)), changed: Condvar::new() }
    }

    /// Waits for every member. Once one has given up, all do.
    pub(super) fn attend(&self, allowed: Duration) -> Result<()> {
        let deadline = Deadline::after(allowed);
        let mut arrivals = self.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
        let own = arrivals.clone()? + 1;
        *arrivals = Ok(own);
        while arrivals.clone()? < own.next_multiple_of(self.members) {
            match deadline.left("the other ranks") {
                Ok(left) => {
                    let woken = self.changed.wait_timeout(arrivals, left);
                    arrivals = woken.unwrap_or_else(PoisonError::into_inner).0;
                }
                Err(error) => {
                    *arrivals = Err(error);
                    self.changed.notify_all();
                }
            }
        }
        self.changed.notify_all();
        Ok(())
    }
}
