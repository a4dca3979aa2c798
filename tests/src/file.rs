//! A GGUF in memory, which a test can alter before writing it.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use sinter_gguf::{Metadata, TensorSpec, TensorType, Value, Writer};

#[derive(Clone, Default)]
pub struct File {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
}

#[derive(Clone)]
pub struct Tensor {
    pub spec: TensorSpec,
    pub data: Vec<u8>,
}

impl File {
    /// Sets a key of the file's architecture, such as `block_count`.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let architecture: String = self.metadata.require("general.architecture").unwrap();
        self.metadata.insert(format!("{architecture}.{key}"), value);
    }

    pub fn tensor(&mut self, name: &str) -> &mut Tensor {
        let found = self.tensors.iter_mut().find(|tensor| tensor.spec.name == name);
        found.unwrap_or_else(|| panic!("there is no tensor {name}"))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let specs: Vec<_> = self.tensors.iter().map(|tensor| tensor.spec.clone()).collect();
        let mut writer = Writer::new(Vec::new(), &self.metadata, &specs).unwrap();
        self.tensors.iter().for_each(|tensor| writer.write_all(&tensor.data).unwrap());
        writer.finish().unwrap()
    }

    /// Writes `model.gguf` in a folder.
    pub fn write(&self, folder: &Path) -> PathBuf {
        let path = folder.join("model.gguf");
        fs::write(&path, self.bytes()).unwrap();
        path
    }

    /// Writes three shards, of which the first has the keys and no tensors.
    pub fn write_split(&self, folder: &Path) -> Vec<PathBuf> {
        let (front, back) = self.tensors.split_at(self.tensors.len() / 2);
        let write = |(number, tensors): (u16, &[Tensor])| {
            let mut metadata = if number == 0 { self.metadata.clone() } else { Metadata::default() };
            metadata.insert("split.no", number);
            metadata.insert("split.count", 3u16);
            metadata.insert("split.tensors.count", self.tensors.len() as i32);
            let path = folder.join(format!("model-{:05}-of-00003.gguf", number + 1));
            fs::write(&path, Self { metadata, tensors: tensors.to_vec() }.bytes()).unwrap();
            path
        };
        (0..).zip([&[], front, back]).map(write).collect()
    }
}

impl Tensor {
    pub fn floats(&self) -> Vec<f32> {
        assert_eq!(self.spec.ty, TensorType::F32);
        self.data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }

    /// Replaces each number of a float32 tensor by a function of its index and itself.
    pub fn map(&mut self, function: impl Fn(usize, f32) -> f32) {
        let floats = self.floats().into_iter().enumerate();
        self.data = floats.flat_map(|(index, value)| function(index, value).to_le_bytes()).collect();
    }
}

/// FNV-1a over whole words. `bench/recordings.py` has its twin.
pub fn checksum(words: impl IntoIterator<Item = u32>) -> u64 {
    words
        .into_iter()
        .fold(0xcbf2_9ce4_8422_2325, |sum, word| (sum ^ u64::from(word)).wrapping_mul(0x100_0000_01b3))
}
