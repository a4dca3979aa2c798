//! The `sinter` command.

use std::fs;
use std::io::Write;
use std::process::{Command, Output};

use serde_json::Value;
use sinter_gguf::{Metadata, TensorSpec, TensorType, Writer};
use sinter_ir::Graph;
use tempfile::TempDir;

use crate::small_model::{LAYERS, SmallModel};

/// Quick to compile.
const COMPILE: &str = "compile small.gguf --cpu-codegen cranelift -ub 4";

/// A folder with `small.gguf` in it.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        SmallModel::PLAIN.write(&folder.path().join("small.gguf"));
        Self(folder)
    }

    pub fn sinter(&self, line: &str) -> Output {
        Command::new(env!("CARGO_BIN_EXE_sinter"))
            .args(line.split(' '))
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    pub fn succeed(&self, line: &str) -> String {
        let output = self.sinter(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeed(line)).unwrap()
    }

    pub fn refuse(&self, line: &str, cause: &str) {
        let output = self.sinter(line);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{line}: {message}");
        assert!(message.contains(cause) && output.stdout.is_empty(), "{line}: {message}");
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }
}

#[test]
fn the_same_input_gives_the_same_bytes() {
    let folder = Folder::new();
    for weights in ["embed", "external"] {
        assert_eq!(folder.succeed(&format!("{COMPILE} --weights {weights} -o a.plan")), "");
        folder.succeed(&format!("{COMPILE} --weights {weights} -o b.plan"));
        assert!(folder.read("a.plan") == folder.read("b.plan"), "{weights}");
    }
}

#[test]
fn a_dry_run_writes_nothing_and_predicts_the_report() {
    let folder = Folder::new();
    let predicted = folder.json(&format!("{COMPILE} -c 100 -np 3 --dry-run --json -o a.plan"));
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 1);
    let mut report = folder.json(&format!("{COMPILE} -c 100 -np 3 --json -o a.plan"));
    assert_eq!(report.as_object_mut().unwrap().remove("plan_bytes").unwrap(), folder.read("a.plan").len());
    assert_eq!(report, predicted);

    // Keys and values of 64 half floats, at two pages of positions for each of three sequences.
    assert_eq!(report["devices"][0]["kv_bytes"], LAYERS * 2 * 64 * 2 * 128 * 3);
    assert_eq!(report["decode"]["transfers"], 0);
    assert!(report["decode"]["launches"].as_u64().unwrap() <= (8 * LAYERS + 4).into());
}

#[test]
fn tied_embeddings_are_stored_once() {
    let folder = Folder::new();
    let weights_bytes = |is_tied| {
        SmallModel { vocabulary: 4096, is_tied, ..SmallModel::PLAIN }
            .write(&folder.0.path().join("small.gguf"));
        folder.json("compile small.gguf --dry-run --json")["devices"][0]["weights_bytes"].as_u64().unwrap()
    };
    assert!(weights_bytes(false) - weights_bytes(true) >= 4096 * 64);
}

#[test]
fn a_gpu_takes_the_whole_model_within_its_budget() {
    let folder = Folder::new();
    let line = |target: &str| format!("compile -m small.gguf --dry-run --json -ngl 99 --target {target}");
    let devices = &folder.json(&line("sim:sm_90"))["devices"];
    assert!(devices[0]["target"].as_str().unwrap().starts_with("cpu"));
    assert_eq!(devices[0]["weights_bytes"], 0);
    let needed: u64 = ["weights_bytes", "kv_bytes", "scratch_bytes"]
        .iter()
        .map(|key| devices[1][key].as_u64().unwrap())
        .sum();
    assert_eq!(folder.json(&line(&format!("sim:sm_90={needed}B")))["devices"][1]["budget_bytes"], needed);
    folder.refuse(&line(&format!("sim:sm_90={}B", needed / 2)), "SIM0 lacks");
}

#[test]
fn llama_cpps_flags_are_never_dropped_in_silence() {
    let folder = Folder::new();
    let warnings = |flags| {
        folder.json(&format!("compile -fa small.gguf --dry-run --json {flags}"))["warnings"].to_string()
    };
    assert!(warnings("--n_gpu_layers 99").contains("no target is a GPU"));
    assert_eq!(warnings("-ngl 0"), "[]");
    folder.refuse("compile -hf no_owner --dry-run", "OWNER/REPO");
}

