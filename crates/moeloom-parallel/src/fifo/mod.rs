//! Bounded channels between the ranks of one process.

#[cfg(feature = "cuda")]
mod gpu;
mod host;
#[cfg(feature = "cuda")]
mod meeting;

use std::time::Duration;

use moeloom_autograd::{Device, Error, Result};

use crate::{Exchange, Transport, records::Workers, transport::check_exchange};

/// The options of a [`Fifo`] group.
#[derive(Clone, Copy, Debug)]
pub struct FifoOptions {
    /// The longest that a rank waits for a peer. The default is 30 seconds.
    pub deadline: Duration,
    /// On GPUs, the warps that send to each peer, each through a channel of its own. The default
    /// fills much of the card.
    pub workers: Option<Workers>,
}

impl Default for FifoOptions {
    fn default() -> Self {
        Self { deadline: Duration::from_secs(30), workers: None }
    }
}

/// One rank's ends of bounded first-in, first-out channels to every rank. Give each a thread.
///
/// On GPUs the channels are in peer memory, counts stay on the device, and an exchange can be
/// captured in a graph. After one exchange of a group has failed, all later ones do.
pub struct Fifo {
    rank: usize,
    ranks: usize,
    device: Device,
    channels: Box<dyn Channels>,
}

/// One rank's channels on one kind of device.
trait Channels: Send {
    fn workspace_bytes(&self) -> usize;
    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()>;
}

impl Fifo {
    /// The most ranks in a group.
    pub const MAX_RANKS: usize = moeloom_kernels::records::MAX_FIFO_RANKS;

    /// A rank for each of `devices`: all the CPU, or all GPUs.
    ///
    /// Ranks may share a GPU if each has its own stream. That is meant for testing: outside graphs
    /// they then wait for each other on the host at every exchange.
    pub fn group(devices: &[Device], options: FifoOptions) -> Result<Vec<Self>> {
        let (ranks, first) = (devices.len(), devices.first());
        let first = first.ok_or_else(|| Error::invalid("devices", "at least one", "empty"))?;
        Error::check_limit("the number of ranks on FIFO channels", ranks as u128, Self::MAX_RANKS)?;
        options.workers.as_ref().map(Workers::validate).transpose()?;
        if let Some(other) = devices.iter().find(|device| device.is_cpu() != first.is_cpu()) {
            return Err(Error::device("devices", format!("the same kind as {first}"), other));
        }
        let channels = match first.is_cpu() {
            #[cfg(feature = "cuda")]
            false => gpu::connect(devices, options)?,
            _ => host::connect(ranks, options.deadline),
        };
        let members = devices.iter().cloned().zip(channels).enumerate();
        Ok(members
            .map(|(rank, (device, channels))| Self { rank, ranks, device, channels })
            .collect())
    }

    /// The memory of this rank's channels. It does not grow with the records.
    pub fn workspace_bytes(&self) -> usize {
        self.channels.workspace_bytes()
    }
}

impl Transport for Fifo {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()> {
        check_exchange(self, &exchange)?;
        self.channels.exchange(exchange)
    }
}
