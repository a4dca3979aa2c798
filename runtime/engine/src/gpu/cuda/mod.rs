//! NVIDIA's driver API behind the driver interface. The library is found at run time.

mod copy_kernel;
mod device;

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::time::Duration;

use cudarc::driver::{DriverError, sys};
use sinter_plan::Kernel;

pub use device::cuda_bandwidth;
pub(super) use device::{list, runs};

use self::device::{Context, Device};
use super::driver::{Driver, DriverResult, Event, Graph, Graphs, Queue, pack_ranges};
use crate::default_threads;

/// The first capability whose kernels can start before the previous one has ended.
const EARLY_START_CAPABILITY: u32 = 90;

/// The first driver that keeps early starts in a recorded graph.
const EARLY_START_DRIVER: c_int = 12_030;

/// The first driver known to take [`JIT_SPLIT_COMPILE`], which the bindings for older drivers lack.
const SPLIT_COMPILE_DRIVER: c_int = 13_000;
const JIT_SPLIT_COMPILE: u32 = 34;
/// Each takes memory, and a few large kernels bound the time.
const MOST_ASSEMBLING_THREADS: u32 = 8;

/// Calls a function of the driver, and names it in the error.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::cuda::checked(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use cuda;

pub(super) struct Cuda {
    /// That of the queue in use, and that of each [`Queue`].
    stream: sys::CUstream,
    streams: [sys::CUstream; 2],
    /// The start of the range that it has pinned.
    registered: Option<*mut u8>,
    starts_early: bool,
    /// The driver can assemble the kernels of one module on several threads.
    splits_compiles: bool,
    modules: Vec<sys::CUmodule>,
    /// Absent until code is loaded.
    copy_kernel: Option<Function>,
    functions: Vec<Function>,
    /// The address of each argument of the launch being made.
    parameters: Vec<*mut c_void>,
    allocations: Vec<u64>,
    pinned: Vec<*mut u8>,
    events: Vec<sys::CUevent>,
    graphs: Vec<sys::CUgraphExec>,
    context: Context,
}

#[derive(Clone, Copy)]
struct Function {
    handle: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
}

impl Cuda {
    /// The error completes "this plan needs ..., but".
    pub fn open(ordinal: u32, needed: u32, exact: bool) -> DriverResult<Self> {
        let system = device::initialize()?;
        if ordinal >= system.gpus {
            return Err(format!("there is no GPU {ordinal}: the NVIDIA driver finds {}", system.gpus));
        }
        let gpu = Device::get(ordinal)?;
        let capability = gpu.capability()?;
        if !device::reads_code(capability, needed, exact) {
            return Err(format!(
                "GPU {ordinal} ({}) is sm_{capability}; compile again with --target cuda",
                gpu.name()?
            ));
        }
        let context = gpu.context()?;
        context.enter()?;
        let stream = create_stream()?;
        Ok(Self {
            stream,
            streams: [stream, ptr::null_mut()],
            registered: None,
            starts_early: capability >= EARLY_START_CAPABILITY && system.version >= EARLY_START_DRIVER,
            splits_compiles: system.version >= SPLIT_COMPILE_DRIVER,
            modules: Vec::new(),
            copy_kernel: None,
            functions: Vec::new(),
            parameters: Vec::with_capacity(64),
            allocations: Vec::new(),
            pinned: Vec::new(),
            events: Vec::new(),
            graphs: Vec::with_capacity(256),
            context,
        })
    }

