//! Models whose keys and shapes are changed at random compile or are refused, and never panic.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::{env, fs};

use sinter_compiler::{CacheType, Error, Model, Options, dry_run};
use sinter_gguf::{Metadata, TensorSpec, TensorType, Value, Writer};
use sinter_tests::{Random, cases};

use crate::folder::Folder;

const NUMBERS: [u64; 24] = [
    0,
    1,
    2,
    3,
    5,
    7,
    8,
    16,
    24,
    31,
    32,
    48,
    96,
    100,
    255,
    256,
    1000,
    1024,
    2048,
    4096,
    65_536,
    1 << 20,
    1 << 31,
    u32::MAX as u64,
];

/// Keys that most of the models lack.
const RARE_KEYS: &str = "attention.head_count_kv attention.key_length attention.value_length attention.sliding_window \
    attention.shared_kv_layers attention.q_lora_rank embedding_length_per_layer_input expert_count expert_used_count \
    expert_group_count expert_group_used_count expert_shared_count expert_gating_func leading_dense_block_count \
    nextn_predict_layers rope.dimension_count rope.freq_base rope.scaling.factor rope.scaling.original_context_length \
    full_attention_interval attn_logit_softcapping";

#[cfg(feature = "llvm")]
const TARGETS: &[&str] = &["cpu", "cpu:x86-64-v2", "cuda:sm_90", "cuda:sm_75", "rocm:gfx906", "musa:mp_21"];
#[cfg(not(feature = "llvm"))]
const TARGETS: &[&str] = &["cpu", "sim:sm_90", "sim:gfx906"];

/// `SINTER_SEEDS=FIRST..END` tries others.
#[test]
fn any_header_compiles_or_is_refused() {
    let seeds = env::var("SINTER_SEEDS").unwrap_or("0..200".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let folder = Folder::empty();
    let path = folder.path("model.gguf");
    let files = [cases::architectures(), cases::families()].into_iter().flatten().map(|case| case.file());
    let headers: Vec<(Metadata, Vec<TensorSpec>)> = files
        .map(|file| (file.metadata, file.tensors.into_iter().map(|tensor| tensor.spec).collect()))
        .collect();

    let (mut compiled, mut refused, mut faults) = (0, 0, Vec::new());
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut random = Random::new(seed);
        let (mut metadata, mut tensors) = headers[seed as usize % headers.len()].clone();
        let changes: Vec<_> =
            (0..random.between(1, 2)).map(|_| change(&mut metadata, &mut tensors, &mut random)).collect();
        let cache = random.choose(&[CacheType::F16, CacheType::F16, CacheType::Q8_0, CacheType::Q4_0]);
        let options = Options {
            targets: vec![random.choose(TARGETS).parse().unwrap()],
            step_tokens: random.choose(&[1, 7, 512]),
            sequences: random.choose(&[1, 3]),
            cache_k: cache,
            cache_v: cache,
            ..Options::default()
        };
        let Some(model) = write_sparse(&path, &metadata, &tensors) else { continue };
        let fault = match catch_unwind(AssertUnwindSafe(|| dry_run(&model, &options))) {
            Ok(Err(Error::Internal(reason))) => Some(reason),
            Ok(outcome) => {
                *if outcome.is_ok() { &mut compiled } else { &mut refused } += 1;
                None
            }
            Err(_) => Some("a panic".to_owned()),
        };
        faults.extend(
            fault.map(|fault| format!("seed {seed}, {}, {changes:?}: {fault}", options.targets[0].name)),
        );
    }
    println!("{compiled} compiled and {refused} were refused");
    assert!(faults.is_empty() && compiled > 0 && refused > 0, "{faults:#?}");
}

