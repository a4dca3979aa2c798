//! Ed25519 keys, in the PEM files that OpenSSL writes.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use ed25519_dalek::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePublicKey};
use ed25519_dalek::{SigningKey, VerifyingKey};

use crate::PlanError;

const LARGEST_FILE_KIB: u64 = 64;

/// Checks signatures. It displays as the middle line of its PEM file.
#[derive(Clone, PartialEq, Eq)]
pub struct PublicKey(pub(crate) VerifyingKey);

/// Makes signatures.
pub struct PrivateKey(pub(crate) SigningKey);

impl PublicKey {
    /// Every key in a file, at least one. `openssl pkey -in KEY -pubout` writes such a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Vec<Self>, PlanError> {
        from_file(path.as_ref(), Self::parse)
    }

    /// As [`read`](Self::read), from the text of such a file.
    pub fn from_pem(text: &str) -> Result<Vec<Self>, PlanError> {
        Self::parse(text).map_err(|reason| PlanError::Key { path: "the given text".into(), reason })
    }

    fn parse(text: &str) -> Result<Vec<Self>, String> {
        let key = |block: &String| VerifyingKey::from_public_key_pem(block).map(Self).or(Err(NOT_ED25519));
        Ok(blocks(text, "PUBLIC KEY")?.iter().map(key).collect::<Result<_, _>>()?)
    }
}

impl PrivateKey {
    /// `openssl genpkey -algorithm ed25519` writes such a file. It may be a pipe.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, PlanError> {
        from_file(path.as_ref(), |text| match &blocks(text, "PRIVATE KEY")?[..] {
            [block] => Ok(SigningKey::from_pkcs8_pem(block).map(Self).or(Err(NOT_ED25519))?),
            _ => Err("it holds several private keys".into()),
        })
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.verifying_key())
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let pem = self.0.to_public_key_pem(Default::default()).or(Err(fmt::Error))?;
        formatter.write_str(pem.lines().nth(1).unwrap_or_default())
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "PublicKey({self})")
    }
}

const NOT_ED25519: &str = "it is damaged, or no Ed25519 key; `openssl genpkey -algorithm ed25519` makes one";

fn from_file<T>(path: &Path, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, PlanError> {
    let (limit, mut bytes) = (LARGEST_FILE_KIB << 10, Vec::new());
    let outcome = match File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(error.to_string()),
        Ok(length) if length as u64 > limit => Err(format!("it is larger than {LARGEST_FILE_KIB} KiB")),
        // PEM is ASCII, so this undoes a byte-order mark and UTF-16.
        Ok(_) => parse(&String::from_iter(bytes.iter().filter(|b| matches!(b, 1..128)).map(|&b| b as char))),
    };
    outcome.map_err(|reason| PlanError::Key { path: path.to_owned(), reason })
}

/// The blocks with this label, each without the white space that editors add. There is at least one.
fn blocks(text: &str, label: &str) -> Result<Vec<String>, String> {
    let (begin, end) = (format!("-----BEGIN {label}-----"), format!("-----END {label}-----"));
    let block = |rest: &str| {
        let body: String = rest.split("-----").next().unwrap_or_default().split_whitespace().collect();
        let lines: Vec<_> = body.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        format!("{begin}\n{}\n{end}\n", lines.join("\n"))
    };
    let blocks: Vec<String> = text.split(&begin).skip(1).map(block).collect();
    let problem = if !blocks.is_empty() {
        return Ok(blocks);
    } else if text.contains("OPENSSH PRIVATE KEY") || text.starts_with("ssh-") {
        "it is in OpenSSH's format; `openssl genpkey -algorithm ed25519` makes a key in PEM"
    } else if text.contains("PRIVATE KEY-----") && label == "PUBLIC KEY" {
        "it is a private key; `openssl pkey -in KEY -pubout` prints the public one"
    } else if text.contains("ENCRYPTED PRIVATE KEY") {
        "it is encrypted; pass `<(openssl pkey -in KEY)` in its place"
    } else if text.contains("BEGIN PUBLIC KEY") {
        "it is a public key, and signing needs the private one"
    } else {
        return Err(format!("it has no line `{begin}`"));
    };
    Err(problem.into())
}
