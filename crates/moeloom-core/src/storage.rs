//! The memory behind tensors, and the leases that keep aliased access apart.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use smallvec::SmallVec;

use crate::{Backend, Device, Error, Owner, Result, host_memory::HostMemory};

/// Bytes at `address`, valid on their device for as long as `owner` lives.
pub(crate) struct Storage {
    pub(crate) address: usize,
    pub(crate) bytes: usize,
    read_only: AtomicBool,
    claims: Mutex<SmallVec<[Claim; 4]>>,
    pub(crate) owner: Owner,
}

#[derive(Clone, PartialEq)]
struct Claim {
    bytes: Range<usize>,
    writes: bool,
}

impl Storage {
    pub(crate) fn new(address: usize, bytes: usize, owner: Owner) -> Arc<Self> {
        let (read_only, claims) = Default::default();
        Arc::new(Self { address, bytes, read_only, claims, owner })
    }

    /// Host memory starts as zeros if `zeroed`. Other memory holds whatever it held.
    pub(crate) fn allocate(device: &Device, bytes: usize, zeroed: bool) -> Result<Arc<Self>> {
        match device.backend() {
            Backend::Cpu => {
                let memory = HostMemory::new(bytes, zeroed)?;
                Ok(Self::new(memory.address(), bytes, Box::new(memory)))
            }
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => {
                let memory = cuda.allocate(bytes)?;
                Ok(Self::new(memory.address() as usize, bytes, Box::new(memory)))
            }
        }
    }

    pub(crate) fn freeze(&self) {
        self.read_only.store(true, Ordering::Release);
    }

    /// Claims a byte range until the lease drops. Never blocks, so it cannot deadlock.
    pub(crate) fn lease(&self, bytes: Range<usize>, writes: bool) -> Result<Lease<'_>> {
        if !bytes.is_empty() && bytes.end > self.bytes {
            return Err(Error::invalid("tensor", "one with memory", "a workspace placeholder"));
        }
        if writes && self.read_only.load(Ordering::Acquire) {
            return Err(Error::ReadOnly);
        }
        let mut claims = self.claims.lock().unwrap_or_else(PoisonError::into_inner);
        let clashes = |held: &Claim| {
            (writes || held.writes)
                && held.bytes.start.max(bytes.start) < held.bytes.end.min(bytes.end)
        };
        if claims.iter().any(clashes) {
            return Err(Error::InUse);
        }
        let claim = Claim { bytes, writes };
        claims.push(claim.clone());
        Ok(Lease { storage: self, claim })
    }
}

/// Shared or exclusive use of a byte range.
pub(crate) struct Lease<'a> {
    storage: &'a Storage,
    claim: Claim,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut claims = self.storage.claims.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = claims.iter().position(|held| *held == self.claim) {
            claims.swap_remove(index);
        }
    }
}
