//! A stand-in for `libamdhip64.so`, or with `--cfg musa` for `libmusa.so`. With `--cfg bare` as well,
//! it lacks every function that MUSA is not known to have.
//!
//! There are two GPUs, whose memory is host memory. A module lists host kernels as lines of
//! `name address`. Queued work runs as late as the API allows, so that a missing wait gives wrong
//! results, and a call fails if it uses an object of any GPU but the thread's current one.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn, unused)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

type Status = u32;
type Work = Rc<dyn Fn()>;
type Kernel = unsafe extern "C" fn(*const usize, *mut u8, u32, u32, u32);

const INVALID: Status = 1;
const INJECTED: Status = 999;
const GPUS: usize = 2;
/// The owner of pinned memory.
const HOST: usize = GPUS;

static LIVE_OBJECTS: AtomicI64 = AtomicI64::new(0);
/// Each allocation and its owner.
static MEMORY: Mutex<Vec<(Range<usize>, usize)>> = Mutex::new(Vec::new());
static CALLED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
static FAILING: Mutex<String> = Mutex::new(String::new());

thread_local! {
    static GPU: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Stream {
    gpu: usize,
    queue: Vec<Work>,
    done: usize,
    recording: Option<Vec<Work>>,
}

struct Event {
    gpu: usize,
    timed: bool,
    place: Option<(*mut Stream, usize)>,
}

struct Function {
    gpu: usize,
    name: String,
    kernel: Kernel,
}

macro_rules! require {
    ($condition:expr) => {
        if !$condition {
            return INVALID;
        }
    };
}

/// Defines functions that succeed unless they return early, each under its HIP or its MUSA name.
macro_rules! api {
    ($(fn $hip:ident | $musa:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[cfg_attr(not(musa), unsafe(export_name = stringify!($hip)))]
        #[cfg_attr(musa, unsafe(export_name = stringify!($musa)))]
        unsafe extern "C" fn $hip($($argument: $type),*) -> Status {
            let name = if cfg!(musa) { stringify!($musa) } else { stringify!($hip) };
            CALLED.lock().unwrap().insert(name);
            if *FAILING.lock().unwrap() == name {
                return INJECTED;
            }
            $body
            0
        }
    )*};
}

#[unsafe(no_mangle)]
extern "C" fn live_objects() -> i64 {
    LIVE_OBJECTS.load(Relaxed)
}

/// The functions called since the last time, separated by spaces.
#[unsafe(no_mangle)]
extern "C" fn called() -> *const c_char {
    CString::new(Vec::from_iter(std::mem::take(&mut *CALLED.lock().unwrap())).join(" ")).unwrap().into_raw()
}

/// Makes this function fail, and no other. With `recording`, work is queued where it should be recorded.
#[unsafe(no_mangle)]
unsafe extern "C" fn fail(name: *const c_char) {
    *FAILING.lock().unwrap() = CStr::from_ptr(name).to_string_lossy().into_owned();
}

#[cfg(not(musa))]
#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(status: Status) -> *const c_char {
    error_text(status)
}

#[cfg(musa)]
#[unsafe(no_mangle)]
extern "C" fn muGetErrorString(status: Status, text: &mut *const c_char) -> Status {
    *text = error_text(status);
    0
}

#[cfg(not(musa))]
api! {
    fn hipSetDevice | none(gpu: u32) { require!((gpu as usize) < GPUS); GPU.set(gpu as usize); }
    fn hipGetDeviceProperties | none(properties: &mut [u8; 792], _: u32) {
        properties[..10].copy_from_slice(b"gfx names\0");
        properties[396..419].copy_from_slice(b"gfx906:sramecc+:xnack-\0");
    }
    fn hipStreamBeginCapture | none(stream: &mut Stream, mode: u32) {
        require!(stream.gpu == GPU.get() && mode == 1 && stream.recording.replace(Vec::new()).is_none());
    }
    fn hipStreamEndCapture | none(stream: &mut Stream, graph: &mut *mut Vec<Work>) {
        let Some(work) = stream.recording.take() else { return INVALID };
        *graph = create(work);
    }
    fn hipGraphInstantiate | none(instance: &mut *mut Vec<Work>, graph: &Vec<Work>, _: usize, _: usize, _: usize) {
        *instance = create(graph.clone());
    }
    fn hipGraphLaunch | none(instance: &Vec<Work>, stream: &mut Stream) {
        require!(stream.gpu == GPU.get());
        stream.queue.extend(instance.iter().cloned());
    }
    fn hipGraphDestroy | none(graph: *mut Vec<Work>) { destroy(graph); }
    fn hipGraphExecDestroy | none(instance: *mut Vec<Work>) { destroy(instance); }
}

