//! The JSON at the end of a plan: an index of the blobs, and then a manifest for each processor.

use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Deserializer;

use crate::error::printable;
use crate::header::{Header, PAGE_BYTES};
use crate::{Blob, DeviceKind, Manifest, PlanError, format_1, limits};

/// Lets any release check a whole file, even where it cannot read every manifest. Readers ignore
/// fields that they do not know, so whatever a plan can run without belongs here.
#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    /// The name and version of the compiler.
    pub producer: String,
    /// In order of their offsets.
    pub blobs: Vec<Blob>,
}

impl Index {
    /// Blobs must end at or before `end`.
    fn validate(&self, end: u64) -> Result<(), String> {
        if self.blobs.len() > limits::BLOBS {
            return Err(format!("it has more than {} blobs", limits::BLOBS));
        }
        if self.blobs.iter().any(|blob| blob.file.is_some()) {
            return Err("its index has a blob of another file".into());
        }
        self.blobs.iter().try_fold(PAGE_BYTES, |free, &Blob { offset, bytes, .. }| {
            if offset < free || !offset.is_multiple_of(PAGE_BYTES) {
                return Err(format!("the blob at {offset} is not aligned, or overlaps another"));
            }
            let next = offset.checked_add(bytes).filter(|&next| next <= end);
            next.ok_or_else(|| format!("the blob at {offset} ends outside the file"))
        })?;
        Ok(())
    }
}

/// The index, and the first manifest that this release understands and whose host code runs here.
/// Failing that, the last that it understands, which asks for the least. After it come those that
/// have the same host and code for other GPUs.
pub(crate) fn parse(
    mut json: &[u8],
    header: &Header,
    path: &Path,
) -> Result<(Index, Vec<Manifest>), PlanError> {
    let invalid = |reason| PlanError::Invalid { path: path.to_owned(), reason };
    let index: Index = take(&mut json).map_err(invalid)?;
    index.validate(header.json_offset).map_err(invalid)?;

    let (mut chosen, mut unknown) = (Vec::<Manifest>::new(), None);
    for count in 1.. {
        let manifest = match header.version {
            1 => take::<format_1::Manifest>(&mut json).map(Manifest::from),
            _ => take::<Manifest>(&mut json),
        };
        match manifest {
            _ if count > limits::MANIFESTS => {
                return Err(invalid(format!("there are more than {} of them", limits::MANIFESTS)));
            }
            Ok(manifest) => match chosen.first() {
                Some(first) if host(first) == host(&manifest) => chosen.push(manifest),
                Some(first) if runs_here(first) => break,
                _ => chosen = vec![manifest],
            },
            Err(reason) => {
                unknown = Some(unknown_name(&reason).ok_or_else(|| invalid(reason.clone()))?.to_owned());
                take::<IgnoredAny>(&mut json).map_err(invalid)?;
            }
        }
        let is_settled = |first: &Manifest| runs_here(first) && first.devices.len() == 1;
        if chosen.first().is_some_and(is_settled) || json.trim_ascii().is_empty() {
            break;
        }
    }
    if chosen.is_empty() {
        let (producer, name) = (printable(&index.producer), unknown.unwrap_or_default());
        let reason = format!("{producer} wrote it, and it needs `{name}`, which this release does not know");
        return Err(PlanError::Newer { path: path.to_owned(), reason });
    }
    chosen.iter().try_for_each(|manifest| manifest.validate(&index.blobs)).map_err(invalid)?;
    Ok((index, chosen))
}

fn host(manifest: &Manifest) -> Option<&DeviceKind> {
    manifest.devices.first().map(|host| &host.kind)
}

fn runs_here(manifest: &Manifest) -> bool {
    matches!(host(manifest), Some(DeviceKind::Cpu(code)) if code.runs_here())
}

/// Reads one document. After an error, `json` is as it was.
fn take<'a, T: Deserialize<'a>>(json: &mut &'a [u8]) -> Result<T, String> {
    let mut documents = Deserializer::from_slice(json).into_iter();
    let document = documents.next().ok_or("it is missing")?;
    let document = document.map_err(|error| printable(&error.to_string()))?;
    *json = &json[documents.byte_offset()..];
    Ok(document)
}

/// The name in serde's complaint about a field or a variant. Its errors have no other structure.
fn unknown_name(complaint: &str) -> Option<&str> {
    let rest = complaint.strip_prefix("unknown field `").or(complaint.strip_prefix("unknown variant `"));
    rest?.split('`').next()
}
