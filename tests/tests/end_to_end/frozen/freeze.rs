//! Writes the folder of this release: a plan for each entry point and each feature of the format.

use std::{env, fs};

use serde_json::json;
use sinter_gguf::TensorType;
use sinter_runtime::PlanFile;
use sinter_tests::cases::{self, EXPERTS, LLAMA};
use sinter_tests::drafting::{DENSE, Pair, RECURRENT, SLIDING};
use sinter_tests::{Experts, File, Random, Shape, Storage, embedding, talking, vision};

use super::{flags, result, root};
use crate::folder::Folder;

/// Each plan's name, and the rest of its `sinter compile`. All get a host that any x86-64 can be.
const PLANS: &str = "\
sliding sliding.gguf -np 2 -ub 4 --kv-tokens 320
cuda sliding.gguf -np 2 -ub 4 --target cuda:sm_86,sm_90 -ngl 2 --spec-type none
recurrent recurrent.gguf -np 2 -ub 4 --weights external
experts experts.gguf -ub 32 -ngl 2 -cmoe --moe-cache-mib 1 --op-offload -ctk q8_0 --spec-type none --target sim:gfx906
cuda-experts experts.gguf -ub 32 -ngl 2 -cmoe --moe-cache-mib 1 --op-offload -ctk q8_0 --spec-type none --target cuda:sm_90
lora simple.gguf -ub 1 --lora adapter.gguf
sparse sparse.gguf -ub 1
simple simple.gguf -ub 4 -md simple-drafter.gguf
assistant assistant.gguf -ub 4 -md assistant-drafter.gguf
dflash dflash.gguf -ub 4 -md dflash-drafter.gguf --spec-draft-n-max 3
dflash2 dflash2.gguf -ub 4 -md dflash2-drafter.gguf --spec-draft-n-max 3
cuda-dflash2 dflash2.gguf -ub 4 -md dflash2-drafter.gguf --spec-draft-n-max 3 --target cuda:sm_90
mtp mtp.gguf -ub 4 --spec-draft-n-max 3
sim-mtp mtp.gguf -ub 4 --spec-draft-n-max 3 --target sim:gfx1030
cuda-mtp mtp.gguf -ub 4 --spec-draft-n-max 3 --target cuda:sm_90
bert bert.gguf -c 32 -ub 32
cuda-bert bert.gguf -c 32 -ub 32 --target cuda:sm_90
bert-rank bert-rank.gguf -c 32 -ub 32
cuda-bert-rank bert-rank.gguf -c 32 -ub 32 --target cuda:sm_90
qwen3-rank qwen3-rank.gguf -c 32 -ub 32
smolvlm smolvlm.gguf -ub 1 --mmproj smolvlm-projector.gguf
gemma3 gemma3.gguf -ub 96 --mmproj gemma3-projector.gguf --spec-type none
gemma4 gemma4.gguf -ub 1 --mmproj gemma4-projector.gguf --image-min-tokens 4 --image-max-tokens 30
mistral3-by-edge mistral3-by-edge.gguf -ub 1 --mmproj mistral3-by-edge-projector.gguf
qwen2.5-vl qwen2.5-vl.gguf -ub 1 --mmproj qwen2.5-vl-projector.gguf --image-min-tokens 30 --image-max-tokens 60
qwen3-vl qwen3-vl.gguf -ub 1 --mmproj qwen3-vl-projector.gguf --image-min-tokens 4 --image-max-tokens 30
cuda-qwen3-vl qwen3-vl.gguf -ub 1 --mmproj qwen3-vl-projector.gguf --image-min-tokens 4 --image-max-tokens 30 --target cuda:sm_90
";

