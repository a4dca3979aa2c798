//! HIP and MUSA behind the driver interface. Their libraries are found at run time.

mod api;
mod graphs;
mod hip;
mod musa;
mod musa_sdk;

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::ptr;
use std::time::{Duration, Instant};

pub(super) use hip::Hip;
use memmap2::MmapMut;
pub(super) use musa::Musa;
pub use musa_sdk::finish_musa_code;
use sinter_plan::Kernel;

use self::api::{
    Core, Events, GraphCalls, Handle, Library, MemoryQuery, Naming, QueuedCopies, Registration, Status,
    StreamCleanup, StreamOrder,
};
use super::LocalGpu;
use super::driver::{Driver, DriverResult, Event, Graphs, Queue, pack_ranges};

/// Pinned memory that every GPU can copy.
const PORTABLE: c_uint = 1;
const EVENT_WITHOUT_TIMING: c_uint = 2;
const ALREADY_REGISTERED: Status = 712;

/// Calls a [`api::Function`] of a [`Vendor`], and names it in the error.
macro_rules! call {
    ($vendor:expr, $function:expr $(, $argument:expr)*) => {
        $vendor.checked($function.name, ($function.pointer)($($argument),*))
    };
}
use call;

/// Where one vendor's library differs from the other's.
pub(super) trait Vendor {
    const NAME: &str;
    const NAMING: Naming;

    fn library(&self) -> Library;

    /// A static C string, or null.
    fn error_text(&self, status: Status) -> *const c_char;

    /// The driver's name and version, if it tells.
    fn version(&self) -> Option<String> {
        None
    }

    /// Takes a GPU. If the plan's code cannot run on it, gives the target that suits it.
    fn attach(&mut self, ordinal: c_int, device: c_int) -> DriverResult<Option<String>>;

    /// Directs the calling thread's later calls to the GPU.
    fn enter(&self) -> DriverResult;

    /// What the driver loads, given a plan's code.
    fn image(&self, code: &[u8]) -> DriverResult<Vec<u8>> {
        Ok(code.to_vec())
    }

    /// Gives `launch` the last two parameters of the driver's function.
    fn pass_arguments(
        &mut self,
        arguments: &[u64],
        launch: impl FnOnce(*mut Handle, *mut Handle) -> Status,
    ) -> Status;

    fn checked(&self, function: &str, status: Status) -> DriverResult {
        if status == 0 {
            return Ok(());
        }
        let text = self.error_text(status);
        // SAFETY: it is a static C string.
        let text = if text.is_null() { c"unknown error" } else { unsafe { CStr::from_ptr(text) } };
        Err(format!("{} (error {status} from {function})", text.to_string_lossy()))
    }
}

pub(super) struct HipMusa<V: Vendor> {
    core: Core,
    /// Without these, a copy waits for the queue and ends before it returns.
    copies: Option<QueuedCopies>,
    /// Without these, recording an event waits for the queue.
    event_calls: Option<Events>,
    /// Without these, every step queues its launches one by one.
    graph_calls: Option<GraphCalls>,
    graphs: Vec<Handle>,
    /// Without this, one stream serves as both queues.
    order: Option<StreamOrder>,
    /// That of the queue in use, and that of each [`Queue`].
    stream: Handle,
    streams: [Handle; 2],
    /// The start of the range that it has pinned.
    registered: Option<(Registration, *mut u8)>,
    /// A driver may read the image for as long as its module is loaded.
    module: Option<(Handle, Vec<u8>)>,
    /// Each kernel's function and threads.
    functions: Vec<(Handle, u32)>,
    allocations: Vec<u64>,
    pinned: Vec<*mut u8>,
    pageable: Vec<MmapMut>,
    events: Vec<(Handle, Instant)>,
    vendor: V,
}