    fn load_module(&mut self, code: &[u8]) -> DriverResult<sys::CUmodule> {
        // PTX is read as a C string.
        let image = [code, &[0]].concat();
        let (mut module, mut log) = (ptr::null_mut(), vec![0u8; 8192]);
        let mut options = [
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER as u32,
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES as u32,
            JIT_SPLIT_COMPILE,
        ];
        let threads = default_threads().min(MOST_ASSEMBLING_THREADS) as usize;
        let [log_bytes, threads] = [log.len() - 1, threads].map(ptr::without_provenance_mut);
        let mut values = [log.as_mut_ptr().cast(), log_bytes, threads];
        // SAFETY: an option is a 32-bit number, each has a value, and the log is longer than its stated size.
        let loaded = unsafe {
            cuda!(cuModuleLoadDataEx(
                &mut module,
                image.as_ptr().cast(),
                if self.splits_compiles { 3 } else { 2 },
                options.as_mut_ptr().cast(),
                values.as_mut_ptr()
            ))
        };
        loaded.map_err(|reason| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            format!("the driver rejects the plan's code: {reason}\n{log}").trim_end().to_owned()
        })?;
        self.modules.push(module);
        Ok(module)
    }

    fn function(
        &self,
        module: sys::CUmodule,
        name: &str,
        threads: u32,
        shared_bytes: u32,
    ) -> DriverResult<Function> {
        let name = CString::new(name).map_err(|error| error.to_string())?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let carveout = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        let shared_percent = if shared_bytes > self.context.gpu.most_bytes_in_half() { 100 } else { 50 };
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded, the name is a C string, and the handle is set before its use.
        unsafe {
            cuda!(cuModuleGetFunction(&mut handle, module, name.as_ptr()))?;
            cuda!(cuFuncSetAttribute(handle, limit, shared_bytes as c_int))
                .map_err(|reason| format!("{shared_bytes} bytes of shared memory: {reason}"))?;
            cuda!(cuFuncSetAttribute(handle, carveout, shared_percent))?;
        }
        Ok(Function { handle, threads, shared_bytes })
    }

    /// Queues a small copy as a launch, and gives `None` for any other.
    fn copy_by_kernel(&mut self, to: u64, from: u64, bytes: u64) -> Option<DriverResult> {
        let (function, blocks) = self.copy_kernel.zip(copy_kernel::blocks(to, from, bytes))?;
        Some(self.start(function, [blocks, 1], &[to, from, bytes], false))
    }

    fn start(
        &mut self,
        function: Function,
        [x, y]: [u32; 2],
        arguments: &[u64],
        early: bool,
    ) -> DriverResult {
        self.parameters.clear();
        self.parameters.extend(arguments.iter().map(|argument| ptr::from_ref(argument).cast_mut().cast()));
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let early = early && self.starts_early;
        let configuration = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: 1,
            blockDimX: function.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes,
            hStream: self.stream,
            attrs: if early { &raw mut attribute } else { ptr::null_mut() },
            numAttrs: early.into(),
        };
        // SAFETY: the caller gives one word for each parameter of the kernel, and the driver copies
        // them and the attribute before it returns, also while recording.
        unsafe {
            cuda!(cuLaunchKernelEx(
                &configuration,
                function.handle,
                self.parameters.as_mut_ptr(),
                ptr::null_mut()
            ))
        }
    }
}

impl Driver for Cuda {
    fn free_bytes(&mut self) -> DriverResult<Option<u64>> {
        self.context.free_bytes().map(Some)
    }

    fn shares_host_memory(&self) -> bool {
        self.context.gpu.is_integrated()
    }

    fn allocate(&mut self, sizes: &[u64]) -> DriverResult<Vec<u64>> {
        self.context.enter()?;
        let (offsets, bytes) = pack_ranges(sizes);
        let mut start = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { cuda!(cuMemAlloc_v2(&mut start, bytes as usize)) }
            .map_err(|reason| format!("cannot allocate {} MiB: {reason}", bytes.div_ceil(1 << 20)))?;
        self.allocations.push(start);
        // Whatever a kernel reads past the rows in use is then the same in every run.
        self.zero(start, bytes)?;
        Ok(offsets.into_iter().map(|offset| start + offset).collect())
    }

    fn free(&mut self, address: u64) -> DriverResult {
        self.context.enter()?;
        self.allocations.retain(|&other| other != address);
        // SAFETY: a device address is no host pointer; the driver checks it.
        unsafe { cuda!(cuMemFree_v2(address)) }
    }

    fn allocate_pinned(&mut self, bytes: u64) -> DriverResult<*mut u8> {
        self.context.enter()?;
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is to a live pointer, and the memory that it then names has `bytes` bytes.
        unsafe {
            cuda!(cuMemHostAlloc(
                &mut memory,
                bytes as usize,
                sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP
            ))
            .map_err(|reason| {
                format!("cannot pin {} MiB of host memory: {reason}", bytes.div_ceil(1 << 20))
            })?;
            memory.cast::<u8>().write_bytes(0, bytes as usize);
        }
        self.pinned.push(memory.cast());
        Ok(memory.cast())
    }

