//! Keeps threads and weights on the memory nodes of a host with several.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::Path;

/// llama.cpp's strategies. On a host with one node they change nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Numa {
    /// Spreads the threads over all nodes, and interleaves the weights' pages among them.
    Distribute,
    /// Keeps threads and weights on the node where the loading thread runs.
    Isolate,
    /// Spreads the threads over the processors that the process was given, and leaves memory to
    /// the policy that it inherited.
    Numactl,
}

/// A strategy applied to one topology. The default pins and places nothing.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Arrangement {
    /// The nodes in use, each with the processors that threads may have there.
    nodes: BTreeMap<usize, Vec<usize>>,
    places_weights: bool,
}

/// What `cpu_set_t` holds, and more nodes than Linux supports.
const MOST_IDS: usize = 1024;

impl Arrangement {
    pub fn of_this_host(strategy: Option<Numa>) -> Self {
        let Some(strategy) = strategy else { return Self::default() };
        // SAFETY: the query has no preconditions.
        let current = usize::try_from(unsafe { libc::sched_getcpu() }).unwrap_or(0);
        Self::new(strategy, Path::new("/sys/devices/system/node"), &allowed_processors(), current)
    }

    /// The processors in use, if the threads are pinned.
    pub fn processors(&self) -> Option<u32> {
        (!self.nodes.is_empty()).then(|| self.nodes.values().map(Vec::len).sum::<usize>() as u32)
    }

    /// The page cache lies wherever a file was first read, so such weights need private memory.
    pub fn places_weights(&self) -> bool {
        self.places_weights
    }

    /// The processors of a thread's node; none if it is not pinned. Each node gets a run of
    /// threads in proportion to its processors.
    pub fn processors_of(&self, thread: u32, threads: u32) -> &[usize] {
        let mut place = (thread * self.processors().unwrap_or(0) / threads) as usize;
        let holds_place =
            |processors: &&Vec<usize>| place.checked_sub(processors.len()).map(|rest| place = rest).is_none();
        self.nodes.values().find(holds_place).map_or(&[], Vec::as_slice)
    }

    /// Sets the policy for the untouched pages of a private mapping.
    pub fn place_weights(&self, start: *mut u8, bytes: usize) -> io::Result<()> {
        if !self.places_weights || bytes == 0 {
            return Ok(());
        }
        let mut mask = [0u64; MOST_IDS / 64];
        self.nodes.keys().for_each(|node| mask[node / 64] |= 1 << (node % 64));
        // SAFETY: a policy changes no contents, and the mask has as many bits as stated.
        check(unsafe {
            libc::syscall(libc::SYS_mbind, start, bytes, libc::MPOL_INTERLEAVE, mask.as_ptr(), MOST_IDS, 0)
        })
    }

    fn new(strategy: Numa, topology: &Path, allowed: &[usize], current: usize) -> Self {
        let mut nodes = read_nodes(topology);
        if nodes.len() < 2 {
            return Self::default();
        }
        nodes.retain(|_, processors| {
            processors.retain(|processor| allowed.contains(processor));
            if strategy == Numa::Isolate { processors.contains(&current) } else { !processors.is_empty() }
        });
        Self { places_weights: strategy != Numa::Numactl && !nodes.is_empty(), nodes }
    }
}

/// Keeps the calling thread on these processors, if there are any.
pub(crate) fn pin(processors: &[usize]) -> io::Result<()> {
    if processors.is_empty() {
        return Ok(());
    }
    // SAFETY: all zeros are an empty set, each index is below its size, and the size given is its own.
    check(unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        processors.iter().for_each(|&processor| libc::CPU_SET(processor, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set).into()
    })
}

fn allowed_processors() -> Vec<usize> {
    // SAFETY: all zeros are an empty set, each index is below its size, and the size given is its own.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..MOST_IDS).filter(|&processor| libc::CPU_ISSET(processor, &set)).collect()
    }
}

fn read_nodes(topology: &Path) -> BTreeMap<usize, Vec<usize>> {
    let node = |entry: io::Result<fs::DirEntry>| {
        let folder = entry.ok()?.path();
        let id =
            folder.file_name()?.to_str()?.strip_prefix("node")?.parse().ok().filter(|&id| id < MOST_IDS)?;
        Some((id, parse_list(&fs::read_to_string(folder.join("cpulist")).ok()?)))
    };
    fs::read_dir(topology).into_iter().flatten().filter_map(node).collect()
}

/// Such as `0-3,8`.
fn parse_list(text: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MOST_IDS - 1))
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

fn check(status: libc::c_long) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The third node has memory alone.
    const TWO_SOCKETS: [&str; 3] = ["0-1,4-5\n", "2-3,6-7\n", "\n"];
    const ALL: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

    fn arrange(strategy: Numa, lists: &[&str], allowed: &[usize]) -> Arrangement {
        let topology = tempfile::tempdir().unwrap();
        for (node, list) in lists.iter().enumerate() {
            let folder = topology.path().join(format!("node{node}"));
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("cpulist"), list).unwrap();
        }
        Arrangement::new(strategy, topology.path(), allowed, 6)
    }

    fn processors_by_thread(arrangement: &Arrangement, threads: u32) -> Vec<&[usize]> {
        (0..threads).map(|thread| arrangement.processors_of(thread, threads)).collect()
    }

    #[test]
    fn distribute_uses_every_node_that_has_processors() {
        let arrangement = arrange(Numa::Distribute, &TWO_SOCKETS, &ALL);
        assert_eq!(
            processors_by_thread(&arrangement, 4),
            [[0, 1, 4, 5], [0, 1, 4, 5], [2, 3, 6, 7], [2, 3, 6, 7]]
        );
        assert!(arrangement.places_weights() && arrangement.nodes.keys().eq(&[0, 1]));
    }

    #[test]
    fn isolate_stays_on_the_current_node() {
        let arrangement = arrange(Numa::Isolate, &TWO_SOCKETS, &ALL);
        assert_eq!(processors_by_thread(&arrangement, 2), [[2, 3, 6, 7]; 2]);
        assert_eq!(arrangement.processors(), Some(4));
        assert!(arrangement.places_weights() && arrangement.nodes.keys().eq(&[1]));
    }

    #[test]
    fn numactl_follows_the_inherited_processors_and_policy() {
        let arrangement = arrange(Numa::Numactl, &TWO_SOCKETS, &[1, 6, 7]);
        assert_eq!(processors_by_thread(&arrangement, 3), [&[1][..], &[6, 7], &[6, 7]]);
        assert!(!arrangement.places_weights());
    }

    #[test]
    fn one_node_needs_nothing() {
        assert_eq!(arrange(Numa::Distribute, &["0-7"], &ALL), Arrangement::default());
    }

    #[test]
    fn a_pinned_thread_has_only_its_processors() {
        let pinned = std::thread::spawn(|| {
            let first = allowed_processors()[0];
            pin(&[first]).unwrap();
            assert_eq!(allowed_processors(), [first]);
        });
        pinned.join().unwrap();
    }
}
