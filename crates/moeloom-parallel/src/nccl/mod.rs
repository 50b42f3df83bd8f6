//! Records between processes and machines, through NCCL.

mod communicator;
mod library;

use std::time::Duration;

use moeloom_autograd::{Device, Error, Result};

use self::communicator::Communicator;
use crate::{AllToAll, Collective, Placement, Shares};

/// A rank that reaches the others through `libnccl.so.2`, which is loaded at run time.
pub type Nccl = Collective<Communicator>;

impl Nccl {
    /// Joins the other ranks, on the GPU `device`. No wait, here or later, passes `deadline`.
    pub fn connect(placement: &Placement, device: &Device, deadline: Duration) -> Result<Self> {
        let cuda = device.as_cuda().ok_or_else(|| Error::device("device", "a GPU", device))?;
        let communicator = Communicator::connect(placement, cuda, deadline)?;
        Self::new(communicator, placement.rank, placement.ranks, device)
    }
}

impl AllToAll for Communicator {
    fn all_to_all(&mut self, outgoing: Shares<'_>, incoming: Shares<'_>) -> Result<()> {
        self.transfer(&outgoing.split()?, &incoming.split()?)
    }
}