#[cfg(musa)]
api! {
    fn capability | muDeviceComputeCapability(major: &mut i32, minor: &mut i32, device: i32) {
        require!(device >= 100);
        (*major, *minor) = (2, if cfg!(bare) { 1 } else { 2 });
    }
    fn retain | muDevicePrimaryCtxRetain(context: &mut usize, device: i32) {
        *context = device as usize * 2;
        LIVE_OBJECTS.fetch_add(1, Relaxed);
    }
    fn enter | muCtxSetCurrent(context: usize) { require!(context >= 200); GPU.set(context / 2 - 100); }
}

#[cfg(all(musa, not(bare)))]
api! {
    fn release | muDevicePrimaryCtxRelease_v2(_: i32) { LIVE_OBJECTS.fetch_sub(1, Relaxed); }
}

api! {
    fn hipInit | muInit(flags: u32) { require!(flags == 0); }
    fn hipGetDeviceCount | muDeviceGetCount(count: &mut i32) { *count = GPUS as i32; }
    fn hipDeviceGet | muDeviceGet(device: &mut i32, ordinal: i32) { *device = 100 + ordinal; }
    fn hipDeviceGetName | muDeviceGetName(name: &mut [u8; 9], _: i32, device: i32) {
        require!(device >= 100);
        *name = *b"Stand-in\0";
    }
    fn hipMalloc | muMemAlloc_v2(address: &mut usize, bytes: usize) {
        require!(bytes > 0 && GPU.get() < GPUS);
        *address = allocate(bytes, GPU.get());
    }
    fn hipFree | muMemFree_v2(address: usize) { require!(free(address, false)); }
    fn hipMemsetD8Async | muMemsetD8Async(to: usize, value: u8, bytes: usize, stream: &mut Stream) {
        require!(stream.gpu == GPU.get() && holds(to, bytes, stream.gpu));
        stream.push(Rc::new(move || (to as *mut u8).write_bytes(value, bytes)));
    }
    fn hipMemcpyHtoD | muMemcpyHtoD_v2(to: usize, from: usize, bytes: usize) {
        require!(holds(to, bytes, GPU.get()));
        copy(to, from, bytes);
    }
    fn hipMemcpyDtoH | muMemcpyDtoH_v2(to: usize, from: usize, bytes: usize) {
        require!(holds(from, bytes, GPU.get()));
        copy(to, from, bytes);
    }
    fn hipStreamCreateWithFlags | muStreamCreate(stream: &mut *mut Stream, _: u32) {
        *stream = create(Stream { gpu: GPU.get(), queue: Vec::new(), done: 0, recording: None });
    }
    fn hipStreamSynchronize | muStreamSynchronize(stream: &mut Stream) {
        require!(stream.gpu == GPU.get() && stream.recording.is_none());
        stream.run_to(stream.queue.len());
    }
    fn hipModuleLoadData | muModuleLoadData(module: &mut *mut Vec<Function>, image: *const c_char) {
        let parse = |line: &str| {
            let (name, address) = line.split_once(' ')?;
            let kernel = std::mem::transmute::<usize, Kernel>(address.parse().ok()?);
            Some(Function { gpu: GPU.get(), name: name.into(), kernel })
        };
        let text = CStr::from_ptr(image).to_string_lossy();
        let lines = text.strip_prefix(if cfg!(musa) { "\x7fELF" } else { "" });
        let Some(functions) = lines.and_then(|lines| lines.lines().map(parse).collect()) else { return INVALID };
        *module = create(functions);
    }
    fn hipModuleGetFunction | muModuleGetFunction(found: &mut *mut Function, module: &mut Vec<Function>, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let Some(function) = module.iter_mut().find(|function| function.name == name) else { return INVALID };
        *found = function;
    }
    fn hipModuleUnload | muModuleUnload(module: *mut Vec<Function>) { destroy(module); }
    fn hipModuleLaunchKernel | muLaunchKernel(
        function: &Function, across: u32, down: u32, deep: u32, threads: u32, y: u32, z: u32, shared: u32,
        stream: &mut Stream, parameters: *const &usize, extra: Option<&[usize; 5]>
    ) {
        require!(function.gpu == GPU.get() && stream.gpu == GPU.get());
        require!(across * down > 0 && (1..=1024).contains(&threads) && [deep, y, z, shared] == [1, 1, 1, 0]);
        let count = if function.name == "repack" { 2 } else { 4 };
        let arguments: Vec<usize> = match extra {
            None if cfg!(musa) => (0..count).map(|index| **parameters.add(index)).collect(),
            Some(&[1, buffer, 2, size, 3]) if cfg!(not(musa)) && parameters.is_null() => {
                require!(*(size as *const usize) == 8 * count);
                std::slice::from_raw_parts(buffer as *const usize, count).to_vec()
            }
            _ => return INVALID,
        };
        require!(arguments.iter().all(|&address| holds(address, 1, stream.gpu)));
        let kernel = function.kernel;
        stream.push(Rc::new(move || {
            for block in 0..across * down {
                kernel(arguments.as_ptr(), std::ptr::null_mut(), block % across, block / across, 1);
            }
        }));
    }
}

