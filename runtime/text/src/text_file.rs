//! Reads a file as its author sees it in an editor.

use std::borrow::Cow;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Far more than any context holds. It keeps a model file or an endless pipe from being read whole.
const LARGEST_FILE_MIB: u64 = 64;
const MARK: char = '\u{feff}';

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {reason}", path.display())]
pub struct TextFileError {
    path: PathBuf,
    reason: String,
}

/// Decodes UTF-8, UTF-16 or UTF-32, drops the byte-order mark, and turns CRLF into LF.
pub fn read_text_file(path: impl AsRef<Path>) -> Result<String, TextFileError> {
    let path = path.as_ref();
    read(path)
        .and_then(|bytes| Ok(decode_text(&bytes)?.replace("\r\n", "\n")))
        .map_err(|reason| TextFileError { path: path.into(), reason })
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let (limit, mut bytes) = (LARGEST_FILE_MIB << 20, Vec::new());
    let file = std::fs::File::open(path).map_err(|error| error.to_string())?;
    let is_too_large = file.metadata().is_ok_and(|metadata| metadata.len() > limit)
        || file.take(limit + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())? as u64 > limit;
    if is_too_large { Err(format!("it is larger than {LARGEST_FILE_MIB} MiB")) } else { Ok(bytes) }
}

/// The text in any of those encodings, without its mark, or else the reason why there is none.
#[doc(hidden)]
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let mut text = match bytes {
        [0xff, 0xfe, 0, 0, ..] => decode_utf32(bytes, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, ..] => decode_utf32(bytes, u32::from_be_bytes),
        [0xff, 0xfe, ..] => decode_utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] => decode_utf16(bytes, u16::from_be_bytes),
        _ if has_zeros_of_utf16(bytes, 1) => decode_utf16(bytes, u16::from_le_bytes),
        _ if has_zeros_of_utf16(bytes, 0) => decode_utf16(bytes, u16::from_be_bytes),
        _ => {
            let text = str::from_utf8(bytes).map_err(|error| {
                format!("byte {} is not UTF-8; save the text as UTF-8 or UTF-16", error.valid_up_to())
            })?;
            return Ok(text.strip_prefix(MARK).unwrap_or(text).into());
        }
    }?;
    if text.starts_with(MARK) {
        text.remove(0);
    }
    Ok(text.into())
}

/// UTF-16 without a mark gives itself away by the zero high byte of its spaces, digits and Latin letters.
fn has_zeros_of_utf16(bytes: &[u8], high_byte: usize) -> bool {
    let (units, rest) = bytes.as_chunks::<2>();
    let zeros = |side: usize| units.iter().filter(|unit| unit[side] == 0).count();
    rest.is_empty() && zeros(high_byte) > units.len() / 16 + 2 * zeros(1 - high_byte)
}

fn decode_utf16(bytes: &[u8], read_unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (units, rest) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(units.iter().copied().map(read_unit)).collect();
    text.ok().filter(|_| rest.is_empty()).ok_or_else(|| "it is damaged UTF-16".into())
}

fn decode_utf32(bytes: &[u8], read_unit: fn([u8; 4]) -> u32) -> Result<String, String> {
    let (units, rest) = bytes.as_chunks();
    let text: Option<String> = units.iter().copied().map(read_unit).map(char::from_u32).collect();
    text.filter(|_| rest.is_empty()).ok_or_else(|| "it is damaged UTF-32".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            read_text_file(&file).unwrap()
        };
        for mark in ["", "\u{feff}"] {
            let saved = format!("{mark}Grüße 🦙\r\n世界\r\n");
            let mut files = vec![
                saved.clone().into_bytes(),
                saved.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                saved.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            ];
            if !mark.is_empty() {
                files.push(saved.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect());
                files.push(saved.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect());
            }
            for bytes in files {
                assert_eq!(read(&bytes), "Grüße 🦙\n世界\n", "{bytes:x?}");
            }
        }
        assert_eq!(read(b""), "");
    }

    #[test]
    fn errors_name_the_file_and_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("prompt.txt");
        let error = || read_text_file(&path).unwrap_err().to_string();
        assert!(error().contains("prompt.txt"));
        std::fs::write(&path, b"caf\xe9 noir").unwrap();
        assert!(error().contains("byte 3 is not UTF-8"));
        std::fs::write(&path, b"\xff\xfea\0b").unwrap();
        assert!(error().contains("damaged UTF-16"));
        std::fs::File::create(&path).unwrap().set_len(1 << 30).unwrap();
        assert!(error().contains("larger than 64 MiB"));
    }
}
