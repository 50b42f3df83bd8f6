//! Running CPU kernels on PyTorch's OpenMP threads.
//!
//! Those poll for milliseconds after each of PyTorch's operators, so threads of our own would have
//! to share their cores.

use std::{
    ffi::{c_uint, c_void},
    process,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// `GOMP_parallel(function, data, threads, flags)`, which LLVM's and Intel's runtimes export too.
type Parallel =
    unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// The runtime's entry, and the process that has its threads.
static PARALLEL: LazyLock<Option<(Parallel, u32)>> =
    LazyLock::new(|| Some((find_parallel()?, process::id())));

/// Finds the runtime. Call it when PyTorch is loaded, and before any fork.
pub(crate) fn prepare() {
    LazyLock::force(&PARALLEL);
}

#[cfg(target_os = "linux")]
fn find_parallel() -> Option<Parallel> {
    // SAFETY: this loads nothing, the handle is never closed, and the symbol has this signature.
    unsafe {
        let torch = libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let symbol = (!torch.is_null()).then(|| libc::dlsym(torch, c"GOMP_parallel".as_ptr()))?;
        std::mem::transmute::<*mut c_void, Option<Parallel>>(symbol)
    }
}

#[cfg(not(target_os = "linux"))]
fn find_parallel() -> Option<Parallel> {
    None
}

struct Region<'a> {
    work: &'a (dyn Fn() + Sync),
    threads: usize,
    arrived: AtomicUsize,
}

/// # Safety
///
/// `region` points to a live [`Region`].
unsafe extern "C" fn enter(region: *mut c_void) {
    // SAFETY: the caller promises it.
    let region = unsafe { &*region.cast::<Region<'_>>() };
    if region.arrived.fetch_add(1, Relaxed) < region.threads {
        (region.work)();
    }
}

fn team(threads: usize, work: &(dyn Fn() + Sync)) {
    // A forked process would wait for threads that it has lost.
    let Some((parallel, _)) = PARALLEL.filter(|&(_, owner)| owner == process::id()) else {
        return work();
    };
    let region = Region { work, threads, arrived: AtomicUsize::new(0) };
    // Asking for the whole team, with 0, keeps the runtime from ending the threads that are spare.
    // SAFETY: the call returns only after every thread has left `enter`.
    unsafe { parallel(enter, (&raw const region).cast_mut().cast(), 0, 0) }
}

/// Runs `operators` with PyTorch's threads as helpers, or with rayon's if it has no OpenMP.
pub(crate) fn on_torch_threads<R>(operators: impl FnOnce() -> R) -> R {
    if PARALLEL.is_some() { moeloom_kernels::with_team(team, operators) } else { operators() }
}