#[cfg(not(bare))]
api! {
    fn hipMemGetInfo | muMemGetInfo_v2(free: &mut usize, total: &mut usize) { (*free, *total) = (1 << 30, 2 << 30); }
    fn hipHostMalloc | muMemHostAlloc(address: &mut usize, bytes: usize, flags: u32) {
        require!(bytes > 0 && flags == 1);
        *address = allocate(bytes, HOST);
    }
    fn hipHostFree | muMemFreeHost(address: usize) { require!(free(address, true)); }
    fn hipMemcpyHtoDAsync | muMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: &mut Stream) {
        require!(stream.gpu == GPU.get() && holds(to, bytes, stream.gpu) && holds(from, bytes, HOST));
        stream.push(Rc::new(move || copy(to, from, bytes)));
    }
    fn hipMemcpyDtoHAsync | muMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: &mut Stream) {
        require!(stream.gpu == GPU.get() && holds(to, bytes, HOST) && holds(from, bytes, stream.gpu));
        stream.push(Rc::new(move || copy(to, from, bytes)));
    }
    fn hipStreamDestroy | muStreamDestroy_v2(stream: *mut Stream) { destroy(stream); }
    fn hipEventCreateWithFlags | muEventCreate(event: &mut *mut Event, flags: u32) {
        *event = create(Event { gpu: GPU.get(), timed: flags & 2 == 0, place: None });
    }
    fn hipEventDestroy | muEventDestroy_v2(event: *mut Event) { destroy(event); }
    fn hipEventRecord | muEventRecord(event: &mut Event, stream: *mut Stream) {
        require!(event.gpu == (*stream).gpu && (*stream).recording.is_none());
        require!(event.place.is_none_or(|(stream, place)| (*stream).done >= place));
        event.place = Some((stream, (*stream).queue.len()));
    }
    fn hipEventSynchronize | muEventSynchronize(event: &Event) {
        if let Some((stream, place)) = event.place {
            (*stream).run_to(place);
        }
    }
    fn hipEventElapsedTime | muEventElapsedTime(milliseconds: &mut f32, start: &Event, end: &Event) {
        let is_ready = |event: &Event| event.timed && event.place.is_some_and(|(stream, place)| (*stream).done >= place);
        require!(is_ready(start) && is_ready(end));
        *milliseconds = 0.5;
    }
}

impl Stream {
    fn push(&mut self, work: Work) {
        let records = *FAILING.lock().unwrap() != "recording";
        self.recording.as_mut().filter(|_| records).unwrap_or(&mut self.queue).push(work);
    }

    fn run_to(&mut self, end: usize) {
        while self.done < end {
            self.queue[self.done]();
            self.done += 1;
        }
    }
}

fn error_text(status: Status) -> *const c_char {
    if status == INJECTED { c"injected failure" } else { c"invalid argument" }.as_ptr()
}

unsafe fn copy(to: usize, from: usize, bytes: usize) {
    (to as *mut u8).copy_from(from as *const u8, bytes);
}

fn create<T>(object: T) -> *mut T {
    LIVE_OBJECTS.fetch_add(1, Relaxed);
    Box::into_raw(Box::new(object))
}

unsafe fn destroy<T>(object: *mut T) {
    LIVE_OBJECTS.fetch_sub(1, Relaxed);
    drop(Box::from_raw(object));
}

/// New memory is full of NaN. It is never reused, so stale addresses are always refused.
fn allocate(bytes: usize, owner: usize) -> usize {
    LIVE_OBJECTS.fetch_add(1, Relaxed);
    let start = (vec![0xffu8; bytes + 256].leak().as_mut_ptr() as usize).next_multiple_of(256);
    MEMORY.lock().unwrap().push((start..start + bytes, owner));
    start
}

fn free(address: usize, pinned: bool) -> bool {
    let mut memory = MEMORY.lock().unwrap();
    let index = memory.iter().position(|(range, owner)| (range.start, *owner == HOST) == (address, pinned));
    index.map(|index| (memory.remove(index), LIVE_OBJECTS.fetch_sub(1, Relaxed))).is_some()
}

fn holds(address: usize, bytes: usize, owner: usize) -> bool {
    let memory = MEMORY.lock().unwrap();
    memory.iter().any(|(range, other)| *other == owner && range.start <= address && address + bytes <= range.end)
}
