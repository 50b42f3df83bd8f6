//! Device addresses for a kernel's arguments.

use smallvec::SmallVec;

use super::CudaDevice;
use crate::{Error, Result, Tensor, storage::Lease};

/// Gives out the addresses of a launch's tensors. Keep it until the launch is queued.
///
/// It checks that each tensor is on the launching stream and that no output overlaps another
/// argument. During a capture it also ties each tensor's memory to the graph.
pub struct Access<'a> {
    device: &'a CudaDevice,
    leases: SmallVec<[Lease<'a>; 12]>,
}

impl<'a> Access<'a> {
    /// Starts gathering arguments for a launch on `device`.
    pub fn new(device: &'a CudaDevice) -> Self {
        Self { device, leases: SmallVec::new() }
    }

    /// The address of an input's first element.
    pub fn read(&mut self, tensor: &'a Tensor) -> Result<u64> {
        self.claim(tensor, false)
    }

    /// The address of the first element of a tensor that the kernel writes, and may read.
    pub fn write(&mut self, tensor: &'a Tensor) -> Result<u64> {
        self.claim(tensor, true)
    }

    /// Like [`Access::read`], with a null address for `None`.
    pub fn read_optional(&mut self, tensor: Option<&'a Tensor>) -> Result<u64> {
        tensor.map_or(Ok(0), |tensor| self.read(tensor))
    }

    /// Like [`Access::write`], with a null address for `None`.
    pub fn write_optional(&mut self, tensor: Option<&'a Tensor>) -> Result<u64> {
        tensor.map_or(Ok(0), |tensor| self.write(tensor))
    }

    fn claim(&mut self, tensor: &'a Tensor, writes: bool) -> Result<u64> {
        if !tensor.device().as_cuda().is_some_and(|cuda| std::ptr::eq(&**cuda, self.device)) {
            return Err(Error::device("tensor", self.device, tensor.device()));
        }
        self.leases.push(tensor.lease(writes)?);
        if let Some(capture) = &mut self.device.state().capture {
            capture.used.push(tensor.storage.clone());
        }
        Ok(tensor.address() as u64)
    }
}