/// No result depends on a random stream or on a policy of the runtime, which later releases may change.
const COMMANDS: &str = "\
sliding.npy sinter-run logits sliding.plan --trust signer.pub --ids ids --last 10 -o out
sliding.npy sinter-run logits sliding.plan --ids ids --last 10 --step 1 -o out
sliding.txt sinter-run generate sliding.plan --chat -p hello --temp 0 -n 40
recurrent.npy sinter-run logits recurrent.plan --ids ids --last 10 -o out
recurrent.npy sinter-run logits recurrent.plan --gguf recurrent.gguf --ids ids --last 10 --step 1 -o out
cuda.launches sinter-run logits cuda.plan --trust signer.pub --ids few-ids --step 3 -o out
experts.npy sinter-run logits experts.plan --ids some-ids --last 10 --moe-cache-cpu-share 0 -o out
experts-on-host.npy sinter-run logits experts.plan --ids some-ids --last 10 --moe-cache-cpu-share 1 -o out
lora.npy sinter-run logits lora.plan --ids ids --last 10 -o out
sparse.npy sinter-run logits sparse.plan --ids ids --last 10 -o out
simple.drafts sinter-run generate simple.plan -p plans -n 24 --temp 0 --spec-type draft-simple --spec-always
assistant.drafts sinter-run generate assistant.plan -p plans -n 24 --temp 0 --spec-type draft-mtp --spec-always
dflash.drafts sinter-run generate dflash.plan -p plans -n 24 --temp 0 --spec-type draft-dflash --spec-always
dflash2.drafts sinter-run generate dflash2.plan -p plans -n 24 --temp 0 --spec-type draft-dflash2 --spec-always
mtp.drafts sinter-run generate mtp.plan -p plans -n 24 --temp 0 --spec-type draft-mtp --spec-always
mtp.drafts sinter-run generate sim-mtp.plan -p plans -n 24 --temp 0 --spec-type draft-mtp --spec-always
greedy.txt sinter-run generate mtp.plan -p plans -n 24 --temp 0 --spec-type ngram-mod --spec-always
greedy.txt sinter-run generate sim-mtp.plan -p plans -n 24 --temp 9 --top-k 1 --spec-type none
greedy.txt sinter-run generate sim-mtp.plan -p plans -n 24 --temp 9 --top-p 0.001 --min-p 0 --spec-type none
edited.txt sinter-run generate mtp.plan -p plans -n 24 --temp 0 --frequency-penalty 2 --grammar-file words.gbnf
edited.txt sinter-run generate sim-mtp.plan -p plans -n 24 --temp 0 --frequency-penalty 2 --grammar-file words.gbnf --spec-type none
bert.npy sinter-run embed bert.plan -f lines -o out
bert-rank.scores sinter-run serve bert-rank.plan --port 0 --log-disable
qwen3-rank.scores sinter-run serve qwen3-rank.plan --port 0 --log-disable
smolvlm.npy sinter-run logits smolvlm.plan --ids image-ids --image image.png --last 4 -o out
gemma3.npy sinter-run logits gemma3.plan --ids image-ids --image image.png --last 4 -o out
gemma4.npy sinter-run logits gemma4.plan --ids image-ids --image image.png --last 4 -o out
mistral3-by-edge.npy sinter-run logits mistral3-by-edge.plan --ids image-ids --image image.png --last 4 -o out
qwen2.5-vl.npy sinter-run logits qwen2.5-vl.plan --ids image-ids --image image.png --last 4 -o out
qwen3-vl.npy sinter-run logits qwen3-vl.plan --ids image-ids --image image.png --last 4 -o out
";

const GPU_COMMANDS: &str = "\
sliding.npy sinter-run logits cuda.plan --ids ids --last 10 --step 1 -o out
sliding.npy sinter-run logits cuda.plan --ids ids --last 10 --step 4 -o out
experts-on-host.npy sinter-run logits cuda-experts.plan --ids some-ids --last 10 --moe-cache-cpu-share 0 -o out
experts-on-host.npy sinter-run logits cuda-experts.plan --ids some-ids --last 10 --moe-cache-cpu-share 0.5 --step 1 -o out
dflash2.drafts sinter-run generate cuda-dflash2.plan -p plans -n 24 --temp 0 --spec-type draft-dflash2 --spec-always
mtp.drafts sinter-run generate cuda-mtp.plan -p plans -n 24 --temp 0 --spec-type draft-mtp --spec-always
greedy.txt sinter-run generate cuda-mtp.plan -p plans -n 24 --temp 9 --top-k 1 --spec-type none
greedy.txt sinter-run generate cuda-mtp.plan -p plans -n 24 --temp 9 --top-p 0.001 --min-p 0 --spec-type none
edited.txt sinter-run generate cuda-mtp.plan -p plans -n 24 --temp 0 --frequency-penalty 2 --grammar-file words.gbnf --spec-type none
bert.npy sinter-run embed cuda-bert.plan -f lines -o out
bert-rank.scores sinter-run serve cuda-bert-rank.plan --port 0 --log-disable
qwen3-vl.npy sinter-run logits cuda-qwen3-vl.plan --ids image-ids --image image.png --last 4 -o out
";

/// What the manifests must have between them, in their debug form, lest a changed default drop it unseen.
const FEATURES: [&str; 12] = [
    "\"sample\"",
    "\"draft.selector\"",
    "\"token_types\"",
    "Prefetch",
    "Dispatch",
    "Ring",
    "Summary",
    "only_drafts: true",
    "is_sampled: true",
    "softmax: true",
    "is_windowed: true",
    "is_bidirectional: true",
];

#[test]
#[ignore = "writes this release's folder; scripts/freeze runs it"]
fn this_release() {
    let release = root().join(env::var("SINTER_FREEZE").expect("scripts/freeze names the release"));
    let folder = Folder::empty();
    write_models(&folder);
    write_inputs(&folder);
    compile_plans(&folder);
    folder.make_key("signer");
    folder.succeeds("sinter sign sliding.plan --key signer.key");
    folder.succeeds("sinter sign cuda.plan --key signer.key");
    for (expected, command) in COMMANDS.lines().filter_map(|line| line.split_once(' ')) {
        if !folder.path(expected).exists() {
            folder.write(expected, result(&folder, expected, command));
        }
    }

    for plan in folder.names().iter().filter(|name| name.ends_with(".plan")) {
        folder.succeeds(&format!("gzip --best --no-name {plan}"));
    }
    let is_kept = |name: &String| match name.strip_suffix(".gguf") {
        Some(model) => model == "recurrent",
        None => !["signer.key", "out", "launches"].contains(&&**name),
    };
    fs::create_dir_all(&release).unwrap();
    for name in folder.names().into_iter().filter(is_kept) {
        fs::write(release.join(&name), folder.read(&name)).unwrap();
    }
}