#[test]
fn sizes_past_the_limits_are_refused_under_a_cap_on_memory_and_time() {
    let model = cases::named("llama").file();
    let folder = Folder::with(&model);
    let compile = "prlimit --as=2000000000 --cpu=10 sinter compile model.gguf --dry-run";
    for key in
        ["block_count", "embedding_length", "feed_forward_length", "attention.head_count", "expert_count"]
    {
        let mut model = model.clone();
        model.set(key, u32::MAX);
        folder.write("model.gguf", model.bytes());
        folder.refuses(compile, &[key, "4294967295"]);
    }
    // The counts of tensors and of keys, and the length of the first key.
    for (offset, what) in [(8, "tensors"), (16, "keys"), (24, "length of a name")] {
        let mut bytes = model.bytes();
        bytes[offset..offset + 8].copy_from_slice(&(1u64 << 40).to_le_bytes());
        folder.write("model.gguf", bytes);
        folder.refuses(compile, &[what, "past the limit"]);
    }
}

/// Returns what it did.
fn change(metadata: &mut Metadata, tensors: &mut Vec<TensorSpec>, random: &mut Random) -> String {
    let architecture: String = metadata.require("general.architecture").unwrap();
    let own = metadata.iter().map(|(key, _)| key.to_owned()).filter(|key| key.starts_with(&architecture));
    let keys: Vec<String> =
        own.chain(RARE_KEYS.split_whitespace().map(|key| format!("{architecture}.{key}"))).collect();
    let key = &keys[random.bits() as usize % keys.len()];
    let (index, number) = (random.bits() as usize % tensors.len(), random.choose(&NUMBERS));
    let axis = random.bits() as usize % tensors[index].dimensions.len();
    match random.between(0, 9) {
        0 => format!("removed {key}: {:?}", metadata.remove(key).is_some()),
        1 => format!("removed {}", tensors.remove(index).name),
        2 => {
            let floats = [0.0, -1.0, 1e-42, 1e38, f32::INFINITY, f32::NAN].map(Value::F32);
            let others =
                [true.into(), "yarn".into(), (-1).into(), vec![number, 2].into(), Value::Array(Vec::new())];
            let value = [&floats[..], &others].concat().swap_remove(random.between(0, 10) as usize);
            metadata.insert(key, value.clone());
            format!("{key} = {value}")
        }
        3 | 4 => {
            metadata.insert(key, number);
            format!("{key} = {number}")
        }
        5 => {
            tensors[index].ty = random.choose(TensorType::ALL);
            tensors[index].dimensions[axis] = random.choose(&[number, tensors[index].dimensions[axis]]);
            format!("{:?}", tensors[index])
        }
        // Sizes that change together pass the importer, and reach the kernel generators.
        kind => {
            let old = tensors[index].dimensions[axis];
            let (times, over) =
                random.choose(&[(1, 2), (1, 4), (1, 16), (1, 32), (3, 4), (5, 4), (3, 1), (16, 1), (64, 1)]);
            let resize = |size: u64| match kind {
                6 | 7 if size == old => number,
                8 | 9 if size >= old => size * times / over,
                _ => size,
            };
            for key in keys.iter().filter(|key| !key.ends_with("context_length")) {
                if let Ok(Some(size)) = metadata.get::<u64>(key) {
                    metadata.insert(key, resize(size));
                }
            }
            for tensor in tensors {
                tensor.dimensions.iter_mut().for_each(|size| *size = resize(*size));
                if tensor.ty.tensor_bytes(&tensor.dimensions).is_none() {
                    tensor.ty = TensorType::F16;
                }
            }
            format!("sizes of {old} became {}, by rule {kind}", resize(old))
        }
    }
}

/// There is none if no file can hold these tensors.
fn write_sparse(path: &Path, metadata: &Metadata, tensors: &[TensorSpec]) -> Option<Model> {
    let sizes = tensors
        .iter()
        .map(|tensor| tensor.ty.tensor_bytes(&tensor.dimensions).filter(|&bytes| bytes < 1 << 38));
    let data_bytes: u64 = sizes.map(|bytes| Some(bytes? + 32)).sum::<Option<_>>()?;
    let mut file = fs::File::create(path).unwrap();
    Writer::new(&mut file, metadata, tensors).ok()?.flush().unwrap();
    file.set_len(file.metadata().unwrap().len() + data_bytes).ok()?;
    Model::open(path).ok()
}
