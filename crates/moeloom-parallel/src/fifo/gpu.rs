//! Channels in GPU memory that every rank's kernels can reach.

use std::{sync::Arc, time::Duration};

use moeloom_autograd::{DType, Device, Error, Result, Tensor};
use moeloom_kernels::records::FifoGeometry;

use super::{Channels, FifoOptions, meeting::Meeting};
use crate::Exchange;

/// A workspace is rows of this many bytes, since one dimension could not reach past 4 GiB.
const LINE: usize = 128;

struct Member {
    rank: usize,
    geometry: FifoGeometry,
    deadline: Duration,
    addresses: Vec<u64>,
    /// This rank's workspace, owned by an [`AllWorkspaces`], so that a graph keeps that alive too.
    workspace: Tensor,
    /// Present if some ranks share a GPU.
    meeting: Option<Arc<Meeting>>,
}

/// Keeps every rank's workspace until this rank's kernels, which write to all of them, have run.
struct AllWorkspaces {
    _workspaces: Vec<Tensor>,
    device: Device,
}

impl Drop for AllWorkspaces {
    fn drop(&mut self) {
        // Synchronising would swallow a fault that the next read-back must report. The kernels'
        // own deadlines end this wait.
        while self.device.as_cuda().is_some_and(|cuda| cuda.is_idle() == Ok(false)) {
            std::thread::yield_now();
        }
    }
}

pub(super) fn connect(devices: &[Device], options: FifoOptions) -> Result<Vec<Box<dyn Channels>>> {
    let (ranks, gpus) =
        (devices.len(), devices.iter().filter_map(Device::as_cuda).collect::<Vec<_>>());
    if let Some(repeat) = (0..ranks).find(|&rank| devices[..rank].contains(&devices[rank])) {
        return Err(Error::device(
            "devices",
            "a stream for each rank",
            format!("{} twice", devices[repeat]),
        ));
    }
    let sharers = |ordinal| gpus.iter().filter(|gpu| gpu.ordinal() == ordinal).count();
    let on_card = |rank: usize| {
        FifoGeometry::new(
            ranks,
            options.workers,
            gpus[rank].properties(),
            sharers(gpus[rank].ordinal()),
        )
    };
    // The smallest fits on every card.
    let geometry = (1..ranks).try_fold(on_card(0)?, |smallest, rank| {
        on_card(rank).map(|own| std::cmp::min_by_key(smallest, own, FifoGeometry::workspace_bytes))
    })?;
    let shape = [geometry.workspace_bytes().div_ceil(LINE), LINE];
    let mut workspaces = Vec::new();
    for (device, gpu) in devices.iter().zip(&gpus) {
        gpus.iter().try_for_each(|peer| gpu.share_memory_with(peer))?;
        workspaces.push(Tensor::zeros(&shape, DType::U8, device)?);
        device.synchronize()?;
    }
    let addresses: Vec<u64> =
        workspaces.iter().map(|workspace| workspace.address() as u64).collect();
    let meeting =
        gpus.iter().any(|gpu| sharers(gpu.ordinal()) > 1).then(|| Arc::new(Meeting::new(ranks)));
    let member = |(rank, device): (usize, &Device)| {
        let owner =
            Box::new(AllWorkspaces { _workspaces: workspaces.clone(), device: device.clone() });
        // SAFETY: `owner` keeps the memory, which only the exchange kernels touch, by their protocol.
        let workspace = unsafe {
            Tensor::from_foreign(
                addresses[rank] as usize,
                &shape,
                &[LINE, 1],
                DType::U8,
                device,
                owner,
            )
        }?;
        let (addresses, meeting, deadline) = (addresses.clone(), meeting.clone(), options.deadline);
        Ok(Box::new(Member { rank, geometry, deadline, addresses, workspace, meeting }) as _)
    };
    devices.iter().enumerate().map(member).collect()
}

impl Channels for Member {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()> {
        // SAFETY: `connect` made the workspaces as required, and `self.workspace` keeps them all.
        let launch = || unsafe {
            self.geometry.exchange(
                (self.rank, &self.workspace),
                &self.addresses,
                exchange,
                self.deadline,
            )
        };
        let device = self.workspace.device();
        let is_capturing = device.as_cuda().is_some_and(|cuda| cuda.is_capturing());
        let Some(meeting) = self.meeting.as_ref().filter(|_| !is_capturing) else {
            return launch();
        };
        // On a shared GPU, a waiting kernel can hold up a peer's earlier work, its allocations and
        // its module loads. So all ranks launch together, with nothing queued before or between.
        device.synchronize()?;
        meeting.attend(self.deadline)?;
        let launched = launch();
        let met = meeting.attend(self.deadline);
        launched.and(met)
    }
}
