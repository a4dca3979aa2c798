//! Reads a plan.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::header::Header;
use crate::{Blob, DeviceKind, Manifest, PlanError};

/// A mapped plan whose header, manifest, code and text have been checked.
#[derive(Debug)]
pub struct PlanFile {
    path: PathBuf,
    file: File,
    map: Mmap,
    manifest: Manifest,
}

impl PlanFile {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, PlanError> {
        let path = path.as_ref().to_owned();
        let (file, map) = map(&path).map_err(|cause| PlanError::Read { path: path.clone(), cause })?;
        let header = Header::decode(&map, &path)?;
        let end = header.manifest_offset.saturating_add(header.manifest_bytes);
        let Some(json) = map.get(header.manifest_offset as usize..end as usize) else {
            return Err(PlanError::CutOff { path, actual: map.len() as u64, expected: end });
        };
        if blake3::hash(json) != header.manifest_hash {
            return Err(PlanError::Damaged { path, part: "its manifest".into() });
        }
        let invalid = |reason| PlanError::Invalid { path: path.clone(), reason };
        let manifest = choose_manifest(json).map_err(invalid)?;
        manifest.validate(header.manifest_offset).map_err(invalid)?;

        let plan = Self { path, file, map, manifest };
        for device in &plan.manifest.devices {
            plan.checked(&device.code, &format!("the code for {}", device.name))?;
        }
        plan.checked(&plan.manifest.text, "its vocabulary")?;
        Ok(plan)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The open file, which stays the same when a new plan replaces it at its path.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Of a plan for several processors, the manifest that suits this one best.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The bytes of one of this plan's blobs. Panics on a blob outside the file.
    pub fn bytes(&self, blob: &Blob) -> &[u8] {
        &self.map[blob.offset as usize..][..blob.bytes as usize]
    }

    /// The bytes of [`Manifest::text`].
    pub fn text(&self) -> Option<&[u8]> {
        self.manifest.text.as_ref().map(|blob| self.bytes(blob))
    }

    /// The bytes of [`Manifest::inspection`], checked now.
    pub fn inspection(&self) -> Result<Option<&[u8]>, PlanError> {
        self.checked(&self.manifest.inspection, "its graphs and report")
    }

    /// Reads all embedded weights and compares their hashes.
    pub fn check_weights(&self) -> Result<(), PlanError> {
        for device in &self.manifest.devices {
            self.checked(&device.weights, &format!("the weights for {}", device.name))?;
        }
        Ok(())
    }

    fn checked(&self, blob: &Option<Blob>, part: &str) -> Result<Option<&[u8]>, PlanError> {
        let Some(blob) = blob else { return Ok(None) };
        let bytes = self.bytes(blob);
        if blake3::hash(bytes).to_hex().as_str() != blob.hash {
            return Err(PlanError::Damaged { path: self.path.clone(), part: part.into() });
        }
        Ok(Some(bytes))
    }
}

/// The first whose host code runs here. Failing that the last, which asks for the least.
fn choose_manifest(json: &[u8]) -> Result<Manifest, String> {
    let mut last = None;
    for manifest in serde_json::Deserializer::from_slice(json).into_iter::<Manifest>() {
        let host = last.insert(manifest.map_err(|error| error.to_string())?).devices.first();
        if host.is_some_and(|host| matches!(&host.kind, DeviceKind::Cpu(code) if code.runs_here())) {
            break;
        }
    }
    last.ok_or_else(|| "it has no manifest".to_owned())
}

fn map(path: &Path) -> io::Result<(File, Mmap)> {
    // Checked first because opening a pipe would block.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = File::open(path)?;
    // SAFETY: plans are replaced by renaming, never changed in place.
    let map = unsafe { Mmap::map(&file) }?;
    Ok((file, map))
}