fn write_models(folder: &Folder) {
    let write = |name: &str, file: File| folder.write(&format!("{name}.gguf"), compressible(file).bytes());
    let small =
        Shape { storage: Storage::All("Q8_0"), width: 64, hidden: 64, heads: 2, key_heads: 1, ..LLAMA };
    write("sliding", talking(Shape { architecture: "gemma3", ..small }));
    write("recurrent", talking(Shape { architecture: "qwen35", ..small }));
    let experts = Some(Experts { count: 4, ..EXPERTS });
    write("experts", talking(Shape { architecture: "qwen3moe", experts, ..small }));
    write("sparse", Shape { storage: Storage::All("F16"), ..cases::named("deepseek4").shape }.file());

    let shallow = Shape { layers: 1, ..DENSE };
    write("adapter", crate::lora::adapter(&mut shallow.file(), 4, 1.0));
    for (name, pair) in [
        ("simple", Pair::simple(shallow)),
        ("mtp", Pair::mtp(RECURRENT)),
        ("assistant", Pair::mtp(SLIDING)),
        ("dflash", Pair::dflash(DENSE)),
        ("dflash2", Pair::dflash2(RECURRENT)),
    ] {
        let Pair { target, drafter, .. } = pair.with_two_tokens();
        write(name, target);
        drafter.into_iter().for_each(|drafter| write(&format!("{name}-drafter"), drafter));
    }
    for name in ["bert", "bert-rank", "qwen3-rank"] {
        write(name, embedding::named(name).file());
    }
    for case in vision::CASES {
        write(case.name, case.model());
        write(&format!("{}-projector", case.name), case.projector());
    }
}

/// Leaves float matrices only their signs and exponents, so that a plan shrinks to about a fifth.
fn compressible(mut file: File) -> File {
    for tensor in file.tensors.iter_mut().filter(|tensor| tensor.spec.dimensions.len() > 1) {
        let mask: &[u8] = match tensor.spec.ty {
            TensorType::F32 => &[0, 0, 0x80, 0xff],
            TensorType::F16 => &[0, 0xfc],
            _ => continue,
        };
        tensor.data.iter_mut().zip(mask.iter().cycle()).for_each(|(byte, mask)| *byte &= mask);
    }
    file
}

fn write_inputs(folder: &Folder) {
    let ids: Vec<String> = Random::new(5).tokens(200, 64).iter().map(u32::to_string).collect();
    folder.write("ids", ids.join(" "));
    // The last ten span two steps, and none has two experts so close that a GPU's rounding would swap them.
    folder.write("some-ids", ids[..38].join(" "));
    folder.write("few-ids", ids[..4].join(" "));
    folder.write("image-ids", "70 71 72 -1 9 80 21 4");
    folder.write("image.png", vision::picture([50, 40], 1));
    folder.write("words.gbnf", "root ::= ([ab] [ab] [ab] \"!\")*\n");
    let texts = ["one", "two words", "a third, and longer"];
    folder.write("lines", texts.join("\n"));
    folder.write("rerank.json", json!({"query": "q", "documents": texts}).to_string());
    folder.write("commands", COMMANDS);
    folder.write("gpu-commands", GPU_COMMANDS);
    folder.write("flags", flags(folder));
}

fn compile_plans(folder: &Folder) {
    let mut manifests = String::new();
    for (name, choices) in PLANS.lines().filter_map(|line| line.split_once(' ')) {
        // The runtime cannot tell the two apart, and Cranelift is quicker.
        let lowering = if name == "sliding" { "auto" } else { "cranelift" };
        let context = if choices.contains(" -c ") { "" } else { "-c 256" };
        folder.succeeds(&format!(
            "sinter compile {choices} -o {name}.plan {context} --target cpu:x86-64-v2 --cpu-codegen {lowering}"
        ));
        manifests +=
            &format!("{:?}", PlanFile::open(folder.path(&format!("{name}.plan"))).unwrap().manifest());
        assert!(!manifests.contains("\"avx"), "{name}.plan would not run on every machine");
    }
    let missing = Vec::from_iter(FEATURES.into_iter().filter(|feature| !manifests.contains(feature)));
    assert!(missing.is_empty(), "no plan has {missing:?}");

    // It is checked and inspected, but not run.
    let vendors = "--target cpu:x86-64-v2,x86-64-v3 --target rocm:gfx906 --target musa:mp_22 -ts 1,1 -ngl 2";
    folder.succeeds(&format!("sinter compile sliding.gguf -o vendors.plan {vendors} -c 64 -ub 1"));
}
