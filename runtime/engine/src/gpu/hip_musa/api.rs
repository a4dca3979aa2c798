//! The functions that HIP and MUSA have in common, with each vendor's name for them.
//!
//! Both follow CUDA's driver API. A device address, a `void *` in HIP, is passed as an integer of
//! the same size. MUSA functions that not every release is known to export are optional.

use std::error::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::os::unix::{self, RTLD_NOW};

use crate::gpu::driver::DriverResult;

pub type Handle = *mut c_void;

/// Zero is success.
pub type Status = c_int;

/// A shared library, which stays loaded: drivers leave threads and exit handlers behind.
#[derive(Clone, Copy)]
pub struct Library(&'static unix::Library);

/// A function of a library, and its name for errors.
#[derive(Clone, Copy)]
pub struct Function<T> {
    pub name: &'static str,
    pub pointer: T,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    Hip,
    Musa,
}

impl Library {
    /// The first of these that loads. The error is the loader's for the first name.
    pub fn open(names: &[String]) -> DriverResult<Self> {
        let mut reason = None;
        for name in names {
            // SAFETY: this loads the system's driver, and runs its initializers.
            match unsafe { unix::Library::open(Some(name), RTLD_NOW) } {
                Ok(library) => return Ok(Self(Box::leak(Box::new(library)))),
                // The loader's own words are in the source.
                Err(error) => reason.get_or_insert(error.source().unwrap_or(&error).to_string()),
            };
        }
        Err(reason.unwrap_or_default())
    }

    /// # Safety
    /// `T` is the type of a pointer to that function.
    pub unsafe fn function<T: Copy>(self, name: &'static str) -> DriverResult<Function<T>> {
        // SAFETY: the caller's promise. The pointer outlives the symbol, since the library stays loaded.
        let symbol = unsafe { self.0.get::<Option<T>>(name) }.ok().and_then(unix::Symbol::lift_option);
        let symbol = symbol.ok_or_else(|| format!("the driver has no function {name}"))?;
        Ok(Function { name, pointer: *symbol })
    }
}

macro_rules! tables {
    ($($(#[$doc:meta])* $table:ident { $($field:ident: $hip:ident | $musa:ident ($($parameter:ty),*);)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy)]
            pub struct $table {
                $(pub $field: Function<unsafe extern "C" fn($($parameter),*) -> Status>,)*
            }

            impl $table {
                pub fn find(library: Library, naming: Naming) -> DriverResult<Self> {
                    let name = |hip, musa| if naming == Naming::Hip { hip } else { musa };
                    // SAFETY: the table gives each function the type that its vendor does.
                    unsafe { Ok(Self { $($field: library.function(name(stringify!($hip), stringify!($musa)))?,)* }) }
                }
            }
        )*

        /// Each HIP function, and the size of each of its parameters.
        #[cfg(test)]
        pub const HIP_SIGNATURES: &[(&str, &[usize])] = &[$($((stringify!($hip), &[$(size_of::<$parameter>()),*]),)*)*];
    };
}

tables! {
    /// What every release has.
    Core {
        initialize: hipInit | muInit (c_uint);
        device_count: hipGetDeviceCount | muDeviceGetCount (*mut c_int);
        device: hipDeviceGet | muDeviceGet (*mut c_int, c_int);
        device_name: hipDeviceGetName | muDeviceGetName (*mut c_char, c_int, c_int);
        allocate: hipMalloc | muMemAlloc_v2 (*mut u64, usize);
        free: hipFree | muMemFree_v2 (u64);
        fill: hipMemsetD8Async | muMemsetD8Async (u64, u8, usize, Handle);
        upload: hipMemcpyHtoD | muMemcpyHtoD_v2 (u64, *const u8, usize);
        download: hipMemcpyDtoH | muMemcpyDtoH_v2 (*mut u8, u64, usize);
        create_stream: hipStreamCreateWithFlags | muStreamCreate (*mut Handle, c_uint);
        await_stream: hipStreamSynchronize | muStreamSynchronize (Handle);
        load_module: hipModuleLoadData | muModuleLoadData (*mut Handle, *const u8);
        find_kernel: hipModuleGetFunction | muModuleGetFunction (*mut Handle, Handle, *const c_char);
        unload_module: hipModuleUnload | muModuleUnload (Handle);
        launch: hipModuleLaunchKernel | muLaunchKernel
            (Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut Handle, *mut Handle);
    }
    /// Pinned memory, and copies that wait their turn in a stream.
    QueuedCopies {
        allocate: hipHostMalloc | muMemHostAlloc (*mut *mut u8, usize, c_uint);
        free: hipHostFree | muMemFreeHost (*mut u8);
        upload: hipMemcpyHtoDAsync | muMemcpyHtoDAsync_v2 (u64, *const u8, usize, Handle);
        download: hipMemcpyDtoHAsync | muMemcpyDtoHAsync_v2 (*mut u8, u64, usize, Handle);
    }
    Events {
        create: hipEventCreateWithFlags | muEventCreate (*mut Handle, c_uint);
        record: hipEventRecord | muEventRecord (Handle, Handle);
        wait: hipEventSynchronize | muEventSynchronize (Handle);
        elapsed: hipEventElapsedTime | muEventElapsedTime (*mut f32, Handle, Handle);
        destroy: hipEventDestroy | muEventDestroy_v2 (Handle);
    }
    /// Only HIP's are used.
    GraphCalls {
        begin: hipStreamBeginCapture | unknown (Handle, c_int);
        end: hipStreamEndCapture | unknown (Handle, *mut Handle);
        instantiate: hipGraphInstantiate | unknown (*mut Handle, Handle, *mut Handle, *mut c_char, usize);
        replay: hipGraphLaunch | unknown (Handle, Handle);
        destroy_recording: hipGraphDestroy | unknown (Handle);
        destroy: hipGraphExecDestroy | unknown (Handle);
    }
    Version {
        of_runtime: hipRuntimeGetVersion | unknown (*mut c_int);
    }
    /// Lets two streams work together.
    StreamOrder {
        follow: hipStreamWaitEvent | muStreamWaitEvent (Handle, Handle, c_uint);
    }
    Registration {
        pin: hipHostRegister | muMemHostRegister_v2 (*mut u8, usize, c_uint);
        unpin: hipHostUnregister | muMemHostUnregister (*mut u8);
    }
    MemoryQuery {
        free_and_total: hipMemGetInfo | muMemGetInfo_v2 (*mut usize, *mut usize);
    }
    StreamCleanup {
        destroy: hipStreamDestroy | muStreamDestroy_v2 (Handle);
    }
}