    unsafe fn free_pinned(&mut self, memory: *mut u8) -> DriverResult {
        self.context.enter()?;
        self.pinned.retain(|&other| other != memory);
        // SAFETY: the caller's promise.
        unsafe { cuda!(cuMemFreeHost(memory.cast())) }
    }

    fn load(&mut self, code: &[u8], kernels: &[Kernel]) -> DriverResult {
        self.context.enter()?;
        let module = self.load_module(code)?;
        let function = |kernel: &Kernel| {
            self.function(module, &kernel.name, kernel.threads, kernel.local_bytes)
                .map_err(|reason| format!("kernel {}: {reason}", kernel.name))
        };
        self.functions = kernels.iter().map(function).collect::<DriverResult<_>>()?;
        let copying = self.load_module(copy_kernel::PTX)?;
        self.copy_kernel = Some(self.function(copying, copy_kernel::NAME, copy_kernel::THREADS, 0)?);
        Ok(())
    }

    fn zero(&mut self, address: u64, bytes: u64) -> DriverResult {
        self.context.enter()?;
        // SAFETY: the stream is live, and no host memory is involved.
        unsafe { cuda!(cuMemsetD8Async(address, 0, bytes as usize, self.stream)) }
    }

    unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: u64) -> DriverResult {
        self.context.enter()?;
        self.copy_by_kernel(to, from.expose_provenance() as u64, bytes).unwrap_or_else(|| {
            // SAFETY: the caller's promise.
            unsafe { cuda!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes as usize, self.stream)) }
        })
    }

    unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: u64) -> DriverResult {
        self.context.enter()?;
        self.copy_by_kernel(to.expose_provenance() as u64, from, bytes).unwrap_or_else(|| {
            // SAFETY: the caller's promise.
            unsafe { cuda!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes as usize, self.stream)) }
        })
    }

    fn launch(&mut self, kernel: u32, grid: [u32; 2], arguments: &[u64], early: bool) -> DriverResult {
        self.context.enter()?;
        self.start(self.functions[kernel as usize], grid, arguments, early)
    }

    fn synchronize(&mut self) -> DriverResult {
        self.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { cuda!(cuStreamSynchronize(self.stream)) }
    }

    fn create_event(&mut self, timed: bool) -> DriverResult<Event> {
        self.context.enter()?;
        let flags = if timed {
            sys::CUevent_flags::CU_EVENT_DEFAULT
        } else {
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING
        };
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { cuda!(cuEventCreate(&mut event, flags as u32)) }?;
        self.events.push(event);
        Ok(Event(self.events.len() - 1))
    }

    fn record(&mut self, event: Event) -> DriverResult {
        self.context.enter()?;
        // SAFETY: the event and the stream are live.
        unsafe { cuda!(cuEventRecord(self.events[event.0], self.stream)) }
    }

    fn await_event(&mut self, event: Event) -> DriverResult {
        self.context.enter()?;
        // SAFETY: the event is live.
        unsafe { cuda!(cuEventSynchronize(self.events[event.0])) }
    }

    fn elapsed(&mut self, start: Event, end: Event) -> DriverResult<Duration> {
        self.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: the events are live, and the pointer is to a live float.
        unsafe { cuda!(cuEventElapsedTime(&mut milliseconds, self.events[start.0], self.events[end.0])) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    fn stall(&mut self, time: Duration) -> DriverResult {
        unsafe extern "C" fn sleep(microseconds: *mut c_void) {
            std::thread::sleep(Duration::from_micros(microseconds.addr() as u64));
        }
        self.context.enter()?;
        let microseconds = ptr::without_provenance_mut(time.as_micros() as usize);
        // SAFETY: the function calls nothing of the driver's, and does not follow its pointer.
        unsafe { cuda!(cuLaunchHostFunc(self.stream, Some(sleep), microseconds)) }
    }

    unsafe fn pin(&mut self, start: *mut u8, bytes: u64, is_writable: bool) -> DriverResult {
        self.context.enter()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE
            | if is_writable { 0 } else { sys::CU_MEMHOSTREGISTER_READ_ONLY };
        // SAFETY: the caller's promise.
        match unsafe { sys::cuMemHostRegister_v2(start.cast(), bytes as usize, flags) } {
            // Another GPU of the plan has pinned it for all.
            sys::CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => Ok(()),
            status => checked("cuMemHostRegister", status).map(|()| self.registered = Some(start)),
        }
    }

    fn unpin(&mut self) {
        if let Some(start) = self.registered.take() {
            // SAFETY: the range was registered, and is released once.
            self.context.enter().and_then(|()| unsafe { cuda!(cuMemHostUnregister(start.cast())) }).ok();
        }
    }

    unsafe fn upload_weights(&mut self, to: u64, from: *const u8, bytes: u64) -> DriverResult {
        self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes as usize, self.stream)) }
    }

    fn use_queue(&mut self, queue: Queue) -> DriverResult {
        if self.streams[queue as usize].is_null() {
            self.context.enter()?;
            self.streams[queue as usize] = create_stream()?;
        }
        self.stream = self.streams[queue as usize];
        Ok(())
    }

    fn follow(&mut self, event: Event) -> DriverResult {
        self.context.enter()?;
        // SAFETY: the event and the stream are live.
        unsafe { cuda!(cuStreamWaitEvent(self.stream, self.events[event.0], 0)) }
    }

    fn graphs(&mut self) -> Option<&mut dyn Graphs> {
        Some(self)
    }
}

