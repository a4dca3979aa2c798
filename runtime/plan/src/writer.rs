//! Writes a plan so that its path holds either the earlier file or the complete new one.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::header::{HUGE_PAGE_BYTES, Header, PAGE_BYTES};
use crate::{Blob, Manifest, PlanError};

/// Whole huge pages in each write let the page cache hold the weights in huge pages.
const CHUNK_BYTES: usize = 2 * HUGE_PAGE_BYTES as usize;

/// Streams blobs into a temporary file. Dropped before [`finish`](Self::finish), it leaves nothing.
pub struct PlanWriter {
    path: PathBuf,
    file: File,
    /// Absent while the file has no name, so that even a killed process leaves nothing behind.
    temporary_name: Option<TempPath>,
    end: u64,
}

/// One blob in the making.
pub struct BlobWriter<'a> {
    plan: &'a mut PlanWriter,
    offset: u64,
    written: u64,
    chunk: Vec<u8>,
    hasher: blake3::Hasher,
}

impl PlanWriter {
    /// Fails now, not at the end, where the path cannot take a plan.
    pub fn create(path: impl AsRef<Path>) -> Result<Self, PlanError> {
        let path = path.as_ref().to_owned();
        match create_temporary(&path) {
            Ok((file, temporary_name)) => Ok(Self { path, file, temporary_name, end: PAGE_BYTES }),
            Err(cause) => Err(PlanError::Write { path, cause }),
        }
    }

    /// Adds a blob that is already in memory.
    pub fn blob(&mut self, bytes: &[u8]) -> Result<Blob, PlanError> {
        let mut blob = self.begin_blob(bytes.len() as u64);
        blob.append(bytes)?;
        blob.finish()
    }

    /// Starts a blob that arrives in pieces. `expected_bytes` only chooses its alignment.
    pub fn begin_blob(&mut self, expected_bytes: u64) -> BlobWriter<'_> {
        let alignment = if expected_bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { PAGE_BYTES };
        BlobWriter {
            offset: self.end.next_multiple_of(alignment),
            plan: self,
            written: 0,
            chunk: Vec::with_capacity(expected_bytes.min(CHUNK_BYTES as u64) as usize),
            hasher: blake3::Hasher::new(),
        }
    }

    /// Checks the manifest, writes it and moves the plan into place. Returns the file's size.
    pub fn finish(self, manifest: &Manifest) -> Result<u64, PlanError> {
        self.finish_with_fallbacks(manifest, &[])
    }

    /// As [`finish`](Self::finish), with manifests for ever less capable processors after the first.
    pub fn finish_with_fallbacks(self, best: &Manifest, fallbacks: &[Manifest]) -> Result<u64, PlanError> {
        let invalid = |reason| PlanError::Invalid { path: self.path.clone(), reason };
        let manifest_offset = self.end.next_multiple_of(PAGE_BYTES);
        let mut json = Vec::new();
        for manifest in [best].into_iter().chain(fallbacks) {
            manifest.validate(manifest_offset).map_err(invalid)?;
            serde_json::to_writer(&mut json, manifest).map_err(|error| invalid(error.to_string()))?;
        }
        let manifest_bytes = json.len() as u64;
        let header = Header { manifest_offset, manifest_bytes, manifest_hash: blake3::hash(&json).into() };
        self.write_at(&json, manifest_offset)?;
        self.write_at(&header.encode(), 0)?;

        let name = self.temporary_name.map_or_else(|| give_name(&self.file, folder_of(&self.path)), Ok);
        name.and_then(|name| Ok(name.persist(&self.path)?))
            .map_err(|cause| PlanError::Write { path: self.path, cause })?;
        Ok(manifest_offset + manifest_bytes)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), PlanError> {
        self.file
            .write_all_at(bytes, offset)
            .map_err(|cause| PlanError::Write { path: self.path.clone(), cause })
    }
}

impl BlobWriter<'_> {
    /// Bytes appended so far.
    pub fn position(&self) -> u64 {
        self.written + self.chunk.len() as u64
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> Result<(), PlanError> {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(CHUNK_BYTES - self.chunk.len()));
            self.chunk.extend_from_slice(now);
            bytes = later;
            if self.chunk.len() == CHUNK_BYTES {
                self.write_chunk()?;
            }
        }
        Ok(())
    }

    /// Appends zeros until the blob is at least `position` bytes long.
    pub fn pad_to(&mut self, position: u64) -> Result<(), PlanError> {
        const ZEROS: [u8; PAGE_BYTES as usize] = [0; _];
        while self.position() < position {
            self.append(&ZEROS[..(position - self.position()).min(PAGE_BYTES) as usize])?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Blob, PlanError> {
        self.write_chunk()?;
        self.plan.end = self.offset + self.written;
        Ok(Blob { offset: self.offset, bytes: self.written, hash: self.hasher.finalize().to_string() })
    }

    fn write_chunk(&mut self) -> Result<(), PlanError> {
        self.hasher.update(&self.chunk);
        self.plan.write_at(&self.chunk, self.offset + self.written)?;
        self.written += self.chunk.len() as u64;
        self.chunk.clear();
        Ok(())
    }
}

impl Write for BlobWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    /// Does nothing: no reader sees the plan before it is finished.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

const TEMPORARY_PREFIX: &str = ".sinter-";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn create_temporary(path: &Path) -> io::Result<(File, Option<TempPath>)> {
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it exists and is not a regular file"));
    }
    let folder = folder_of(path);
    // Reported here, since later errors would name the temporary file.
    folder.metadata()?;
    if let Some(file) = create_unnamed(folder) {
        return Ok((file, None));
    }
    let (file, name) = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?
        .into_parts();
    Ok((file, Some(name)))
}

/// A file that [`give_name`] can later link into the folder, where the system has such files.
fn create_unnamed(folder: &Path) -> Option<File> {
    #[cfg(target_os = "linux")]
    if Path::new("/proc/self/fd").exists() {
        use std::os::unix::fs::OpenOptionsExt;
        return File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).ok();
    }
    None
}

fn give_name(file: &File, folder: &Path) -> io::Result<TempPath> {
    use std::ffi::CString;
    use std::os::fd::AsRawFd;
    use std::os::unix::ffi::OsStrExt;

    let from = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let link = |name: &Path| {
        let to = CString::new(name.as_os_str().as_bytes())?;
        let here = libc::AT_FDCWD;
        // SAFETY: both paths are C strings that outlive the call.
        match unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    Ok(tempfile::Builder::new().prefix(TEMPORARY_PREFIX).make_in(folder, link)?.into_temp_path())
}
