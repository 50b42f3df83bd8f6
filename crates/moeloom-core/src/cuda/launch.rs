//! The one kernel launcher.

use std::ptr;

use cudarc::driver::sys::{self, CUlaunchAttributeID::*};

use super::{CudaDevice, Image, check, timing::Event};
use crate::{Error, Result};

/// The geometry of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks along x, y and z. Only x may pass 65,535. An empty grid launches nothing.
    pub grid: [usize; 3],
    /// Threads in a block, along x.
    pub threads: usize,
    /// Dynamic shared memory, in bytes.
    pub shared_memory: usize,
    /// Blocks in a cluster, along x. More than 1 needs compute capability 9.0.
    pub cluster: usize,
}

impl Launch {
    /// A one-dimensional grid with no dynamic shared memory.
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { grid: [blocks, 1, 1], threads, shared_memory: 0, cluster: 1 }
    }
}

impl CudaDevice {
    /// Queues the kernel `name` of `image`, whose one argument is `parameters`.
    ///
    /// From compute capability 9.0 on it is a dependent launch: the kernel may start before its
    /// predecessor ends, so it must call `wait_for_inputs()` before it touches global memory.
    ///
    /// # Safety
    ///
    /// `image` must be a valid fatbin, and `P` must have the layout of the kernel's argument. With
    /// these values and this geometry, the kernel must stay inside the memory that it is given.
    pub unsafe fn launch<P>(
        &self,
        image: &Image,
        name: &str,
        launch: Launch,
        parameters: &P,
    ) -> Result<()> {
        let [x, y, z] = launch.grid;
        if launch.grid.contains(&0) {
            return Ok(());
        }
        Error::check_limit("a kernel's grid", x as u128, i32::MAX as usize)?;
        Error::check_limit("a kernel's grid height", y.max(z) as u128, u16::MAX as usize)?;

        // SAFETY: all zeros is a valid attribute, which the driver ignores.
        let mut attributes: [sys::CUlaunchAttribute; 3] = unsafe { std::mem::zeroed() };
        if self.properties().capability.0 >= 9 {
            attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[0].value.programmaticStreamSerializationAllowed = 1;
        }
        // Consecutive kernels can share a multiprocessor only if it keeps room for both.
        if launch.shared_memory > 32 << 10 {
            attributes[1].id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            attributes[1].value.sharedMemCarveout = 100;
        }
        if launch.cluster > 1 {
            attributes[2].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[2].value.clusterDim.x = launch.cluster as u32;
            attributes[2].value.clusterDim.y = 1;
            attributes[2].value.clusterDim.z = 1;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: x as u32,
            gridDimY: y as u32,
            gridDimZ: z as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_memory as u32,
            hStream: self.stream.0,
            attrs: attributes.as_mut_ptr(),
            numAttrs: if launch.cluster > 1 { 3 } else { 2 },
        };
        let mut queue = self.queue()?;
        let function = self.context.function(image, name)?;
        let mut arguments = [ptr::from_ref(parameters).cast_mut().cast()];
        // SAFETY: the caller vouches for the argument, which the driver copies before returning.
        let status = unsafe {
            sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), ptr::null_mut())
        };
        check(status, format_args!("launch {name}"))?;
        if let Some(profile) = &mut queue.state.profile {
            profile.push((name.to_owned(), Event::record(self)?));
        }
        Ok(())
    }
}
