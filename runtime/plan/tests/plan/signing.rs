//! Signatures, keys, and checking whole files.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::{EncodePrivateKey, EncodePublicKey};
use sinter_plan::*;

use crate::example::{assert_fails, weights, write};

/// The text of the private and of the public file.
fn pem_files(seed: u8) -> [String; 2] {
    let key = SigningKey::from_bytes(&[seed; 32]);
    let public = key.verifying_key().to_public_key_pem(Default::default()).unwrap();
    [key.to_pkcs8_pem(Default::default()).unwrap().to_string(), public]
}

fn public(seed: u8) -> Vec<PublicKey> {
    PublicKey::from_pem(&pem_files(seed)[1]).unwrap()
}

fn key_file(folder: &Path, bytes: impl AsRef<[u8]>) -> PathBuf {
    fs::write(folder.join("key"), bytes).unwrap();
    folder.join("key")
}

fn sign_by(seed: u8, plan: &Path) -> Result<PlanFile, PlanError> {
    let key = PrivateKey::read(key_file(plan.parent().unwrap(), &pem_files(seed)[0]))?;
    sign(plan, &key, &|_, _| {})
}

#[test]
fn only_a_signers_key_is_trusted_and_signatures_add_up() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    write(&path, b"weights", |_| {}).unwrap();
    let trusts = |seed| PlanFile::open(&path).unwrap().check_signature(&public(seed));
    assert_fails(trusts(1), "it has no signature");
    sign_by(1, &path).unwrap();
    assert_fails(trusts(2), &format!("is by {}", pem_files(1)[1].lines().nth(1).unwrap()));
    assert_fails(PlanFile::open(&path).unwrap().check_signature(&[]), "not trusted");
    assert_eq!([2, 1, 2].map(|seed| sign_by(seed, &path).unwrap().signers().unwrap().len()), [2; 3]);
    trusts(1).and(trusts(2)).unwrap();

    // A signature does not carry over to another plan.
    let signed = fs::read(&path).unwrap();
    write(&path, b"Weights", |_| {}).unwrap();
    fs::File::options().write(true).open(&path).unwrap().write_all_at(&signed[96..4096], 96).unwrap();
    assert_fails(trusts(1), "its signature does not match");
}

#[test]
fn a_signature_of_an_unknown_scheme_is_kept_and_room_ends() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    write(&path, b"weights", |_| {}).unwrap();
    let record = [&[9, 0][..], &3800u16.to_le_bytes(), &[7; 3800]].concat();
    fs::File::options().write(true).open(&path).unwrap().write_all_at(&record, 96).unwrap();
    sign_by(1, &path).unwrap().check_signature(&public(1)).unwrap();
    assert_fails(sign_by(2, &path), "no room");
    assert!(fs::read(&path).unwrap()[96..].starts_with(&record));
}

#[test]
fn no_byte_of_a_signed_plan_can_change_unnoticed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    write(&path, &weights(), |_| {}).unwrap();
    sign_by(1, &path).unwrap();
    let (good, keys) = (fs::read(&path).unwrap(), public(1));
    let file = fs::File::options().write(true).open(&path).unwrap();
    let check =
        || PlanFile::open(&path).and_then(|plan| plan.check_signature(&keys).and_then(|()| plan.check()));
    let page_starts =
        (4096..good.len()).step_by(4096).filter(|&start| good[start - 1] == 0 && good[start] != 0);
    let everywhere = (0..210).chain((210..good.len()).step_by(250_007)).chain([4095, good.len() - 1]);
    for offset in everywhere.chain(page_starts.flat_map(|start| [start - 1, start])) {
        file.write_all_at(&[good[offset] ^ 1], offset as u64).unwrap();
        assert!(check().is_err(), "byte {offset}");
        file.write_all_at(&good[offset..=offset], offset as u64).unwrap();
    }
    check().unwrap();
    file.set_len(good.len() as u64 + 1).unwrap();
    assert_fails(check(), "goes on after its end");
    assert_fails(sign_by(2, &path), "goes on after its end");
}

#[test]
fn pieces_in_any_order_give_the_hash_of_the_whole() {
    const PART: usize = 2 << 20;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.plan");
    for length in [5, PART, PART + 1, 2 * PART, 3 * PART + 7] {
        // The example adds five bytes.
        write(&path, &weights().repeat(2)[..length - 5], |_| {}).unwrap();
        let plan = PlanFile::open(&path).unwrap();
        let blob = plan.manifest().devices[0].weights.as_ref().unwrap();
        let bytes = plan.read(blob).unwrap();
        let without = |skipped: usize| {
            let check = BlobCheck::new(&plan, blob);
            for (index, piece) in bytes.chunks(2 * PART).enumerate().rev().skip(skipped) {
                check.add(blob.offset + (index * 2 * PART) as u64, piece);
            }
            check.finish()
        };
        without(0).unwrap();
        assert_fails(without(1), "the weights for CPU");
    }
}

#[test]
fn key_files_are_read_as_people_save_them_or_their_fault_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let read = |bytes: &[u8]| PublicKey::read(key_file(folder.path(), bytes));
    let [private, pem] = pem_files(1);
    let windows = format!("\u{feff}our key\r\n{}\r\n", pem.replace('\n', " \r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [pem.trim().as_bytes(), windows.as_bytes(), &utf16] {
        assert_eq!(read(saved).unwrap(), public(1));
    }
    assert_eq!(read((pem.clone() + &pem_files(2)[1]).as_bytes()).unwrap(), [public(1), public(2)].concat());

    assert_fails(read(b""), "no line `-----BEGIN PUBLIC KEY-----`");
    assert_fails(read(private.as_bytes()), "it is a private key");
    assert_fails(read(b"ssh-ed25519 AAAA"), "OpenSSH");
    assert_fails(read(pem.replace("MCow", "MCox").as_bytes()), "no Ed25519 key");
    assert_fails(PublicKey::read("/dev/zero"), "larger than 64 KiB");
    assert_fails(PrivateKey::read(key_file(folder.path(), pem)).map(drop), "it is a public key");
}
