//! A stand-in for `libcuda.so`, which the engine's tests build and load.
//!
//! Device memory is host memory, and a module lists host kernels as lines of `name address`. Queued
//! work runs as late as the API allows, so that a missing wait gives wrong results. A call that
//! breaks one of the API's rules fails.
//!
//! A module may also be PTX, which does not run. Its launches are written to the file `STAND_IN_LOG`,
//! and its self-test yields the words in `STAND_IN_SELF_TEST`. The runtime's own copying kernel copies.
//!
//! `STAND_IN_GPUS` lists the GPUs, each as the fields of a [`Gpu`] between colons, and `STAND_IN_VERSION` gives the
//! driver's. Contexts and carveouts are written to the file `STAND_IN_EVENTS`.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

type Status = u32;
type Kernel = unsafe extern "C" fn(*const usize, *mut u8, u32, u32, u32);

const COPY_KERNEL: &str = "sinter_copy";
const INVALID: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const LIVE_OBJECTS: usize = 0;
const DIRECT_LAUNCHES: usize = 1;
const EARLY_LAUNCHES: usize = 2;
const REPLAYS: usize = 3;

static COUNTS: [AtomicI64; 4] = [const { AtomicI64::new(0) }; 4];
/// Each allocation, and whether it is on the device.
static MEMORY: Mutex<Vec<(Range<usize>, bool)>> = Mutex::new(Vec::new());

thread_local! {
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone)]
enum Work {
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, value: u8, bytes: usize },
    Launch { kernel: Kernel, grid: [u32; 2], arguments: Vec<usize>, early: bool },
    Ptx { launch: String, arguments: Vec<usize> },
}

#[derive(Default)]
struct Stream {
    queue: Vec<Work>,
    done: usize,
    recording: Option<Vec<Work>>,
}

struct Event {
    timed: bool,
    place: Option<(*mut Stream, usize)>,
}

struct Gpu {
    capability: i32,
    processors: i32,
    /// With none, it has no room for a context.
    free_mib: i32,
    integrated: i32,
    /// Of a multiprocessor.
    shared_kib: i32,
}

struct Function {
    name: String,
    /// Absent for PTX.
    kernel: Option<Kernel>,
    parameters: usize,
    shared_limit: u32,
}

#[repr(C)]
struct Configuration {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: *mut Stream,
    attributes: *const [u32; 3],
    attribute_count: u32,
}

macro_rules! require {
    ($condition:expr) => {
        if !$condition {
            return INVALID;
        }
    };
}

/// Defines functions that succeed unless they return early. The first argument says whether they need
/// a current context.
macro_rules! api {
    ($needs_context:literal, $(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            require!(!$needs_context || CONTEXT.get() != 0);
            $body
            0
        }
    )*};
}

#[unsafe(no_mangle)]
extern "C" fn count(index: usize) -> i64 {
    COUNTS[index].load(Relaxed)
}

api! { false,
    fn cuInit(_: u32) {}
    fn cuDriverGetVersion(version: &mut i32) {
        *version = std::env::var("STAND_IN_VERSION").map_or(12_080, |text| text.parse().unwrap());
    }
    fn cuGetErrorString(status: Status, text: &mut *const c_char) {
        *text = if status == OUT_OF_MEMORY { c"out of memory" } else { c"invalid argument" }.as_ptr();
    }
    fn cuDeviceGetCount(count: &mut i32) { *count = gpus().len() as i32; }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { require!((ordinal as usize) < gpus().len()); *device = ordinal; }
    fn cuDeviceGetName(name: &mut [u8; 9], _: i32, _: i32) { *name = *b"Stand-in\0"; }
    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32) {
        let gpu = &gpus()[device as usize];
        *value = match attribute {
            16 => gpu.processors,
            18 => gpu.integrated,
            // A clock and a bus for 360 GB/s.
            36 => 7_500_000,
            37 => 192,
            75 => gpu.capability / 10,
            76 => gpu.capability % 10,
            81 => gpu.shared_kib << 10,
            97 => (gpu.shared_kib - 1) << 10,
            _ => return INVALID,
        };
    }
    fn cuDevicePrimaryCtxSetFlags_v2(_: i32, _: u32) {}
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) {
        tell(format!("context {device}"));
        if gpus()[device as usize].free_mib == 0 {
            return OUT_OF_MEMORY;
        }
        *context = device as usize + 1;
        add(LIVE_OBJECTS, 1);
    }
    fn cuDevicePrimaryCtxRelease_v2(_: i32) { add(LIVE_OBJECTS, -1); }
    fn cuCtxSetCurrent(context: usize) { CONTEXT.set(context); }
}

