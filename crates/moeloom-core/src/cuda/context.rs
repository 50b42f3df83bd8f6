//! Finding the driver, and what all streams of one GPU share: its context and loaded kernels.

use std::{
    collections::HashMap,
    ffi::{CStr, CString},
    marker::PhantomData,
    ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*};

use super::{Handle, check, describe};
use crate::{Error, Result};

/// The embedded images are built by CUDA 13.0, which older drivers cannot load.
const OLDEST_DRIVER: i32 = 13_000;
const OLDEST_CAPABILITY: (u32, u32) = (8, 0);

/// A compiled module, loaded on a GPU when one of its kernels is first launched there.
pub struct Image {
    /// The name of its source file, unique among images.
    pub name: &'static str,
    /// The fatbin.
    pub bytes: &'static [u8],
}

/// What kernel choice may depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Properties {
    /// The card's name.
    pub name: String,
    /// The compute capability, such as `(9, 0)`.
    pub capability: (u32, u32),
    /// The number of multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that a block can have, in bytes.
    pub shared_memory: usize,
}

impl Properties {
    /// Whether the card runs `sm_90a` code.
    pub fn is_hopper(&self) -> bool {
        self.capability == (9, 0)
    }
}

/// A GPU's primary context. It lives as long as the process, as the CUDA runtime's does.
pub(super) struct Context {
    pub(super) ordinal: usize,
    pub(super) properties: Properties,
    pub(super) pool: Handle<sys::CUmemoryPool>,
    handle: Handle<sys::CUcontext>,
    modules: Mutex<HashMap<&'static str, Module>>,
}

struct Module {
    handle: Handle<sys::CUmodule>,
    functions: HashMap<String, Handle<sys::CUfunction>>,
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::CudaUnavailable { reason: reason.into() }
}

/// Loads and starts the driver, and counts the GPUs.
fn start_driver() -> Result<usize> {
    let library = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // cudarc panics when the library is missing, so look for it first.
    // SAFETY: NVIDIA's driver library has no load-time requirements.
    let loaded = unsafe { libloading::Library::new(library) };
    std::mem::forget(
        loaded.map_err(|_| unavailable(format!("no NVIDIA driver ({library}) was found")))?,
    );
    let failed = |error| unavailable(describe(error));
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is present, and each pointer is to a live local.
    unsafe {
        sys::cuDriverGetVersion(&mut version).result().map_err(failed)?;
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(unavailable(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, and moeloom needs CUDA 13.0 \
                 (driver 580 or newer)"
            )));
        }
        sys::cuInit(0).result().map_err(failed)?;
        sys::cuDeviceGetCount(&mut count).result().map_err(failed)?;
    }
    Ok(count as usize)
}

impl Context {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        static GPUS: OnceLock<Result<usize>> = OnceLock::new();
        let count = GPUS.get_or_init(start_driver).clone()?;
        if ordinal >= count {
            return Err(unavailable(format!(
                "there is no GPU {ordinal}; this machine has {count}"
            )));
        }
        let mut device = 0;
        // SAFETY: the driver is started, and the pointer is to a live local.
        check(unsafe { sys::cuDeviceGet(&mut device, ordinal as i32) }, "find the GPU")?;
        let properties = read_properties(device)?;
        if properties.capability < OLDEST_CAPABILITY {
            let Properties { name, capability: (major, minor), .. } = properties;
            return Err(unavailable(format!(
                "{name} has compute capability {major}.{minor}, and moeloom needs 8.0 or newer"
            )));
        }
        let _relaxed = RelaxedCapture::begin();
        let (mut handle, mut pool) = (ptr::null_mut(), ptr::null_mut());
        // Without this the pool returns its memory to the system at every synchronisation.
        let mut keep = u64::MAX;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: `device` is valid, and each pointer is to a live local of the expected type.
        unsafe {
            check(sys::cuDevicePrimaryCtxRetain(&mut handle, device), "open the GPU")?;
            check(sys::cuDeviceGetDefaultMemPool(&mut pool, device), "find the memory pool")?;
            let status = sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast());
            check(status, "set up the memory pool")?;
        }
        let (handle, pool) = (Handle(handle), Handle(pool));
        Ok(Self { ordinal, properties, pool, handle, modules: Mutex::default() })
    }

    /// Makes this context current until the guard drops, leaving the caller's own as it was.
    pub(super) fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.handle.0) }, "select the GPU")?;
        Ok(Entered(PhantomData))
    }

    /// Finds a kernel, loading its image on first use. The context must be current.
    pub(super) fn function(&self, image: &Image, name: &str) -> Result<sys::CUfunction> {
        let mut modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        let module = match modules.entry(image.name) {
            std::collections::hash_map::Entry::Occupied(entry) => entry.into_mut(),
            std::collections::hash_map::Entry::Vacant(entry) => entry.insert(Module::load(image)?),
        };
        if let Some(function) = module.functions.get(name) {
            return Ok(function.0);
        }
        let symbol = CString::new(name).map_err(|_| Error::invalid("kernel", "a C name", name))?;
        let _relaxed = RelaxedCapture::begin();
        let (mut function, mut fixed) = (ptr::null_mut(), 0);
        let action = format_args!("load kernel {name}");
        // SAFETY: the module is never unloaded, and each pointer is to a live local.
        unsafe {
            check(
                sys::cuModuleGetFunction(&mut function, module.handle.0, symbol.as_ptr()),
                action,
            )?;
            let attribute = CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            check(sys::cuFuncGetAttribute(&mut fixed, attribute, function), action)?;
            let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let rest = self.properties.shared_memory as i32 - fixed;
            check(sys::cuFuncSetAttribute(function, attribute, rest), action)?;
        }
        module.functions.insert(name.to_owned(), Handle(function));
        Ok(function)
    }
}

impl Module {
    fn load(image: &Image) -> Result<Self> {
        // Embedded bytes have no alignment, and the driver reads the header as 64-bit words.
        let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(image.bytes);
        let _relaxed = RelaxedCapture::begin();
        let mut handle = ptr::null_mut();
        // SAFETY: only `launch` gets here, whose caller vouches for the image.
        let status = unsafe { sys::cuModuleLoadData(&mut handle, aligned.as_ptr().cast()) };
        check(status, format_args!("load the image {}", image.name))?;
        // Lazy loading reads the image again when each kernel is first used.
        aligned.leak();
        Ok(Self { handle: Handle(handle), functions: HashMap::new() })
    }
}

fn read_properties(device: sys::CUdevice) -> Result<Properties> {
    let read = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a live local.
        let status = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
        check(status, "query the GPU").map(|()| value as u32)
    };
    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than the length given.
    check(unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) }, "query the GPU")?;
    Ok(Properties {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        capability: (
            read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_memory: read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
    })
}

/// Lets this thread set things up while another library is capturing a graph, until dropped.
pub(super) struct RelaxedCapture(sys::CUstreamCaptureMode);

impl RelaxedCapture {
    pub(super) fn begin() -> Self {
        let mut guard = Self(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        guard.exchange();
        guard
    }

    fn exchange(&mut self) {
        // SAFETY: the pointer is to a live value, and the mode is this thread's own.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// Restores the thread's previous context when dropped, on the same thread.
pub(super) struct Entered(PhantomData<*const ()>);

impl Drop for Entered {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: this undoes the push in `enter`.
        unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
    }
}