#[test]
fn a_refusal_is_one_line_and_leaves_the_earlier_plan() {
    let folder = Folder::new();
    let model = folder.read("small.gguf");
    folder.write("cut.gguf", &model[..model.len() / 2]);
    folder.write("a.plan", b"earlier");
    let cases = [
        ("compile absent.gguf -o a.plan", "absent.gguf"),
        ("compile cut.gguf -o a.plan", "cut.gguf"),
        ("compile small.gguf -o a.plan --target tpu", "tpu"),
        ("compile small.gguf -o a.plan --target cpu --target cpu", "one host"),
        ("compile small.gguf -o a.plan --target sim:sm_90 -ts 1,1", "2 shares"),
        ("compile small.gguf -o a.plan --target sim:sm_90 -ot ffn=CUDA1", "CUDA1"),
        ("compile small.gguf -o a.plan -ot (=CPU", "regular expression"),
        ("compile small.gguf -o a.plan --target cpu=1KiB", "budget"),
        ("compile small.gguf -o a.plan -np 0", "-np"),
        ("compile small.gguf -o a.plan --embeddings", "needs --pooling"),
        ("compile small.gguf -o a.plan --embeddings --override-kv general.architecture=str:t5", "\"t5\""),
        ("compile small.gguf -o absent/a.plan", "absent/a.plan"),
        ("compile small.gguf -o small.gguf", "overwritten"),
        ("inspect small.gguf -o small.gguf", "overwritten"),
        ("inspect small.gguf --layer 2", "no layer 2"),
        ("tokenize small.gguf -f a.plan", "no vocabulary"),
    ];
    for (line, cause) in cases {
        folder.refuse(line, cause);
    }
    assert!(folder.read("a.plan") == b"earlier" && folder.read("small.gguf") == model);
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 3);

    for usage in ["compile small.gguf", "compile -o a.plan", "compile small.gguf --dry-run --target cpu=12"] {
        assert_eq!(folder.sinter(usage).status.code(), Some(2), "{usage}");
    }
}

#[test]
fn a_plan_shows_the_same_stages_as_its_model() {
    let folder = Folder::new();
    folder.succeed(&format!("{COMPILE} -o a.plan --emit-code code"));
    let inspect_model = COMPILE.replace("compile", "inspect");
    for view in
        ["--stage imported", "--stage fused", "--stage placed --layer 1", "--stage placed --format json"]
    {
        assert_eq!(
            folder.succeed(&format!("inspect a.plan {view}")),
            folder.succeed(&format!("{inspect_model} {view}"))
        );
    }
    folder.refuse("inspect a.plan -c 10", "already fixed");
    folder.refuse("compile a.plan --dry-run", "is a plan");

    let programs = &folder.json("inspect a.plan --stage placed --format json")["programs"];
    let fused = folder.succeed("inspect a.plan --all-layers --tokens 1");
    let first: Graph = fused.parse().unwrap();
    assert_eq!(first.node_count(), programs[0]["nodes"].as_array().unwrap().len());
    let map = String::from_utf8(folder.read("code/CPU.map")).unwrap();
    assert!(map.contains(programs[0]["nodes"][0]["launch"]["kernel"].as_str().unwrap()));

    let layer = folder.succeed("inspect a.plan --stage imported --layer 1");
    assert!(layer.contains("weight blk.1.attn_q.weight") && !layer.contains("weight blk.0."), "{layer}");
}

#[test]
fn tokenize_takes_a_vocabulary_alone() {
    let folder = Folder::new();
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "gpt-2");
    metadata.insert("tokenizer.ggml.tokens", vec!["<s>", "a", "b", "ab", "<", "s", ">"]);
    metadata.insert("tokenizer.ggml.token_type", vec![3, 1, 1, 1, 1, 1, 1]);
    metadata.insert("tokenizer.ggml.merges", vec!["a b"]);
    metadata.insert("tokenizer.ggml.bos_token_id", 0u32);
    metadata.insert("tokenizer.ggml.add_bos_token", true);
    folder.write("vocabulary.gguf", &Writer::new(Vec::new(), &metadata, &[]).unwrap().finish().unwrap());
    folder.write("text", b"abb<s>");
    assert_eq!(folder.succeed("tokenize vocabulary.gguf -f text"), "0 3 2 0\n");
    assert_eq!(folder.succeed("tokenize vocabulary.gguf -f text --no-bos --no-parse-special"), "3 2 4 5 6\n");
    folder.refuse("tokenize vocabulary.gguf -f absent", "cannot read absent");
}

#[test]
fn an_adapter_whose_factor_has_no_dimensions_has_rank_one() {
    let folder = Folder::new();
    SmallModel { experts: Some(1), ..SmallModel::PLAIN }.write(&folder.0.path().join("small.gguf"));
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", "llama");
    metadata.insert("general.type", "adapter");
    metadata.insert("adapter.type", "lora");
    metadata.insert("adapter.lora.alpha", 2.0);
    let factors = [("a", vec![64]), ("b", vec![])].map(|(factor, dimensions)| TensorSpec {
        name: format!("blk.0.ffn_gate_inp.weight.lora_{factor}"),
        ty: TensorType::F32,
        dimensions,
    });
    let mut writer = Writer::new(Vec::new(), &metadata, &factors).unwrap();
    writer.write_all(&[0; 4 * 65]).unwrap();
    folder.write("lora.gguf", &writer.finish().unwrap());
    let graph = folder.succeed("inspect small.gguf --lora lora.gguf --stage imported --layer 0");
    assert!(graph.contains("factor=2.0"), "{graph}");
}
