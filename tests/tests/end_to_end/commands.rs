//! The two commands as a user meets them: what works, and one clear message for what does not.

use std::fs;

use sinter_gguf::TensorType;
use sinter_tests::cases::{self, LLAMA};
use sinter_tests::{File, Shape, Storage};

use crate::folder::{Folder, outcome};
use crate::judge::Recording;

const COMPILE: &str = "sinter compile model.gguf -o model.plan --cpu-codegen cranelift -c 80";

#[test]
fn compiled_logits_pass_the_accuracy_rule() {
    let case = cases::named("llama");
    let folder = Folder::with(&case.file());
    folder.write("ids", case.ids().iter().map(|id| format!("{id} ")).collect::<String>());
    folder.succeeds(COMPILE);
    fs::remove_file(folder.path("model.gguf")).unwrap();
    for step in ["", "--step 1"] {
        folder.succeeds(&format!("sinter-run logits model.plan --ids ids -o out.npy {step}"));
        let logits = folder.floats("out.npy").chunks(case.shape.vocabulary as usize).map(Vec::from).collect();
        assert_eq!(Recording::of(&case).complaint("llama", &logits), None);
    }
}

#[test]
fn a_bad_model_is_named_and_leaves_the_earlier_plan_whole() {
    let folder = Folder::with(&small_model());
    folder.succeeds(COMPILE);
    let earlier = folder.read("model.plan");
    let altered = |alter: fn(&mut File)| {
        let mut file = small_model();
        alter(&mut file);
        file.bytes()
    };
    let whole = small_model().bytes();
    let bad_models: [(Vec<u8>, &[&str]); 6] = [
        (
            altered(|file| drop(file.metadata.insert("general.architecture", "zebra"))),
            &["architecture", "zebra"],
        ),
        (altered(use_a_type_without_kernels), &["blk.0.ffn_up.weight", "I8"]),
        (with_type_number(whole.clone(), "blk.0.ffn_up.weight", 213), &["blk.0.ffn_up.weight", "213"]),
        (
            altered(|file| file.tensors.retain(|t| t.spec.name != "blk.0.attn_k.weight")),
            &["blk.0.attn_k.weight"],
        ),
        (whole[..whole.len() - 100].to_vec(), &["model.gguf", "cut off"]),
        (whole[..200].to_vec(), &["model.gguf", "cut off"]),
    ];
    for (bytes, cause) in bad_models {
        folder.write("model.gguf", bytes);
        folder.refuses(COMPILE, cause);
        assert!(folder.read("model.plan") == earlier, "{cause:?} changed the earlier plan");
        assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 2, "{cause:?} left a file behind");
    }
}

#[test]
fn a_missing_shard_is_named() {
    let folder = Folder::with(&small_model());
    fs::remove_file(&small_model().write_split(&folder.path(""))[1]).unwrap();
    folder.refuses("sinter compile model-00001-of-00003.gguf --dry-run", &["model-00002-of-00003.gguf"]);
}

#[test]
fn a_prompt_past_the_context_is_refused_with_both_numbers() {
    let folder = Folder::with(&small_model());
    folder.succeeds(COMPILE);
    folder.write("ids", "7 ".repeat(81));
    folder.refuses("sinter-run logits model.plan --ids ids -o out.npy", &["81", "context", "80"]);
    folder.write("prompt", "a".repeat(93));
    folder.refuses("sinter-run generate model.plan -f prompt -n 1", &["93", "context", "80"]);
    folder.write("prompt", "a".repeat(2 << 20));
    for command in
        ["generate model.plan -f", "generate model.plan --chat -p a -sysf", "chat model.plan -sysf"]
    {
        let [_, message] = outcome(&mut folder.command(&format!("sinter-run {command} prompt")), 1);
        assert!(message.contains("the first 1048576 bytes"), "{command}: {message}");
    }
    folder.write("prompt", "a".repeat(70));
    folder.succeeds("sinter-run generate model.plan -f prompt -n 5 --temp 0");
}

#[test]
fn a_schema_holds_the_answer_however_its_file_was_saved() {
    let folder = Folder::with(&sinter_tests::talking_model());
    folder.succeeds(COMPILE);
    let schema =
        "{\r\n\"type\": \"object\", \"properties\": {\"a\": {\"enum\": [7]}}, \"required\": [\"a\"]}\r\n";
    let utf16 = format!("\u{feff}{schema}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let generate = "sinter-run generate model.plan -p a -jf schema.json";
    for saved in [schema.into(), format!("\u{feff}{schema}").into_bytes(), utf16] {
        folder.write("schema.json", saved);
        assert_eq!(folder.succeeds(generate)[0], r#"{"a":7}"#);
    }
    folder.write("schema.json", "{\"type\": \"object\",}");
    folder.refuses(generate, &["schema.json", "trailing comma", "line 1"]);
    folder.write("schema.json", r#"{"not": {}}"#);
    folder.refuses(generate, &["schema.json", "cannot be enforced", "not"]);
}

#[test]
fn a_cut_off_plan_is_refused() {
    let folder = Folder::with(&small_model());
    folder.succeeds(COMPILE);
    let plan = folder.read("model.plan");
    folder.write("model.plan", &plan[..plan.len() / 2]);
    folder.refuses("sinter-run generate model.plan -p a", &["model.plan", "cut off"]);
}

#[test]
#[cfg(feature = "llvm")]
fn a_missing_driver_is_named() {
    let folder = Folder::with(&small_model());
    folder.succeeds("sinter compile model.gguf -o model.plan --target cuda:sm_90 -ub 1");
    // Where there is a driver, it then finds no GPU.
    folder.refuses("env CUDA_VISIBLE_DEVICES= sinter-run generate model.plan -p a", &["NVIDIA driver"]);
}

/// Has a token for each byte, and adds none to a prompt.
pub fn small_model() -> File {
    let shape = Shape { layers: 1, vocabulary: 259, width: 64, hidden: 64, heads: 1, key_heads: 1, ..LLAMA };
    let mut file = Shape { storage: Storage::All("Q8_0"), ..shape }.file();
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let tokens: Vec<String> = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes).collect();
    file.metadata.insert("tokenizer.ggml.model", "llama");
    file.metadata.insert("tokenizer.ggml.tokens", tokens);
    file.metadata.insert("tokenizer.ggml.token_type", [vec![3i32; 3], vec![6; 256]].concat());
    file.metadata.insert("tokenizer.ggml.add_bos_token", false);
    file.metadata.insert("tokenizer.ggml.add_space_prefix", false);
    file
}

fn use_a_type_without_kernels(file: &mut File) {
    let tensor = file.tensor("blk.0.ffn_up.weight");
    tensor.spec.ty = TensorType::from_name("I8").unwrap();
    tensor.data = vec![0; tensor.spec.dimensions.iter().product::<u64>() as usize];
}

/// In a header, a matrix's name is followed by its rank, two lengths and its type.
fn with_type_number(mut bytes: Vec<u8>, matrix: &str, number: u8) -> Vec<u8> {
    let name = bytes.windows(matrix.len()).position(|window| window == matrix.as_bytes()).unwrap();
    bytes[name + matrix.len() + 4 + 16] = number;
    bytes
}
