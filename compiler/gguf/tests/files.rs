//! Opens well-formed, odd and broken files.

mod property;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sinter_gguf::{Metadata, Model, TensorSpec, TensorType, Value, Writer};
use tempfile::tempdir;

fn spec(name: &str, ty: TensorType, dimensions: &[u64]) -> TensorSpec {
    TensorSpec { name: name.to_owned(), ty, dimensions: dimensions.to_vec() }
}

fn metadata(pairs: &[(&str, Value)]) -> Metadata {
    let mut metadata = Metadata::default();
    for (key, value) in pairs {
        metadata.insert(*key, value.clone());
    }
    metadata
}

/// Each tensor is filled with the first byte of its name.
fn encode(metadata: &Metadata, tensors: &[TensorSpec]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), metadata, tensors).unwrap();
    for tensor in tensors {
        let bytes = tensor.ty.tensor_bytes(&tensor.dimensions).unwrap();
        writer.write_all(&vec![tensor.name.as_bytes()[0]; bytes as usize]).unwrap();
    }
    writer.finish().unwrap()
}

fn open(bytes: &[u8]) -> Result<Model, String> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    Model::open(path).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(bytes: &[u8], cause: &str) {
    let message = open(bytes).map(drop).unwrap_err();
    assert!(message.contains("model.gguf: ") && message.contains(cause), "{message}");
}

/// A version 2 file laid out by hand, so that the reader is not only judged by the writer.
fn by_hand(dimensions: [u64; 2], type_id: u32, offset: u64) -> Vec<u8> {
    let mut bytes = b"GGUF\x02\0\0\0\x01\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0".to_vec();
    bytes.extend(b"\x05\0\0\0\0\0\0\0count\x02\0\0\0\x07\x01");
    bytes.extend(b"\x01\0\0\0\0\0\0\0t\x02\0\0\0");
    bytes.extend(dimensions.iter().flat_map(|length| length.to_le_bytes()));
    bytes.extend(type_id.to_le_bytes());
    bytes.extend(offset.to_le_bytes());
    bytes.resize(96, 0);
    bytes.extend(1..=72);
    bytes
}

#[test]
fn reads_a_file_that_was_laid_out_by_hand() {
    let bytes = by_hand([64, 2], 2, 0);
    let model = open(&bytes).unwrap();
    assert_eq!(model.metadata().require::<u32>("count"), Ok(263));
    let tensor = model.tensor("t").unwrap();
    assert_eq!((tensor.ty.name, &*tensor.dimensions, tensor.offset), ("Q4_0", &[64, 2][..], 96));
    assert_eq!(model.data(tensor), &bytes[96..]);
    let file = &model.files()[0];
    assert_eq!((&*file.name, file.header_bytes), ("model.gguf", 84));
    assert_eq!(file.header_hash, blake3::hash(&bytes[..84]).to_hex().as_str());
}

#[test]
fn every_kind_of_value_survives_at_any_alignment() {
    use Value::*;
    for alignment in [1, 16, 32, 64] {
        let values = [U8(1), I8(-2), U16(3), I16(-4), U32(5), I32(-6), U64(7), I64(-8), F32(0.5), F64(-0.25)];
        let mut written = metadata(&[
            ("general.alignment", U32(alignment)),
            ("flag", Bool(true)),
            ("raw", String(vec![0xff, 0])),
            ("nested", vec![vec!["a", ""], vec![]].into()),
        ]);
        for (index, value) in values.into_iter().enumerate() {
            written.insert(index.to_string(), value);
        }
        let tensors = [spec("a", TensorType::F16, &[3]), spec("b", TensorType::Q8_0, &[32, 2, 3])];
        let model = open(&encode(&written, &tensors)).unwrap();
        assert_eq!(model.metadata(), &written);
        let second = model.tensor("b").unwrap();
        assert_eq!(second.offset - model.tensors()[0].offset, 6u64.next_multiple_of(alignment.into()));
        assert_eq!(model.data(second), [b'b'; 204]);
    }
}

