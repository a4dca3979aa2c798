//! `sinter inspect` and `sinter diff`.

use serde_json::json;
use sinter_inspect::{Inspection, Layers, Profile, Selection, Stage, json_text};
use sinter_ir::Graph;

use crate::command::Folder;
use crate::small_model::SmallModel;

const INSPECT: &str = "inspect small.gguf --cpu-codegen cranelift -ub 4";
const COMPILE: &str = "compile small.gguf --cpu-codegen cranelift -ub 4 --weights external";

/// Markup, quotes, a template marker, terminal escapes and a line break.
const HOSTILE: &str = "</script><img src=x onerror=alert(1)>\"'&lt;\\N/*CODE*/\u{1b}[31m\u{9b}2J\u{202e}\n";

#[test]
fn without_flags_it_is_one_screen() {
    let summary = Folder::new().succeed(INSPECT);
    assert!(summary.lines().count() <= 24, "{summary}");
    for part in ["(llama)", "needs    CPU: ", "scratch", "layers   2, ", "matvec"] {
        assert!(summary.contains(part), "{summary}");
    }
}

#[test]
fn the_sampler_is_listed_with_its_ports_and_kernels_where_the_logits_are_on_a_gpu() {
    let folder = Folder::new();
    assert!(!folder.succeed(INSPECT).contains("sample"));
    let on_gpu = format!("{INSPECT} --target sim:sm_90");
    let summary = folder.succeed(&on_gpu);
    assert!(
        summary.contains("exports  sample(logits: f32[outputs, 128] from logits(), settings: "),
        "{summary}"
    );
    let listed = &folder.json(&format!("{on_gpu} --format json"))["entry_points"][1];
    assert!(listed["outputs"][0]["name"] == "tokens" && listed["has_graph"] == false, "{listed}");

    let kernels = folder.succeed(&format!("{on_gpu} --kernels"));
    let last = kernels.split_whitespace().last().unwrap();
    assert!(last.starts_with("sample_"), "{kernels}");
    assert!(folder.succeed(&format!("{on_gpu} --kernel {last}")).starts_with(&format!("kernel {last}(")));
    folder.refuse(&format!("{on_gpu} --entry-point sample"), "has no graph");
}

#[test]
fn identical_layers_fold_and_unfolded_text_parses_back() {
    let folder = Folder::new();
    for format in ["text", "dot", "svg"] {
        let line = format!("{INSPECT} --stage imported --format {format}");
        let [folded, all] = [folder.succeed(&line), folder.succeed(&format!("{line} --all-layers"))];
        assert!(folded.contains("layers 0-1 (×2)") && !all.contains("layers 0-1"), "{folded}");
        assert_eq!(2 * folded.matches("silu").count(), all.matches("silu").count());
    }
    for stage in ["imported", "fused", "placed"] {
        let line = format!("{INSPECT} --stage {stage} --all-layers --tokens 4");
        let graph: Graph = folder.succeed(&line).parse().unwrap();
        let json = folder.json(&format!("{line} --format json"));
        let nodes = if stage == "imported" { &json["nodes"] } else { &json["programs"][0]["nodes"] };
        assert_eq!(graph.node_count(), nodes.as_array().unwrap().len());
    }
    folder.refuse(&format!("{INSPECT} --tokens 5"), "at most 4");
}

#[test]
fn a_rule_can_be_turned_off_and_diff_shows_it() {
    let folder = Folder::new();
    folder.succeed(&format!("{COMPILE} -o a.plan"));
    folder.succeed(&format!("{COMPILE} -o b.plan --no-fuse joined_products -c 64"));
    let fused = folder.succeed("inspect b.plan --layer 0 --tokens 1");
    assert!(fused.contains("no joined_products with blk.0.ffn_up: --no-fuse turned the rule off"), "{fused}");
    assert!(fused.lines().all(|line| !(line.starts_with("node(") && line.contains("joined_products"))));
    assert_eq!(folder.sinter(&format!("{INSPECT} --no-fuse flash_attention")).status.code(), Some(2));

    let diff = folder.succeed("diff a.plan b.plan");
    for part in
        ["limits: -c 256 -np 1 -ub 4 -> -c 64", "CPU     KV cache", "layers 0-1 (×2)", "+ ffn_up: matmul"]
    {
        assert!(diff.contains(part), "{diff}");
    }
    assert!(folder.succeed("diff a.plan a.plan").starts_with("The plans agree"));
    folder.refuse("diff a.plan small.gguf", "small.gguf");
}

