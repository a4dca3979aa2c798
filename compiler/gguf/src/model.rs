//! A model: one file, or all the shards of a split one.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use sinter_files::{MappedFile, Stamp};

use crate::header::{Header, Tensor, within};
use crate::{Error, Metadata, Problem, limits};

#[derive(Debug)]
pub struct Model {
    metadata: Metadata,
    files: Vec<Shard>,
    tensors: Vec<Tensor>,
    tensor_indexes: HashMap<String, usize>,
}

/// One file of a model.
#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    /// The file's name, without its folder.
    pub name: String,
    /// The length of everything up to the end of the tensor list.
    pub header_bytes: u64,
    /// The BLAKE3 hash of the first `header_bytes`, in hexadecimal.
    pub header_hash: String,
    map: MappedFile,
}

impl Model {
    /// Opens a file. Any shard of a split model stands for the whole of it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let model = Self::open_any(path.as_ref())?;
        refuse_companion_files(&model.metadata).map_err(in_file(path.as_ref()))?;
        Ok(model)
    }

    /// Opens a file that changes a model, such as a LoRA adapter.
    #[doc(hidden)]
    pub fn open_adapter(path: impl AsRef<Path>) -> Result<Self, Error> {
        let adapter = Self::open_any(path.as_ref())?;
        if adapter.metadata.get("general.type") != Ok(Some("adapter")) {
            return Err(in_file(path.as_ref())(Problem::NotAnAdapter));
        }
        Ok(adapter)
    }

    /// Opens the file of an image encoder, which llama.cpp calls an mmproj.
    #[doc(hidden)]
    pub fn open_projector(path: impl AsRef<Path>) -> Result<Self, Error> {
        let projector = Self::open_any(path.as_ref())?;
        if projector.metadata.get("general.architecture") != Ok(Some("clip")) {
            return Err(in_file(path.as_ref())(Problem::NotAProjector));
        }
        Ok(projector)
    }

    /// Adds the keys and the tensors of another GGUF, which messages call `name`.
    #[doc(hidden)]
    pub fn extend(&mut self, file: File, name: &str) -> Result<(), Error> {
        let (shard, header) = Shard::map(file, name.as_ref()).map_err(in_file(name.as_ref()))?;
        header.metadata.iter().for_each(|(key, value)| drop(self.metadata.insert(key, value.clone())));
        self.add(shard, header.tensors).map_err(in_file(name.as_ref()))
    }

    /// Changes reach no file.
    #[doc(hidden)]
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    fn open_any(path: &Path) -> Result<Self, Error> {
        let (shard, header) = Shard::open(path).map_err(in_file(path))?;
        let (index, count) = split_position(&header.metadata).map_err(in_file(path))?;
        let (mut opened, mut tensors) = (Vec::new(), header.tensors.len() as u64);
        for other in (0..count).filter(|&other| other != index) {
            let (sibling, mut header) = open_sibling(&shard, index, other, count)?;
            // Many shards must not take many times the memory that the limits allow for one.
            if other > 0 {
                header.metadata = Metadata::default();
            }
            tensors += header.tensors.len() as u64;
            within("the number of tensors", tensors, limits::TENSORS).map_err(in_file(path))?;
            opened.push((sibling, header));
        }
        opened.insert(index as usize, (shard, header));
        Self::join(opened).map_err(in_file(path))
    }

    /// The metadata of the first shard, which speaks for the model.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn files(&self) -> &[Shard] {
        &self.files
    }

    /// In the order of the files and their tensor lists.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensor_indexes.get(name).map(|&index| &self.tensors[index])
    }

    /// The bytes of one of this model's tensors. They are the file's own: follow their use with
    /// [`check_unchanged`](Self::check_unchanged).
    pub fn data(&self, tensor: &Tensor) -> &[u8] {
        &self.files[tensor.file].map[tensor.offset as usize..][..tensor.bytes as usize]
    }

    /// Fails if a file has been cut or overwritten since it was opened, or could not be read. Its data may
    /// then have been anything. Renaming or deleting a file is no change.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        self.files
            .iter()
            .try_for_each(|shard| shard.map.check().map_err(Problem::Io).map_err(in_file(&shard.path)))
    }

    fn join(mut opened: Vec<(Shard, Header)>) -> Result<Self, Problem> {
        let metadata = std::mem::take(&mut opened[0].1.metadata);
        let mut model = Self { metadata, files: vec![], tensors: vec![], tensor_indexes: HashMap::new() };
        for (shard, header) in opened {
            model.add(shard, header.tensors)?;
        }
        let found = model.tensors.len() as u64;
        if model.files.len() > 1
            && let Some(promised) = model.metadata.get::<u64>("split.tensors.count")?
            && promised != found
        {
            return Err(Problem::Shards(format!("they should hold {promised} tensors, but hold {found}")));
        }
        Ok(model)
    }

    fn add(&mut self, shard: Shard, tensors: Vec<Tensor>) -> Result<(), Problem> {
        let file = self.files.len();
        self.files.push(shard);
        for tensor in tensors {
            if self.tensor_indexes.insert(tensor.name.clone(), self.tensors.len()).is_some() {
                return Err(Problem::Damaged(format!("tensor `{}` appears twice", tensor.name)));
            }
            self.tensors.push(Tensor { file, ..tensor });
        }
        Ok(())
    }
}

