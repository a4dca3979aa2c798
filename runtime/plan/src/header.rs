//! The fixed start of a plan file. Integers are little-endian.
//!
//! ```text
//!  0  magic             16  offset of the JSON    32  hash of the JSON         96  signatures
//!  8  format version    24  bytes of the JSON     64  hash of bytes 0 to 63
//! ```

use std::path::Path;

use crate::PlanError;

/// The first bytes of every plan.
pub const MAGIC: [u8; 8] = *b"SINTPLAN";

/// The newest format that this release reads. It reads all earlier ones too.
pub const FORMAT_VERSION: u32 = 2;

/// Blobs at least this large start at a multiple of it, so that huge pages can map them.
pub const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// Every blob starts at a multiple of this. The first page is the header and the signatures.
pub(crate) const PAGE_BYTES: u64 = 4096;

const HASHED_BYTES: usize = 64;
pub(crate) const HEADER_BYTES: usize = HASHED_BYTES + blake3::OUT_LEN;

#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub version: u32,
    /// The index, and then the manifests.
    pub json_offset: u64,
    pub json_bytes: u64,
    pub json_hash: [u8; blake3::OUT_LEN],
}

impl Header {
    /// Of a decoded header, the very bytes that it was decoded from.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(u64::from(self.version).to_le_bytes());
        bytes.extend(self.json_offset.to_le_bytes());
        bytes.extend(self.json_bytes.to_le_bytes());
        bytes.extend(self.json_hash);
        bytes.extend(*blake3::hash(&bytes).as_bytes());
        bytes
    }

    /// `page` is the file's first page, or the whole of a shorter file.
    pub fn decode(page: &[u8], path: &Path) -> Result<Self, PlanError> {
        let path = path.to_owned();
        if page.starts_with(b"GGUF") {
            return Err(PlanError::Gguf { path });
        }
        if !page.starts_with(&MAGIC) {
            return Err(PlanError::NotAPlan { path });
        }
        // A newer format may lay out all the rest differently.
        let version = page[MAGIC.len()..].first_chunk().map_or(0, |&version| u32::from_le_bytes(version));
        if version > FORMAT_VERSION {
            let reason =
                format!("it has plan format version {version}, and this release reads {FORMAT_VERSION}");
            return Err(PlanError::Newer { path, reason });
        }
        let Some(bytes) = page.first_chunk::<HEADER_BYTES>() else {
            return Err(PlanError::CutOff { path, actual: page.len() as u64, expected: PAGE_BYTES });
        };
        let header = Self {
            version,
            json_offset: u64::from_le_bytes(field(bytes, 16)),
            json_bytes: u64::from_le_bytes(field(bytes, 24)),
            json_hash: field(bytes, 32),
        };
        if header.encode() != bytes || version == 0 || header.json_offset < PAGE_BYTES {
            return Err(PlanError::Damaged { path, reason: "its header has changed".into() });
        }
        Ok(header)
    }

    /// The size of the file.
    pub fn end(&self) -> u64 {
        self.json_offset.saturating_add(self.json_bytes)
    }
}

fn field<const N: usize>(header: &[u8; HEADER_BYTES], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| header[offset + index])
}