api! { true,
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        *free = (gpus()[CONTEXT.get() - 1].free_mib as usize) << 20;
        *total = 2 * *free;
    }
    fn cuMemAlloc_v2(address: &mut usize, bytes: usize) { require!(bytes > 0); *address = allocate(bytes, true); }
    fn cuMemHostAlloc(address: &mut usize, bytes: usize, _: u32) {
        require!(bytes > 0);
        *address = allocate(bytes, false);
    }
    fn cuMemFree_v2(address: usize) { require!(free(address, true)); }
    fn cuMemFreeHost(address: usize) { require!(free(address, false)); }
    fn cuMemsetD8Async(to: usize, value: u8, bytes: usize, stream: &mut Stream) {
        require!(holds(to, bytes, true));
        stream.work().push(Work::Fill { to, value, bytes });
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: &mut Stream) {
        require!(holds(to, bytes, true) && holds(from, bytes, false));
        stream.work().push(Work::Copy { to, from, bytes });
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: &mut Stream) {
        require!(holds(to, bytes, false) && holds(from, bytes, true));
        stream.work().push(Work::Copy { to, from, bytes });
    }

    fn cuModuleLoadDataEx(module: &mut *mut Vec<Function>, image: *const c_char, count: u32, options: &[u32; 2], values: &[*mut u8; 2]) {
        require!(count == 2 && *options == [5, 6] && values[1] as usize > 32);
        let parse = |line: &str| {
            let (name, address) = line.split_once(' ')?;
            let kernel = std::mem::transmute::<usize, Kernel>(address.parse().ok()?);
            let parameters = if name == "repack" { 2 } else { 4 };
            Some(Function { name: name.into(), kernel: Some(kernel), parameters, shared_limit: 48 << 10 })
        };
        let text = CStr::from_ptr(image).to_string_lossy();
        let Some(functions) = ptx_functions(&text).or_else(|| text.lines().map(parse).collect()) else {
            let log = b"line 1: syntax error\0";
            values[0].copy_from(log.as_ptr(), log.len());
            return INVALID;
        };
        *module = create(functions);
    }
    fn cuModuleUnload(module: *mut Vec<Function>) { destroy(module); }
    fn cuModuleGetFunction(found: &mut *mut Function, module: &mut Vec<Function>, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let Some(function) = module.iter_mut().find(|function| function.name == name) else { return INVALID };
        *found = function;
    }
    fn cuFuncSetAttribute(function: &mut Function, attribute: u32, value: u32) {
        // The limit of shared memory, or its preferred share in percent.
        require!(attribute == 8 || attribute == 9 && value <= 100);
        if attribute == 8 {
            function.shared_limit = value;
        } else {
            tell(format!("carveout {} {value}", function.shared_limit));
        }
    }
    fn cuLaunchKernelEx(launch: &Configuration, function: &Function, parameters: *const &usize, extra: usize) {
        let stream = &mut *launch.stream;
        require!(!launch.grid.contains(&0) && (1..=1024).contains(&launch.block[0]) && extra == 0);
        require!(launch.shared_bytes <= function.shared_limit);
        let early = launch.attribute_count == 1 && *launch.attributes == [6, 0, 1];
        require!(!early || matches!(stream.work().last(), Some(Work::Launch { .. } | Work::Ptx { .. })));
        let arguments: Vec<_> = (0..function.parameters).map(|index| **parameters.add(index)).collect();
        if let (COPY_KERNEL, &[to, from, bytes]) = (&*function.name, &*arguments) {
            let crosses = |down: bool| holds(to, bytes, !down) && holds(from, bytes, down);
            require!((crosses(true) || crosses(false)) && (to | from | bytes) % 4 == 0);
            require!(4 * (launch.grid[0] * launch.block[0]) as usize >= bytes);
            stream.work().push(Work::Copy { to, from, bytes });
            return 0;
        }
        require!(arguments.iter().all(|&address| holds(address, 1, true)));
        add(DIRECT_LAUNCHES, stream.recording.is_none().into());
        let grid = [launch.grid[0], launch.grid[1]];
        let described = || format!("{} {grid:?} {} {}", function.name, launch.block[0], launch.shared_bytes);
        stream.work().push(match function.kernel {
            Some(kernel) => Work::Launch { kernel, grid, arguments, early },
            None => Work::Ptx { launch: described(), arguments },
        });
    }
    fn cuLaunchHostFunc(stream: &Stream, _: usize, _: usize) { require!(stream.recording.is_none()); }

    fn cuStreamCreate(stream: &mut *mut Stream, _: u32) { *stream = create(Stream::default()); }
    fn cuStreamDestroy_v2(stream: *mut Stream) { destroy(stream); }
    fn cuStreamSynchronize(stream: &mut Stream) {
        require!(stream.recording.is_none());
        stream.run_to(stream.queue.len());
    }
    fn cuEventCreate(event: &mut *mut Event, flags: u32) { *event = create(Event { timed: flags & 2 == 0, place: None }); }
    fn cuEventDestroy_v2(event: *mut Event) { destroy(event); }
    fn cuEventRecord(event: &mut Event, stream: *mut Stream) {
        require!((*stream).recording.is_none());
        event.place = Some((stream, (*stream).queue.len()));
    }
    fn cuEventSynchronize(event: &Event) {
        if let Some((stream, place)) = event.place {
            (*stream).run_to(place);
        }
    }
    fn cuEventElapsedTime(milliseconds: &mut f32, start: &Event, end: &Event) {
        let is_ready = |event: &Event| event.timed && event.place.is_some_and(|(stream, place)| (*stream).done >= place);
        require!(is_ready(start) && is_ready(end));
        *milliseconds = 0.5;
    }

    fn cuStreamBeginCapture_v2(stream: &mut Stream, _: u32) { require!(stream.recording.replace(Vec::new()).is_none()); }
    fn cuStreamEndCapture(stream: &mut Stream, graph: &mut *mut Vec<Work>) {
        let Some(work) = stream.recording.take() else { return INVALID };
        *graph = create(work);
    }
    fn cuGraphInstantiateWithFlags(instance: &mut *mut Vec<Work>, graph: &Vec<Work>, _: u64) { *instance = create(graph.clone()); }
    fn cuGraphUpload(_: &Vec<Work>, _: &Stream) {}
    fn cuGraphLaunch(instance: &Vec<Work>, stream: &mut Stream) {
        add(REPLAYS, 1);
        stream.queue.extend(instance.iter().cloned());
    }
    fn cuGraphDestroy(graph: *mut Vec<Work>) { destroy(graph); }
    fn cuGraphExecDestroy(instance: *mut Vec<Work>) { destroy(instance); }
}

