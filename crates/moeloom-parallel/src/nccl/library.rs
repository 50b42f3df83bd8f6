//! The few NCCL functions that the transport uses, loaded at run time.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::OnceLock,
};

use libloading::Library;
use moeloom_autograd::Result;

use crate::transport::failure;

/// The first version whose configuration has the layout of [`Config`].
const OLDEST_VERSION: c_int = 21_800;
pub(super) const UINT8: c_int = 1;
pub(super) const IN_PROGRESS: c_int = 7;

pub(super) type Communicator = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct UniqueId(pub(super) [u8; 128]);

/// `ncclConfig_t` of NCCL 2.18. Later versions give their newer fields defaults.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: u32,
    version: c_int,
    blocking: c_int,
    cluster_and_block_limits: [c_int; 3],
    network_name: *const c_char,
    split_share: c_int,
}

impl Config {
    /// Makes every call return at once, so that each wait can have a deadline.
    pub(super) fn non_blocking() -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION,
            blocking: 0,
            cluster_and_block_limits: [UNSET; 3],
            network_name: std::ptr::null(),
            split_share: UNSET,
        }
    }
}

/// `ncclSend` or `ncclRecv`: the buffer, its length, its type, the peer, and then the stream.
type Transfer = unsafe extern "C" fn(u64, usize, c_int, c_int, Communicator, usize) -> c_int;

pub(super) struct Functions {
    pub(super) unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    pub(super) init:
        unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int, *mut Config) -> c_int,
    pub(super) state: unsafe extern "C" fn(Communicator, *mut c_int) -> c_int,
    pub(super) finalize: unsafe extern "C" fn(Communicator) -> c_int,
    pub(super) abort: unsafe extern "C" fn(Communicator) -> c_int,
    pub(super) group_start: unsafe extern "C" fn() -> c_int,
    pub(super) group_end: unsafe extern "C" fn() -> c_int,
    pub(super) send: Transfer,
    pub(super) receive: Transfer,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    version: unsafe extern "C" fn(*mut c_int) -> c_int,
    _library: Library,
}

impl Functions {
    pub(super) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Functions>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let missing = |_| {
            failure(
                "libnccl.so.2 of NCCL 2.18 or newer was not found; add its folder to LD_LIBRARY_PATH",
            )
        };
        let mut version = 0;
        // SAFETY: NCCL has no load-time requirements, each symbol has the type that `nccl.h` gives
        // it, and the library is kept beside the pointers.
        let functions = unsafe {
            let library = Library::new("libnccl.so.2").map_err(missing)?;
            let functions = Self {
                unique_id: *library.get("ncclGetUniqueId").map_err(missing)?,
                init: *library.get("ncclCommInitRankConfig").map_err(missing)?,
                state: *library.get("ncclCommGetAsyncError").map_err(missing)?,
                finalize: *library.get("ncclCommFinalize").map_err(missing)?,
                abort: *library.get("ncclCommAbort").map_err(missing)?,
                group_start: *library.get("ncclGroupStart").map_err(missing)?,
                group_end: *library.get("ncclGroupEnd").map_err(missing)?,
                send: *library.get("ncclSend").map_err(missing)?,
                receive: *library.get("ncclRecv").map_err(missing)?,
                describe: *library.get("ncclGetErrorString").map_err(missing)?,
                version: *library.get("ncclGetVersion").map_err(missing)?,
                _library: library,
            };
            (functions.version)(&mut version);
            functions
        };
        if version < OLDEST_VERSION {
            return Err(failure(format!(
                "NCCL's version is {version}, and moeloom needs {OLDEST_VERSION}"
            )));
        }
        Ok(functions)
    }

    /// Passes success, and a call that is still in progress.
    pub(super) fn check(&self, status: c_int, action: &str) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any value.
        let text = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(failure(format!("NCCL could not {action}: {text}")))
    }
}
