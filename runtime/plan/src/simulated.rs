//! How the simulated GPU calls a plan's kernels, and how they call back.
//!
//! A kernel is compiled as one GPU thread. Its global pointers are device addresses, which it
//! translates through [`Block::allocations`]. Its local pointers are offsets from [`Block::local`].

/// The first bytes of simulated code. The last one is the version of this interface.
pub const HEADER: [u8; 8] = *b"sinsim\0\x01";

/// One thread of a kernel.
pub type Kernel = unsafe extern "C" fn(thread: *const Thread);

pub const MAX_ARGUMENTS: usize = 64;

/// The bits of a device address above this one choose an entry of [`Block::allocations`].
pub const ALLOCATION_SHIFT: u32 = 48;

/// Words from one of a thread's exchange registers to the next.
pub const EXCHANGE_STRIDE: usize = 32;

/// The most columns of a [`Collective::Wgmma`].
pub const MAX_WGMMA_COLUMNS: usize = 256;

/// The right operand of a [`Collective::Wgmma`] is transposed.
pub const WGMMA_TRANSPOSED: u32 = 1 << 16;

/// The left operand of a [`Collective::Wgmma`] is in local memory. Its four registers hold the address.
pub const WGMMA_LOCAL_LEFT: u32 = 1 << 17;

/// The operands of the widest collective.
pub const EXCHANGE_REGISTERS: usize = 5 + MAX_WGMMA_COLUMNS / 2;

/// A thread whose loops turn this often in all is taken to be stuck.
pub const MAX_LOOP_TURNS: u32 = 1 << 26;

#[repr(C)]
pub struct Thread {
    pub block: *const Block,
    /// Holds the operands of a [`Collective`] in order. Its results replace the last of them; those
    /// of [`Collective::LoadTiles`] start at the first register.
    pub exchange: *mut u32,
    pub index: u32,
}

#[repr(C)]
pub struct Block {
    pub host: Host,
    /// [`MAX_ARGUMENTS`] device addresses.
    pub arguments: *const u64,
    /// An entry for every value of `address >> ALLOCATION_SHIFT`.
    pub allocations: *const Allocation,
    /// Turns the host address of a table in the code into its device address, by wrapping addition.
    pub code_to_device: u64,
    pub local: *mut u8,
    /// An aligned local access below this offset needs no [`Host::check`].
    pub local_unchecked: u64,
    pub x: u32,
    pub y: u32,
}

/// All zero where nothing is allocated.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct Allocation {
    /// Turns a device address into a host address, by wrapping addition.
    pub device_to_host: u64,
    /// The first device address that cannot be read.
    pub read_end: u64,
    /// The first device address that cannot be written.
    pub write_end: u64,
}

/// The simulator's functions. One that finds a fault does not return.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Host {
    /// Judges an access that has failed the kernel's own quick test.
    pub check: unsafe extern "C" fn(thread: *const Thread, address: u64, access: Access, bytes: u32),
    /// Waits for the other threads that take part. `site` tells apart the statements of a kernel.
    pub meet: unsafe extern "C" fn(thread: *const Thread, collective: Collective, parameter: u32, site: u32),
    pub signal: unsafe extern "C" fn(thread: *const Thread, signal: Signal, parameter: u32),
    pub copy_start: unsafe extern "C" fn(thread: *const Thread, local: u64, global: u64),
    pub exp2: extern "C" fn(x: f32) -> f32,
    pub pack_halves: unsafe extern "C" fn(low: f32, high: f32) -> u32,
    pub halves_sub: unsafe extern "C" fn(a: u32, b: u32) -> u32,
    pub halves_mul_add: unsafe extern "C" fn(a: u32, b: u32, c: u32) -> u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Access {
    GlobalRead,
    GlobalWrite,
    LocalRead,
    LocalWrite,
}

/// The kernel IR's operations of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Collective {
    Barrier,
    /// The parameter is the mask.
    ShuffleXor,
    /// The parameter is 1 to transpose.
    LoadTiles,
    Mma,
    /// The parameter is the number of columns, plus any of [`WGMMA_TRANSPOSED`] and [`WGMMA_LOCAL_LEFT`].
    Wgmma,
    /// The parameter is a lane's words of each factor: 8, 4, or 2 in a wave of 64.
    Wmma,
}

/// The kernel IR's operations of the same names. The parameter of a wait is the number of groups
/// that may stay unfinished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Signal {
    CopyCommit,
    CopyWait,
    WgmmaFence,
    WgmmaCommit,
    WgmmaWait,
    ProxyFence,
    /// The thread has reached [`MAX_LOOP_TURNS`].
    Stuck,
}