impl<V: Vendor> HipMusa<V> {
    /// The error completes "this plan needs ..., but".
    pub fn open(mut vendor: V, ordinal: u32) -> DriverResult<Self> {
        let (library, mut stream) = (vendor.library(), ptr::null_mut());
        let (core, gpus) = start(&vendor)?;
        if ordinal >= gpus {
            return Err(format!("there is no GPU {ordinal}: the {} driver finds {gpus}", V::NAME));
        }
        let (device, name) = identify(&vendor, core, ordinal)?;
        if let Some(target) = vendor.attach(ordinal as c_int, device)? {
            return Err(format!(
                "GPU {ordinal} ({name}) is another kind; compile again with --target {target}"
            ));
        }
        vendor.enter()?;
        // SAFETY: the pointer is to a live handle. With no flags, the stream also waits for copies
        // that are made outside any stream.
        unsafe { call!(vendor, core.create_stream, &mut stream, 0) }?;
        Ok(Self {
            core,
            copies: QueuedCopies::find(library, V::NAMING).ok(),
            event_calls: Events::find(library, V::NAMING).ok(),
            graph_calls: GraphCalls::find(library, V::NAMING).ok().filter(|_| V::NAMING == Naming::Hip),
            graphs: Vec::with_capacity(256),
            order: Events::find(library, V::NAMING).and(StreamOrder::find(library, V::NAMING)).ok(),
            stream,
            streams: [stream, ptr::null_mut()],
            registered: None,
            module: None,
            functions: Vec::new(),
            allocations: Vec::new(),
            pinned: Vec::new(),
            pageable: Vec::new(),
            events: Vec::new(),
            vendor,
        })
    }

    /// The local GPUs, at least one. `vendor` is for code that none of them runs, so it attaches to none.
    pub fn list(mut vendor: V) -> DriverResult<Vec<LocalGpu>> {
        let (core, gpus) = start(&vendor)?;
        let describe = |ordinal: u32| {
            let (device, product) = identify(&vendor, core, ordinal)?;
            let target = vendor.attach(ordinal as c_int, device)?.unwrap_or_default();
            let name = format!("{}{ordinal}", V::NAME);
            Ok(LocalGpu { name, ordinal, product, target, driver: vendor.version(), ..LocalGpu::default() })
        };
        (0..gpus).map(describe).collect()
    }

    /// Whether a GPU is there, and runs the vendor's code.
    pub fn runs(mut vendor: V, ordinal: u32) -> bool {
        let found = start(&vendor).and_then(|(core, _)| identify(&vendor, core, ordinal));
        found.and_then(|(device, _)| vendor.attach(ordinal as c_int, device)) == Ok(None)
    }

    /// The vendor, ready for calls from this thread.
    fn entered(&self) -> DriverResult<&V> {
        self.vendor.enter().map(|()| &self.vendor)
    }

    fn function(&self, module: Handle, kernel: &Kernel) -> DriverResult<(Handle, u32)> {
        let name = CString::new(kernel.name.as_str()).map_err(|error| error.to_string())?;
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded, the name is a C string, and the pointer is to a live handle.
        unsafe { call!(self.vendor, self.core.find_kernel, &mut handle, module, name.as_ptr()) }?;
        Ok((handle, kernel.threads))
    }
}

