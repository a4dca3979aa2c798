//! Reads a plan.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sinter_files::Stamp;

use crate::header::{HEADER_BYTES, Header, PAGE_BYTES};
use crate::regular::open_regular;
use crate::shared::SharedFile;
use crate::{Blob, Limits, Manifest, PlanError, Pooling, index, limits};

/// An open plan. Its header, manifest, code and vocabulary are in memory and were checked there, so
/// a later change to the file cannot reach them. The weights stay in the file.
pub struct PlanFile {
    path: PathBuf,
    file: File,
    /// From before anything was read.
    pub(crate) stamp: Stamp,
    pub(crate) header: Header,
    /// The rest of the header's page.
    pub(crate) signatures: Vec<u8>,
    /// Those of all manifests, in order.
    pub(crate) blobs: Vec<Blob>,
    manifest: Manifest,
    alternatives: Vec<Manifest>,
    /// The code and the vocabulary.
    held: Vec<(Blob, Vec<u8>)>,
    shared: Vec<SharedFile>,
}

impl PlanFile {
    /// Runs none of the plan's code.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, PlanError> {
        let path = path.as_ref();
        let file = open_regular(path, File::options().read(true));
        Self::from_file(file.map_err(|cause| PlanError::Read { path: path.to_owned(), cause })?, path)
    }

    pub(crate) fn from_file(file: File, path: &Path) -> Result<Self, PlanError> {
        let unreadable = |cause| PlanError::Read { path: path.to_owned(), cause };
        let path = path.to_owned();
        let stamp = Stamp::of(&file).map_err(unreadable)?;
        let mut page = Vec::new();
        (&file).take(PAGE_BYTES).read_to_end(&mut page).map_err(unreadable)?;
        let header = Header::decode(&page, &path)?;
        let actual = file.metadata().map_err(unreadable)?.len();
        if actual < header.end() {
            return Err(PlanError::CutOff { path, actual, expected: header.end() });
        }
        within(&path, "its manifests", header.json_bytes, limits::JSON_BYTES)?;
        let json = read_range(&file, header.json_offset, header.json_bytes).map_err(unreadable)?;
        if blake3::hash(&json) != header.json_hash {
            return Err(PlanError::Damaged {
                path,
                reason: "the hash of its manifest does not match".into(),
            });
        }
        let (index, mut alternatives) = index::parse(&json, &header, &path)?;
        let (manifest, signatures) = (alternatives.remove(0), page.split_off(HEADER_BYTES));
        let (blobs, held, shared) = (index.blobs, Vec::new(), Vec::new());
        Self { path, file, stamp, header, signatures, blobs, manifest, alternatives, held, shared }
            .read_parts()
    }

    /// The manifests after [`Self::manifest`] that have code for other GPUs, in order of preference.
    #[doc(hidden)]
    pub fn alternatives(&self) -> &[Manifest] {
        &self.alternatives
    }

    /// The same file, with one of its [`Self::alternatives`] as its manifest.
    #[doc(hidden)]
    pub fn with_alternative(&self, index: usize) -> Result<Self, PlanError> {
        let plan = Self {
            path: self.path.clone(),
            file: self.file.try_clone().map_err(|cause| self.unreadable(cause))?,
            stamp: self.stamp,
            header: self.header.clone(),
            signatures: self.signatures.clone(),
            blobs: self.blobs.clone(),
            manifest: self.alternatives[index].clone(),
            alternatives: Vec::new(),
            held: Vec::new(),
            shared: Vec::new(),
        };
        plan.read_parts()
    }

    /// Reads the manifest's code and vocabulary, and opens its shared weights.
    fn read_parts(mut self) -> Result<Self, PlanError> {
        let code = self.manifest.devices.iter().map(|device| &device.code);
        let named: Vec<&Blob> = code.chain([&self.manifest.text]).flatten().collect();
        // GPUs of one kind share their code.
        let wanted: Vec<Blob> = self.blobs.iter().filter(|blob| named.contains(blob)).cloned().collect();
        let bytes = wanted.iter().map(|blob| blob.bytes).fold(0, u64::saturating_add);
        within(&self.path, "its code and vocabulary", bytes, limits::READ_BYTES)?;
        let shared = self.manifest.shared_weights().map(|blob| open_shared(&self.path, blob));
        self.shared = shared.collect::<Result<_, _>>()?;
        for blob in wanted {
            let bytes = self.read(&blob)?;
            self.held.push((blob, bytes));
        }
        Ok(self)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// As they were compiled. A run may use less.
    pub fn limits(&self) -> Limits {
        self.manifest.limits
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> u32 {
        self.manifest.model.vocabulary
    }

    /// Present for a plan that embeds or reranks texts, and so generates none.
    pub fn pooling(&self) -> Option<Pooling> {
        self.manifest.embedding.map(|embedding| embedding.pooling)
    }

    /// Whether it has an image encoder.
    pub fn takes_images(&self) -> bool {
        self.manifest.vision.is_some()
    }

    /// Whether the weights stay in a GGUF, of which the plan knows only the header.
    pub fn has_external_weights(&self) -> bool {
        self.manifest.external.is_some()
    }

    /// The vocabulary and chat template, for `sinter_text::Codec::load`.
    pub fn text(&self) -> Option<&[u8]> {
        self.manifest.text.as_ref().map(|blob| self.bytes(blob))
    }

    /// The open file, which stays the same when a new plan replaces it at its path.
    #[doc(hidden)]
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The open file that has a blob.
    #[doc(hidden)]
    pub fn file_of(&self, blob: &Blob) -> &File {
        self.shared_file(blob).map_or(&self.file, |shared| &shared.file)
    }

    pub(crate) fn shared_file(&self, blob: &Blob) -> Option<&SharedFile> {
        self.shared.iter().find(|shared| shared.blob == *blob)
    }

    /// Of a plan for several processors, the manifest that suits this one best.
    #[doc(hidden)]
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// A device's code, or the vocabulary. Panics on any other blob.
    #[doc(hidden)]
    pub fn bytes(&self, blob: &Blob) -> &[u8] {
        &self.held.iter().find(|(held, _)| held == blob).expect("the blob is code or the vocabulary").1
    }

    /// The bytes of [`Manifest::inspection`].
    #[doc(hidden)]
    pub fn inspection(&self) -> Result<Option<Vec<u8>>, PlanError> {
        self.manifest.inspection.as_ref().map(|blob| self.read(blob)).transpose()
    }

    /// A checked copy of a blob.
    #[doc(hidden)]
    pub fn read(&self, blob: &Blob) -> Result<Vec<u8>, PlanError> {
        within(&self.path, &self.describe(blob), blob.bytes, limits::READ_BYTES)?;
        let bytes = read_range(self.file_of(blob), blob.offset, blob.bytes)
            .map_err(|cause| self.unreadable(cause))?;
        self.compare(blob, blake3::hash(&bytes)).map(|()| bytes)
    }

    pub(crate) fn compare(&self, blob: &Blob, found: blake3::Hash) -> Result<(), PlanError> {
        if found.to_hex().as_str() != blob.hash {
            return Err(self.damaged(format!("the hash of {} does not match", self.describe(blob))));
        }
        Ok(())
    }

    pub(crate) fn damaged(&self, reason: impl Into<String>) -> PlanError {
        PlanError::Damaged { path: self.path.clone(), reason: reason.into() }
    }

    pub(crate) fn unreadable(&self, cause: io::Error) -> PlanError {
        PlanError::Read { path: self.path.clone(), cause }
    }

    fn describe(&self, blob: &Blob) -> String {
        let is = |other: &Option<Blob>| other.as_ref() == Some(blob);
        match self.manifest.devices.iter().find(|device| is(&device.code) || is(&device.weights)) {
            Some(device) if is(&device.code) => format!("the code for {}", device.name),
            Some(device) => format!("the weights for {}", device.name),
            None if is(&self.manifest.text) => "its vocabulary".into(),
            None if is(&self.manifest.inspection) => "its graphs and report".into(),
            None => "the code for another processor".into(),
        }
    }
}

impl std::fmt::Debug for PlanFile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("PlanFile").field("path", &self.path).finish_non_exhaustive()
    }
}

fn open_shared(plan: &Path, blob: &Blob) -> Result<SharedFile, PlanError> {
    let shared = SharedFile::open(plan, blob.file.as_deref().unwrap_or_default())?;
    if shared.blob != *blob {
        let reason = format!("it does not have the weights of {}", plan.display());
        return Err(PlanError::Damaged { path: shared.path, reason });
    }
    Ok(shared)
}

fn read_range(file: &File, offset: u64, bytes: u64) -> io::Result<Vec<u8>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(bytes as usize)?;
    buffer.resize(bytes as usize, 0);
    file.read_exact_at(&mut buffer, offset).map(|()| buffer)
}

fn within(path: &Path, what: &str, bytes: u64, limit: u64) -> Result<(), PlanError> {
    if bytes > limit {
        let reason = format!("{what} would take {bytes} bytes, past the limit of {} MiB", limit >> 20);
        return Err(PlanError::Invalid { path: path.to_owned(), reason });
    }
    Ok(())
}
