//! The fixed start of a plan file. Integers are little-endian.
//!
//! ```text
//!  0  magic            16  manifest offset    32  manifest hash
//!  8  format version   24  manifest bytes     64  hash of bytes 0 to 63
//! ```

use std::path::Path;

use crate::PlanError;

/// The first bytes of every plan.
pub const MAGIC: [u8; 8] = *b"SINTPLAN";

/// Rises when the container, the manifest's meaning or the [`abi`](crate::abi) changes.
pub const FORMAT_VERSION: u32 = 1;

/// Blobs at least this large start at a multiple of it, so that huge pages can map them.
pub const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// Every blob starts at a multiple of this.
pub(crate) const PAGE_BYTES: u64 = 4096;

const HASHED_BYTES: usize = 64;
const HEADER_BYTES: usize = HASHED_BYTES + blake3::OUT_LEN;

pub(crate) struct Header {
    pub manifest_offset: u64,
    pub manifest_bytes: u64,
    pub manifest_hash: [u8; blake3::OUT_LEN],
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(FORMAT_VERSION.to_le_bytes());
        bytes.extend([0; 4]);
        bytes.extend(self.manifest_offset.to_le_bytes());
        bytes.extend(self.manifest_bytes.to_le_bytes());
        bytes.extend(self.manifest_hash);
        bytes.extend(*blake3::hash(&bytes).as_bytes());
        bytes
    }

    pub fn decode(file: &[u8], path: &Path) -> Result<Self, PlanError> {
        let path = path.to_owned();
        if file.starts_with(b"GGUF") {
            return Err(PlanError::Gguf { path });
        }
        if !file.starts_with(&MAGIC) {
            return Err(PlanError::NotAPlan { path });
        }
        let Some(bytes) = file.first_chunk::<HEADER_BYTES>() else {
            return Err(PlanError::CutOff { path, actual: file.len() as u64, expected: HEADER_BYTES as u64 });
        };
        // A newer format may lay out the rest differently, so the version comes before the hash.
        let version = u32::from_le_bytes(field(bytes, 8));
        if version > FORMAT_VERSION {
            return Err(PlanError::Newer { path, version });
        }
        if blake3::hash(&bytes[..HASHED_BYTES]) != field(bytes, HASHED_BYTES) {
            return Err(PlanError::Damaged { path, part: "its header".into() });
        }
        Ok(Self {
            manifest_offset: u64::from_le_bytes(field(bytes, 16)),
            manifest_bytes: u64::from_le_bytes(field(bytes, 24)),
            manifest_hash: field(bytes, 32),
        })
    }
}

fn field<const N: usize>(header: &[u8; HEADER_BYTES], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| header[offset + index])
}