#[test]
fn a_number_is_read_as_any_type_that_holds_it() {
    let keys = metadata(&[("wide", 7u64.into()), ("negative", (-1).into()), ("text", "x".into())]);
    assert_eq!(keys.get::<u32>("wide"), Ok(Some(7)));
    assert_eq!(keys.get::<f32>("wide"), Ok(Some(7.0)));
    assert_eq!(keys.get::<u32>("absent"), Ok(None));
    assert_eq!(
        keys.get::<u32>("negative").unwrap_err().to_string(),
        "metadata key `negative` should be an integer from 0 to 4294967295, but is -1"
    );
    assert!(keys.get::<bool>("text").is_err());
    assert_eq!(keys.require::<u32>("absent").unwrap_err().to_string(), "metadata key `absent` is missing");
}

#[test]
fn says_what_a_file_is_instead() {
    assert_refused(b"", "it is empty");
    assert_refused(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer");
    assert_refused(b"\n<!DOCTYPE html><html>", "HTML");
    assert_refused(b"{\"error\":\"Entry not found\"}", "JSON");
    assert_refused(b"\xc8\x10\0\0\0\0\0\0{\"__metadata__\"", "safetensors");
    assert_refused(b"tjgg\x03\0\0\0", "GGML");
    assert_refused(b"GGUF\0\0\0\x03", "big-endian");
    assert_refused(b"GGUF\x01\0\0\0", "version 1 ");
    assert_refused(&encode(&metadata(&[("general.type", "adapter".into())]), &[]), "LoRA");
    assert_refused(&encode(&metadata(&[("general.architecture", "clip".into())]), &[]), "projector");
    let folder = tempdir().unwrap();
    assert!(Model::open(folder.path()).unwrap_err().to_string().ends_with("it is a folder"));
}

#[test]
fn a_file_that_is_cut_anywhere_says_so() {
    let bytes = by_hand([64, 2], 2, 0);
    for length in 1..bytes.len() {
        assert_refused(&bytes[..length], "cut off");
    }
}

#[test]
fn names_a_tensor_that_cannot_be() {
    assert_refused(&by_hand([64, 2], 200, 0), "tensor `t` has the unknown type 200");
    assert_refused(&by_hand([64, 2], 31, 0), "tensor `t` has type Q4_0_4_4");
    assert_refused(&by_hand([48, 2], 2, 0), "tensor `t` of type Q4_0 cannot have the shape [48, 2]");
    assert_refused(&by_hand([1 << 40, 1 << 40], 0, 0), "cannot have the shape");
    assert_refused(&by_hand([32, 1], 2, 8), "tensor `t` is not aligned");
    assert_refused(&by_hand([32, 1], 2, u64::MAX - 31), "tensor `t` ends past");

    let vector = |name| spec(name, TensorType::F32, &[16]);
    assert_refused(&encode(&Metadata::default(), &[vector("a"), vector("a")]), "tensor `a` appears twice");
    let mut overlapping = encode(&Metadata::default(), &[vector("a"), vector("b")]);
    let header_bytes = open(&overlapping).unwrap().files()[0].header_bytes as usize;
    overlapping[header_bytes - 8] = 32;
    assert_refused(&overlapping, "tensor `b` overlaps");
}

#[test]
fn counts_past_the_limits_are_refused_before_they_are_read() {
    let header = |tensors: u64, keys: u64, rest: &[u8]| {
        [b"GGUF\x03\0\0\0", &tensors.to_le_bytes(), &keys.to_le_bytes(), rest].concat()
    };
    let value = |value: &[u8]| header(0, 1, &[b"\x01\0\0\0\0\0\0\0k", value].concat());
    assert_refused(&header(u64::MAX, 0, b""), "the number of tensors");
    assert_refused(&header(0, u64::MAX, b""), "the number of metadata keys");
    assert_refused(&header(0, 1, &[0xff; 8]), "the length of a name");
    assert_refused(&value(b"\x08\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff"), "the header's size");
    assert_refused(&value(b"\x09\0\0\0\0\0\0\0\xff\xff\xff\xff\0\0\0\0"), "array elements");
    let nested = [&b"\x09\0\0\0"[..], &b"\x09\0\0\0\x01\0\0\0\0\0\0\0".repeat(100)].concat();
    assert_refused(&value(&nested), "nesting");
}

#[test]
fn no_changed_byte_leads_outside_the_file() {
    let keys = metadata(&[("general.alignment", 16u32.into()), ("list", vec!["a", "bc"].into())]);
    let original = encode(&keys, &[spec("a", TensorType::F16, &[4, 2]), spec("b", TensorType::Q8_0, &[32])]);
    let mut refused = 0;
    for position in 0..original.len() {
        for byte in [0, 9, 0x80, 0xff] {
            let mut bytes = original.clone();
            bytes[position] = byte;
            let Ok(model) = open(&bytes) else {
                refused += 1;
                continue;
            };
            for tensor in model.tensors() {
                assert_eq!(model.data(tensor).len() as u64, tensor.bytes);
            }
        }
    }
    assert!(refused > original.len());
}

#[test]
fn a_huge_sparse_file_opens() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("sparse.gguf");
    let mut file = fs::File::create(&path).unwrap();
    Writer::new(&mut file, &Metadata::default(), &[spec("a", TensorType::F16, &[1 << 16, 1 << 16])]).unwrap();
    file.set_len(file.metadata().unwrap().len() + (8 << 30)).unwrap();
    assert_eq!(Model::open(path).unwrap().tensors()[0].bytes, 8 << 30);
}