impl Stream {
    fn work(&mut self) -> &mut Vec<Work> {
        self.recording.as_mut().unwrap_or(&mut self.queue)
    }

    unsafe fn run_to(&mut self, end: usize) {
        while self.done < end {
            match self.queue[self.done] {
                Work::Copy { to, from, bytes } => (to as *mut u8).copy_from(from as *const u8, bytes),
                Work::Fill { to, value, bytes } => (to as *mut u8).write_bytes(value, bytes),
                Work::Launch { kernel, grid: [across, down], ref arguments, early } => {
                    add(EARLY_LAUNCHES, early.into());
                    for block in 0..across * down {
                        kernel(arguments.as_ptr(), std::ptr::null_mut(), block % across, block / across, 1);
                    }
                }
                Work::Ptx { ref launch, ref arguments } => pretend(launch, arguments),
            }
            self.done += 1;
        }
    }
}

fn ptx_functions(text: &str) -> Option<Vec<Function>> {
    let function = |entry: &str| {
        let (name, parameters) = entry.split_once(')')?.0.split_once('(')?;
        let parameters = parameters.matches(".param ").count();
        Some(Function { name: name.into(), kernel: None, parameters, shared_limit: 48 << 10 })
    };
    let entries = text.split_once(".entry ")?.1;
    if !entries.starts_with(COPY_KERNEL) {
        log(format!("{} bytes of PTX", text.len()));
    }
    entries.split(".entry ").map(function).collect()
}