#[test]
fn a_kernel_is_shown_by_name_in_each_form() {
    let folder = Folder::new();
    folder.succeed(&format!("{COMPILE} -o a.plan"));
    let list = folder.succeed("inspect a.plan --kernels");
    let name = list.split_whitespace().find(|word| word.starts_with("matvec")).unwrap();
    let code = |form: &str| folder.succeed(&format!("inspect a.plan --kernel CPU:{name} --code {form}"));
    assert!(code("ir").starts_with(&format!("kernel {name}(")));
    assert!(code("clif").contains("function u0:0(") && code("asm").contains("ret"));
    folder.refuse(&format!("inspect a.plan --kernel {name} --code llvm"), "no LLVM IR");
    folder.refuse("inspect a.plan --kernel absent", "no kernel or value absent");

    #[cfg(feature = "llvm")]
    for (target, form, mark) in [
        ("cpu:x86-64-v3", "llvm", "define void @"),
        ("cpu:x86-64-v3", "asm", "%ymm"),
        ("cuda:sm_90", "ptx", ".entry matvec"),
        ("rocm:gfx906", "asm", "s_endpgm"),
    ] {
        let line =
            format!("inspect small.gguf -ub 1 --target {target} --kernel blk.1.ffn_down --code {form}");
        assert!(folder.succeed(&line).contains(mark), "{line}");
    }
}

#[test]
fn code_that_the_plan_does_not_hold_is_not_shown() {
    let mut inspection = small_inspection();
    let show = |inspection: &Inspection| {
        sinter_compiler::kernel_code(inspection, "logits", None, sinter_compiler::CodeForm::KernelIr)
    };
    assert!(show(&inspection).is_ok());
    inspection.programs[0].decisions.last_mut().unwrap().launch.fingerprint.push('0');
    assert!(show(&inspection).unwrap_err().to_string().contains("would not generate"));
}

#[test]
fn a_drafter_is_part_of_a_model_and_fixed_in_a_plan() {
    let folder = Folder::new();
    let summary = folder.succeed(&format!("{INSPECT} -md small.gguf --spec-type draft-simple"));
    assert!(summary.contains("exports  draft.logits("), "{summary}");
    folder.succeed(&format!("{COMPILE} -o a.plan"));
    folder.refuse("inspect a.plan -md small.gguf", "already fixed");
    folder.refuse("inspect a.plan --mmproj small.gguf", "already fixed");
}

#[test]
fn a_profile_may_start_with_a_byte_order_mark() {
    let json = r#"{"decode": {"tokens": 1, "steps": 1, "kernels": []}}"#;
    assert!(Profile::parse(format!("\u{feff}{json}").as_bytes(), &small_inspection()).is_ok());
}

#[test]
fn hostile_names_stay_text() {
    let inspection = hostile_inspection();
    let mut outputs =
        vec![inspection.summary(), inspection.kernel_list(), small_inspection().diff(&inspection)];
    for stage in [Stage::Imported, Stage::Fused, Stage::Placed] {
        let selection = Selection { stage, layers: Layers::All, tokens: Some(1) };
        let (text, json) =
            (inspection.text(selection).unwrap(), json_text(&inspection.json(selection).unwrap()));
        let graph: Graph = text.parse().unwrap();
        assert!(graph.values().iter().any(|value| value.name == format!("blk.0.{HOSTILE}")));
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&json).unwrap(),
            inspection.json(selection).unwrap()
        );

        let (dot, svg) = (inspection.dot(selection).unwrap(), inspection.svg(selection).unwrap());
        assert!(svg.contains("&lt;img") && !svg.contains("<img") && !svg.contains("</script"));
        let outside_quotes = |line: &str| -> String {
            line.replace("\\\\", "").replace("\\\"", "").split('"').step_by(2).collect()
        };
        assert!(dot.contains("<img") && dot.lines().all(|line| !outside_quotes(line).contains(['<', '\''])));
        outputs.extend([text, json, dot, svg]);
    }
    for output in outputs {
        assert!(!output.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{output:?}");
    }
}

pub fn small_inspection() -> Inspection {
    let file = tempfile::NamedTempFile::new().unwrap();
    SmallModel::PLAIN.write(file.path());
    let options = sinter_compiler::Options { step_tokens: 1, ..Default::default() };
    sinter_compiler::inspect(&sinter_compiler::Model::open(&file).unwrap(), &options).unwrap()
}

/// The importer takes only tensors whose names it knows, so these are renamed afterwards.
pub fn hostile_inspection() -> Inspection {
    let escaped = json!(HOSTILE).to_string();
    let json = json!(small_inspection()).to_string().replace("attn_output", &escaped[1..escaped.len() - 1]);
    let inspection: Inspection = serde_json::from_str(&json).unwrap();
    Inspection { model_name: HOSTILE.into(), report_text: HOSTILE.into(), ..inspection }
}