#[test]
fn the_writer_insists_on_exactly_the_announced_data() {
    let writer =
        || Writer::new(Vec::new(), &Metadata::default(), &[spec("a", TensorType::F32, &[2])]).unwrap();
    assert!(writer().finish().is_err());
    assert!(writer().write_all(&[0; 9]).is_err());
}

/// Three shards, of which the first holds only the metadata.
fn write_shards(folder: &Path) -> Vec<PathBuf> {
    let write = |(index, names): (u16, &[&str])| {
        let mut keys = metadata(&[("split.no", index.into()), ("split.count", 3u16.into())]);
        keys.insert("split.tensors.count", 3);
        if index == 0 {
            keys.insert("general.architecture", "llama");
        }
        let tensors: Vec<_> = names.iter().map(|name| spec(name, TensorType::F32, &[1])).collect();
        let path = folder.join(format!("m-{:05}-of-00003.gguf", index + 1));
        fs::write(&path, encode(&keys, &tensors)).unwrap();
        path
    };
    (0..).zip([&[][..], &["a", "b"], &["c"]]).map(write).collect()
}

#[test]
fn any_shard_opens_the_whole_model() {
    let folder = tempdir().unwrap();
    let shards = write_shards(folder.path());
    for shard in &shards {
        let model = Model::open(shard).unwrap();
        assert_eq!(model.metadata().require("general.architecture"), Ok("llama"));
        assert!(model.files().iter().map(|file| &file.path).eq(&shards));
        let last = model.tensor("c").unwrap();
        assert_eq!((last.file, model.data(last)), (2, &b"cccc"[..]));
    }
}

#[test]
fn names_the_shard_at_fault() {
    let folder = tempdir().unwrap();
    let shards = write_shards(folder.path());
    let failure = |path: &Path| Model::open(path).unwrap_err().to_string();

    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&shards[1], &renamed).unwrap();
    assert!(failure(&shards[0]).ends_with("m-00002-of-00003.gguf: shard 2 of 3 is missing"));
    assert!(failure(&renamed).ends_with("name must end in `-00002-of-00003.gguf`"));
    fs::copy(&shards[2], &shards[1]).unwrap();
    assert!(failure(&shards[0]).ends_with("this file is not shard 2 of 3"));
}

const SMALL: &[u8] = include_bytes!("../../../fuzz/seeds/gguf/small.gguf");

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_file_opens_soundly_or_is_refused(
        edits in prop::collection::vec((0..SMALL.len(), prop_oneof![0..16u8, Just(255), any::<u8>()]), 0..4),
        cut in prop_oneof![4 => Just(0), 1 => 0..SMALL.len()],
    ) {
        let (mut bytes, file) = (SMALL.to_vec(), tempfile::NamedTempFile::new().unwrap());
        edits.iter().for_each(|&(place, byte)| bytes[place] = byte);
        fs::write(&file, &bytes[..bytes.len() - cut]).unwrap();
        let opened = property::opens_soundly_or_is_refused(file.path());
        prop_assert!(opened || !edits.is_empty() || cut > 0);
    }
}