/// Addresses are numbered as they first appear, since the runtime may lay out regions as it likes. Each
/// comes with the three words that it points to, unless they are zero.
unsafe fn pretend(launch: &str, arguments: &[usize]) {
    static ADDRESSES: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    if launch.starts_with("self_test") {
        let words = std::env::var("STAND_IN_SELF_TEST").unwrap();
        let words = words.split(['[', ',', ' ', ']']).filter_map(|word| word.parse().ok());
        return words.enumerate().for_each(|(index, word)| *(arguments[1] as *mut u32).add(index) = word);
    }
    let (mut line, mut addresses) = (launch.to_owned(), ADDRESSES.lock().unwrap());
    for &address in arguments {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
        line += &format!(" @{}", addresses.iter().position(|&known| known == address).unwrap());
        let words = (address as *const [u32; 3]).read_unaligned();
        if words != [0; 3] {
            line += &format!("={:x},{:x},{:x}", words[0], words[1], words[2]);
        }
    }
    log(line);
}

fn log(line: String) {
    let path = std::env::var_os("STAND_IN_LOG").unwrap();
    writeln!(std::fs::File::options().append(true).open(path).unwrap(), "{line}").unwrap();
}

fn tell(event: String) {
    if let Some(path) = std::env::var_os("STAND_IN_EVENTS") {
        writeln!(std::fs::File::options().append(true).open(path).unwrap(), "{event}").unwrap();
    }
}

fn gpus() -> Vec<Gpu> {
    let parse = |text: &str| {
        let fields: Vec<i32> = text.split(':').map(|field| field.parse().unwrap()).collect();
        let [capability, processors, free_mib, integrated, shared_kib] = fields[..] else { panic!("{text}") };
        Gpu { capability, processors, free_mib, integrated, shared_kib }
    };
    std::env::var("STAND_IN_GPUS").unwrap_or("90:132:1024:0:228".into()).split(' ').map(parse).collect()
}

fn add(count: usize, amount: i64) {
    COUNTS[count].fetch_add(amount, Relaxed);
}

fn create<T>(object: T) -> *mut T {
    add(LIVE_OBJECTS, 1);
    Box::into_raw(Box::new(object))
}

unsafe fn destroy<T>(object: *mut T) {
    add(LIVE_OBJECTS, -1);
    drop(Box::from_raw(object));
}

/// New memory is full of NaN. It is never reused, so stale addresses are always refused.
fn allocate(bytes: usize, on_device: bool) -> usize {
    add(LIVE_OBJECTS, 1);
    let start = (vec![0xffu8; bytes + 256].leak().as_mut_ptr() as usize).next_multiple_of(256);
    MEMORY.lock().unwrap().push((start..start + bytes, on_device));
    start
}

fn free(address: usize, on_device: bool) -> bool {
    let mut memory = MEMORY.lock().unwrap();
    let index = memory.iter().position(|(range, side)| (range.start, *side) == (address, on_device));
    index.map(|index| (memory.remove(index), add(LIVE_OBJECTS, -1))).is_some()
}

fn holds(address: usize, bytes: usize, on_device: bool) -> bool {
    let memory = MEMORY.lock().unwrap();
    memory
        .iter()
        .any(|(range, side)| *side == on_device && range.start <= address && address + bytes <= range.end)
}