impl Shard {
    /// The size and times that the file had when it was opened.
    #[doc(hidden)]
    pub fn stamp(&self) -> Stamp {
        self.map.stamp()
    }

    fn open(path: &Path) -> Result<(Self, Header), Problem> {
        // Checked before opening, which would block on a pipe.
        let kind = fs::metadata(path)?;
        if !kind.is_file() {
            return Err(Problem::NotAModel(if kind.is_dir() { "a folder" } else { "a pipe or a device" }));
        }
        Self::map(File::open(path)?, path)
    }

    fn map(file: File, path: &Path) -> Result<(Self, Header), Problem> {
        let map = MappedFile::new(file)?;
        let header = Header::parse(&map);
        map.check()?;
        let header = header?;
        let shard = Self {
            path: path.to_owned(),
            name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            header_bytes: header.bytes as u64,
            header_hash: blake3::hash(&map[..header.bytes]).to_hex().to_string(),
            map,
        };
        Ok((shard, header))
    }
}

fn in_file(path: &Path) -> impl Fn(Problem) -> Error + '_ {
    |problem| Error { path: path.to_owned(), problem }
}

/// A file's index among the shards, and their number.
fn split_position(metadata: &Metadata) -> Result<(u32, u32), Problem> {
    // Merging shards leaves a count of zero behind.
    let count = metadata.get::<u32>("split.count")?.unwrap_or(0);
    if count <= 1 {
        return Ok((0, 1));
    }
    within("the number of shards", count.into(), limits::SHARDS.into())?;
    let index: u32 = metadata.require("split.no")?;
    if index >= count {
        return Err(Problem::Damaged(format!("it has index {index} among {count} shards")));
    }
    Ok((index, count))
}

fn open_sibling(known: &Shard, known_index: u32, index: u32, count: u32) -> Result<(Shard, Header), Error> {
    let suffix = |index: u32| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let Some(stem) = known.name.strip_suffix(&suffix(known_index)) else {
        let advice = format!("to find the others, this one's name must end in `{}`", suffix(known_index));
        return Err(in_file(&known.path)(Problem::Shards(advice)));
    };
    let path = known.path.with_file_name(format!("{stem}{}", suffix(index)));
    let open = || match Shard::open(&path) {
        Err(Problem::Io(error)) if error.kind() == ErrorKind::NotFound => {
            Err(Problem::MissingShard { number: index + 1, count })
        }
        Ok((_, header)) if split_position(&header.metadata)? != (index, count) => {
            Err(Problem::Shards(format!("this file is not shard {} of {count}", index + 1)))
        }
        result => result,
    };
    open().map_err(in_file(&path))
}

/// Some valid GGUF files only accompany a model.
fn refuse_companion_files(metadata: &Metadata) -> Result<(), Problem> {
    let what = match (metadata.get("general.type")?, metadata.get("general.architecture")?) {
        (Some("adapter"), _) => "a LoRA adapter; give its base model, and this file with --lora",
        (Some("mmproj" | "clip-vision"), _) | (_, Some("clip")) => {
            "a vision or audio projector (mmproj); give the language model that it accompanies, and this file with --mmproj"
        }
        (Some("imatrix"), _) => "an importance matrix, which only guides quantization",
        (_, Some("controlvector")) => "a control vector",
        _ => return Ok(()),
    };
    Err(Problem::NotAModel(what))
}
