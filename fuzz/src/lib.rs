//! What the fuzz targets share.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::LazyLock;

/// The path of a file with these contents, until the next call. The file has no name to leave behind.
pub fn file_with(bytes: &[u8]) -> PathBuf {
    static FILE: LazyLock<File> =
        LazyLock::new(|| tempfile::tempfile_in("/dev/shm").or_else(|_| tempfile::tempfile()).unwrap());
    FILE.write_all_at(bytes, 0).unwrap();
    FILE.set_len(bytes.len() as u64).unwrap();
    format!("/proc/self/fd/{}", FILE.as_raw_fd()).into()
}