impl<V: Vendor> Driver for HipMusa<V> {
    fn free_bytes(&mut self) -> DriverResult<Option<u64>> {
        let Ok(query) = MemoryQuery::find(self.vendor.library(), V::NAMING) else { return Ok(None) };
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(self.entered()?, query.free_and_total, &mut free, &mut total) }?;
        Ok(Some(free as u64))
    }

    fn allocate(&mut self, sizes: &[u64]) -> DriverResult<Vec<u64>> {
        let (offsets, bytes) = pack_ranges(sizes);
        let mut start = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self.entered()?, self.core.allocate, &mut start, bytes as usize) }
            .map_err(|reason| format!("cannot allocate {} MiB: {reason}", bytes.div_ceil(1 << 20)))?;
        self.allocations.push(start);
        // Whatever a kernel reads past the rows in use is then the same in every run.
        self.zero(start, bytes)?;
        Ok(offsets.into_iter().map(|offset| start + offset).collect())
    }

    fn free(&mut self, address: u64) -> DriverResult {
        // SAFETY: a device address is no host pointer; the driver checks it.
        unsafe { call!(self.entered()?, self.core.free, address) }?;
        self.allocations.retain(|&other| other != address);
        Ok(())
    }

    fn allocate_pinned(&mut self, bytes: u64) -> DriverResult<*mut u8> {
        let refusal = |reason| format!("cannot pin {} MiB of host memory: {reason}", bytes.div_ceil(1 << 20));
        let Some(copies) = self.copies else {
            let mut memory = MmapMut::map_anon(bytes as usize).map_err(|error| refusal(error.to_string()))?;
            let start = memory.as_mut_ptr();
            self.pageable.push(memory);
            return Ok(start);
        };
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is to a live pointer, and the memory that it then names has `bytes` bytes.
        unsafe {
            call!(self.entered()?, copies.allocate, &mut memory, bytes as usize, PORTABLE)
                .map_err(refusal)?;
            memory.write_bytes(0, bytes as usize);
        }
        self.pinned.push(memory);
        Ok(memory)
    }

    unsafe fn free_pinned(&mut self, memory: *mut u8) -> DriverResult {
        if let Some(copies) = self.copies {
            // SAFETY: the caller's promise.
            unsafe { call!(self.entered()?, copies.free, memory) }?;
        }
        self.pinned.retain(|&other| other != memory);
        self.pageable.retain(|other| other.as_ptr() != memory);
        Ok(())
    }

    fn load(&mut self, code: &[u8], kernels: &[Kernel]) -> DriverResult {
        let (image, mut module) = (self.vendor.image(code)?, ptr::null_mut());
        // SAFETY: the image is a whole file from a plan whose hashes were checked, and outlives the module.
        unsafe { call!(self.entered()?, self.core.load_module, &mut module, image.as_ptr()) }
            .map_err(|reason| format!("the driver rejects the plan's code: {reason}"))?;
        self.module = Some((module, image));
        let function = |kernel: &Kernel| {
            self.function(module, kernel).map_err(|reason| format!("kernel {}: {reason}", kernel.name))
        };
        self.functions = kernels.iter().map(function).collect::<DriverResult<_>>()?;
        Ok(())
    }

    fn zero(&mut self, address: u64, bytes: u64) -> DriverResult {
        // SAFETY: the stream is live, and no host memory is involved.
        unsafe { call!(self.entered()?, self.core.fill, address, 0, bytes as usize, self.stream) }
    }

    unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(copies) = self.copies else {
                self.synchronize()?;
                return call!(self.vendor, self.core.upload, to, from, bytes as usize);
            };
            call!(self.entered()?, copies.upload, to, from, bytes as usize, self.stream)
        }
    }

    unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(copies) = self.copies else {
                self.synchronize()?;
                return call!(self.vendor, self.core.download, to, from, bytes as usize);
            };
            call!(self.entered()?, copies.download, to, from, bytes as usize, self.stream)
        }
    }

    /// A kernel's shared memory is part of its code, so a launch adds none.
    fn launch(&mut self, kernel: u32, [x, y]: [u32; 2], arguments: &[u64], _early: bool) -> DriverResult {
        self.vendor.enter()?;
        let ((function, threads), launch, stream) =
            (self.functions[kernel as usize], self.core.launch, self.stream);
        // SAFETY: the plan gives one address for each parameter of the kernel, and the driver copies
        // them before it returns.
        let status = self.vendor.pass_arguments(arguments, |parameters, extra| unsafe {
            (launch.pointer)(function, x, y, 1, threads, 1, 1, 0, stream, parameters, extra)
        });
        self.vendor.checked(launch.name, status)
    }

    fn synchronize(&mut self) -> DriverResult {
        // SAFETY: the stream is live.
        unsafe { call!(self.entered()?, self.core.await_stream, self.stream) }
    }

    fn create_event(&mut self, timed: bool) -> DriverResult<Event> {
        let mut event = ptr::null_mut();
        if let Some(calls) = self.event_calls {
            let flags = if timed { 0 } else { EVENT_WITHOUT_TIMING };
            // SAFETY: the pointer is to a live handle.
            unsafe { call!(self.entered()?, calls.create, &mut event, flags) }?;
        }
        self.events.push((event, Instant::now()));
        Ok(Event(self.events.len() - 1))
    }

    fn record(&mut self, event: Event) -> DriverResult {
        let Some(calls) = self.event_calls else {
            return self.synchronize().map(|()| self.events[event.0].1 = Instant::now());
        };
        // HIP leaves it undefined to record an event that the queue has yet to reach.
        self.await_event(event)?;
        // SAFETY: the event and the stream are live.
        unsafe { call!(self.entered()?, calls.record, self.events[event.0].0, self.stream) }
    }

    fn await_event(&mut self, event: Event) -> DriverResult {
        let Some(calls) = self.event_calls else { return Ok(()) };
        // SAFETY: the event is live.
        unsafe { call!(self.entered()?, calls.wait, self.events[event.0].0) }
    }

    unsafe fn pin(&mut self, start: *mut u8, bytes: u64, _is_writable: bool) -> DriverResult {
        let (calls, vendor) = (Registration::find(self.vendor.library(), V::NAMING)?, self.entered()?);
        // SAFETY: the caller's promise.
        match unsafe { (calls.pin.pointer)(start, bytes as usize, PORTABLE) } {
            // Another GPU of the plan has pinned it for all.
            ALREADY_REGISTERED => Ok(()),
            status => vendor.checked(calls.pin.name, status).map(|()| self.registered = Some((calls, start))),
        }
    }

    fn unpin(&mut self) {
        if let Some((calls, start)) = self.registered.take() {
            // SAFETY: the range was registered, and is released once.
            self.entered().and_then(|vendor| unsafe { call!(vendor, calls.unpin, start) }).ok();
        }
    }

    fn use_queue(&mut self, queue: Queue) -> DriverResult {
        if self.order.is_none() {
            return Ok(());
        }
        let mut stream = self.streams[queue as usize];
        if stream.is_null() {
            // SAFETY: the pointer is to a live handle.
            unsafe { call!(self.entered()?, self.core.create_stream, &mut stream, 0) }?;
        }
        (self.stream, self.streams[queue as usize]) = (stream, stream);
        Ok(())
    }

    fn follow(&mut self, event: Event) -> DriverResult {
        let Some(order) = self.order else { return Ok(()) };
        // SAFETY: the event and the stream are live.
        unsafe { call!(self.entered()?, order.follow, self.stream, self.events[event.0].0, 0) }
    }

    fn elapsed(&mut self, start: Event, end: Event) -> DriverResult<Duration> {
        let (start, end, mut milliseconds) = (self.events[start.0], self.events[end.0], 0.0);
        let Some(calls) = self.event_calls else { return Ok(end.1 - start.1) };
        // SAFETY: the events are live, and the pointer is to a live float.
        unsafe { call!(self.entered()?, calls.elapsed, &mut milliseconds, start.0, end.0) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    fn graphs(&mut self) -> Option<&mut dyn Graphs> {
        // A copy that waits for the queue cannot be recorded.
        if self.graph_calls.is_some() && self.copies.is_some() { Some(self) } else { None }
    }
}

impl<V: Vendor> Drop for HipMusa<V> {
    /// Errors are ignored: after a fault in a kernel, every call repeats that fault.
    fn drop(&mut self) {
        let streams = self.streams.into_iter().filter(|stream| !stream.is_null());
        for stream in streams.clone() {
            self.stream = stream;
            self.synchronize().ok();
        }
        self.unpin();
        self.give_up();
        // SAFETY: the queues are idle, and each handle is live and freed once.
        unsafe {
            if let Some(calls) = self.event_calls {
                self.events.iter().for_each(|&(event, _)| _ = (calls.destroy.pointer)(event));
            }
            if let Some(copies) = self.copies {
                self.pinned.iter().for_each(|&memory| _ = (copies.free.pointer)(memory));
            }
            self.allocations.iter().for_each(|&address| _ = (self.core.free.pointer)(address));
            if let Some((module, _)) = self.module {
                (self.core.unload_module.pointer)(module);
            }
            if let Ok(cleanup) = StreamCleanup::find(self.vendor.library(), V::NAMING) {
                streams.for_each(|stream| _ = (cleanup.destroy.pointer)(stream));
            }
        }
    }
}

/// The driver's functions, and its count of GPUs.
fn start<V: Vendor>(vendor: &V) -> DriverResult<(Core, u32)> {
    let (core, mut gpus) = (Core::find(vendor.library(), V::NAMING)?, 0);
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(vendor, core.initialize, 0).and_then(|()| call!(vendor, core.device_count, &mut gpus)) }
        .map_err(|reason| format!("the {} driver does not start, or finds no GPU: {reason}", V::NAME))?;
    if gpus <= 0 {
        return Err(format!("the {} driver finds no GPU", V::NAME));
    }
    Ok((core, gpus as u32))
}

/// A GPU's handle and its name.
fn identify(vendor: &impl Vendor, core: Core, ordinal: u32) -> DriverResult<(c_int, String)> {
    let (mut device, mut name) = (0, [0u8; 256]);
    // SAFETY: each pointer is to a live value, and the name is longer than the length given.
    unsafe {
        call!(vendor, core.device, &mut device, ordinal as c_int)?;
        call!(vendor, core.device_name, name.as_mut_ptr().cast(), 255, device)?;
    }
    Ok((device, CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()))
}