impl Graphs for Cuda {
    fn begin(&mut self) -> DriverResult {
        self.context.enter()?;
        // Other threads of the process stay free to make any call meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { cuda!(cuStreamBeginCapture_v2(self.stream, mode)) }
    }

    fn end(&mut self) -> DriverResult<Graph> {
        self.context.enter()?;
        let (mut recording, mut graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each handle is set before its use, and an instance outlives its recording.
        unsafe {
            cuda!(cuStreamEndCapture(self.stream, &mut recording))?;
            let instantiated = cuda!(cuGraphInstantiateWithFlags(&mut graph, recording, 0));
            sys::cuGraphDestroy(recording);
            instantiated?;
            self.graphs.push(graph);
            // Otherwise the first replay would do this.
            cuda!(cuGraphUpload(graph, self.stream))?;
        }
        Ok(Graph(graph.expose_provenance()))
    }

    fn replay(&mut self, graph: Graph) -> DriverResult {
        self.context.enter()?;
        // SAFETY: the graph is from `end`, and the host memory that it copies is pinned for as long.
        unsafe { cuda!(cuGraphLaunch(ptr::with_exposed_provenance_mut(graph.0), self.stream)) }
    }

    fn destroy(&mut self, graph: Graph) -> DriverResult {
        self.context.enter()?;
        self.graphs.retain(|other| other.addr() != graph.0);
        // SAFETY: the graph is from `end`. The driver lets a replay that is queued finish.
        unsafe { cuda!(cuGraphExecDestroy(ptr::with_exposed_provenance_mut(graph.0))) }
    }
}

impl Drop for Cuda {
    /// Errors are ignored: after a fault in a kernel, every call repeats that fault.
    fn drop(&mut self) {
        let streams = self.streams.into_iter().filter(|stream| !stream.is_null());
        for stream in streams.clone() {
            self.stream = stream;
            self.synchronize().ok();
        }
        self.unpin();
        // SAFETY: the queues are idle, and each handle is live and freed once.
        unsafe {
            self.graphs.iter().for_each(|&graph| _ = sys::cuGraphExecDestroy(graph));
            self.events.iter().for_each(|&event| _ = sys::cuEventDestroy_v2(event));
            self.allocations.iter().for_each(|&address| _ = sys::cuMemFree_v2(address));
            self.pinned.iter().for_each(|&memory| _ = sys::cuMemFreeHost(memory.cast()));
            self.modules.iter().for_each(|&module| _ = sys::cuModuleUnload(module));
            streams.for_each(|stream| _ = sys::cuStreamDestroy_v2(stream));
        }
    }
}

fn create_stream() -> DriverResult<sys::CUstream> {
    let mut stream = ptr::null_mut();
    // SAFETY: the pointer is to a live handle.
    unsafe { cuda!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
    Ok(stream)
}

fn checked(function: &str, status: sys::CUresult) -> DriverResult {
    status.result().map_err(|error: DriverError| {
        let description = error.error_string().map_or("unknown error".into(), CStr::to_string_lossy);
        format!("{description} (error {} from {function})", status as u32)
    })
}
