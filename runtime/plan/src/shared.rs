//! Weights in a file of their own, which several plans in one folder share.
//!
//! The file is the blob, and then its hash in hexadecimal.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sinter_files::Stamp;

use crate::regular::open_regular;
use crate::{Blob, PlanError};

const HASH_BYTES: usize = 2 * blake3::OUT_LEN;

pub(crate) struct SharedFile {
    pub path: PathBuf,
    pub file: File,
    /// From before anything was read.
    pub stamp: Stamp,
    /// As the file's size and end describe it.
    pub blob: Blob,
}

impl SharedFile {
    pub fn open(plan: &Path, name: &str) -> Result<Self, PlanError> {
        let path = plan.with_file_name(name);
        let open = || -> io::Result<Self> {
            let file = open_regular(&path, File::options().read(true))?;
            let stamp = Stamp::of(&file)?;
            let cut_off = || io::Error::other("it is cut off");
            let bytes = file.metadata()?.len().checked_sub(HASH_BYTES as u64).ok_or_else(cut_off)?;
            let mut hash = [0; HASH_BYTES];
            file.read_exact_at(&mut hash, bytes)?;
            let hash = blake3::Hash::from_hex(hash).map_err(|_| cut_off())?;
            let blob = Blob { offset: 0, bytes, hash: hash.to_string(), file: Some(name.to_owned()) };
            Ok(Self { path: path.clone(), file, stamp, blob })
        };
        open().map_err(|cause| PlanError::Read { path: path.clone(), cause })
    }
}
