//! A model with an image encoder, whose weights are all zeros.

use std::io::Write;

use sinter_compiler::{
    CpuCodegen, Model, Models, Options, Projector, all_kernel_code, compile_models, inspect_models,
};
use sinter_gguf::{Metadata, TensorSpec, TensorType, Writer};
use sinter_inspect::Inspection;
use sinter_plan::PlanFile;

use crate::command::Folder;

/// Qwen 3 VL's kind, with one layer. It gives rows for `small.gguf`.
fn projector(more_tensors: &[(&str, &[u64])]) -> Vec<u8> {
    let mut keys = Metadata::default();
    keys.insert("general.architecture", "clip");
    keys.insert("clip.projector_type", "qwen3vl_merger");
    keys.insert("clip.use_gelu", true);
    keys.insert("clip.vision.attention.layer_norm_epsilon", 1e-6);
    keys.insert("clip.vision.image_mean", vec![0.5; 3]);
    keys.insert("clip.vision.image_std", vec![0.5; 3]);
    for (key, count) in
        [("block_count", 1), ("embedding_length", 32), ("attention.head_count", 1), ("patch_size", 4)]
    {
        keys.insert(format!("clip.vision.{key}"), count);
    }
    let tensors: [(&str, &[u64]); 10] = [
        ("v.patch_embd.weight", &[4, 4, 3, 32]),
        ("v.position_embd.weight", &[32, 16]),
        ("v.blk.0.ln1.weight", &[32]),
        ("v.blk.0.attn_qkv.weight", &[32, 96]),
        ("v.blk.0.attn_out.weight", &[32, 32]),
        ("v.blk.0.ln2.weight", &[32]),
        ("v.blk.0.ffn_up.weight", &[32, 32]),
        ("v.blk.0.ffn_down.weight", &[32, 32]),
        ("mm.0.weight", &[128, 32]),
        ("mm.2.weight", &[32, 64]),
    ];
    let spec = |&(name, dimensions): &(&str, &[u64])| TensorSpec {
        name: name.into(),
        ty: TensorType::F32,
        dimensions: dimensions.into(),
    };
    let specs: Vec<TensorSpec> = tensors.iter().chain(more_tensors).map(spec).collect();
    let mut writer = Writer::new(Vec::new(), &keys, &specs).unwrap();
    for spec in &specs {
        writer.write_all(&vec![0; spec.ty.tensor_bytes(&spec.dimensions).unwrap() as usize]).unwrap();
    }
    writer.finish().unwrap()
}

#[test]
fn every_kernel_of_a_model_with_images_can_be_shown() {
    let folder = Folder::new();
    folder.write("mmproj.gguf", &projector(&[]));
    let summary = folder.succeed("inspect small.gguf --cpu-codegen cranelift -ub 1 --mmproj mmproj.gguf");
    assert!(summary.contains("exports  image("), "{summary}");

    let path = |name: &str| folder.0.path().join(name);
    let mut model = Model::open(path("small.gguf")).unwrap();
    // M-RoPE changes the layout of a step, and so the text model's kernels.
    model.metadata_mut().insert("llama.rope.dimension_sections", vec![8, 12, 12, 0]);
    let mut encoder = Projector::open(path("mmproj.gguf")).unwrap();
    let models = Models { projector: Some(encoder.rewrite().unwrap()), ..Models::only(&model) };
    let options = Options { cpu_codegen: CpuCodegen::Cranelift, step_tokens: 1, ..Options::default() };
    compile_models(models, &options, &path("a.plan")).unwrap();
    let stored = Inspection::of_plan(&PlanFile::open(path("a.plan")).unwrap()).unwrap();
    for mut inspection in [stored, inspect_models(models, &options).unwrap()] {
        assert!(inspection.has_axes);
        for entry_point in ["logits", "image"] {
            inspection.show(entry_point).unwrap();
            let code = all_kernel_code(&inspection);
            assert!(!code.is_empty());
            for listing in code.values() {
                assert!(listing.starts_with("kernel "), "{entry_point}: {listing}");
            }
        }
    }
}

#[test]
fn a_tensor_without_dimensions_or_without_numbers_is_refused() {
    let folder = Folder::new();
    let line = "compile small.gguf --dry-run --mmproj mmproj.gguf";
    folder.write("mmproj.gguf", &projector(&[("v.post_ln.weight", &[])]));
    folder.refuse(line, "`post_ln.weight` has the shape []");

    // The writer takes no empty tensor, so its one length is changed afterwards.
    let mut empty = projector(&[("v.post_ln.weight", &[32])]);
    let name_and_rank = b"v.post_ln.weight\x01\0\0\0";
    let start = empty.windows(name_and_rank.len()).position(|bytes| bytes == name_and_rank).unwrap();
    empty[start + name_and_rank.len()] = 0;
    folder.write("mmproj.gguf", &empty);
    folder.refuse(line, "the shape of `v.post_ln.weight`");
}
