//! What fusion makes of each architecture, with the real kernel generators. To accept new results,
//! run this with `INSTA_UPDATE=always`.

use sinter_compiler::{CpuCodegen, Model, Options};
use sinter_inspect::{Layers, Selection, Stage};
use sinter_ir::Graph;
use sinter_tests::cases;

#[test]
fn each_architecture_fuses_as_recorded() {
    // The same on every machine and in every build.
    let options = Options {
        targets: vec!["cpu:x86-64-v3".parse().unwrap()],
        cpu_codegen: CpuCodegen::Cranelift,
        step_tokens: 1,
        ..Options::default()
    };
    let selection = Selection { stage: Stage::Fused, layers: Layers::Folded, tokens: None };
    for case in cases::architectures().into_iter().chain(cases::families()) {
        let folder = tempfile::tempdir().unwrap();
        let model = Model::open(case.file().write(folder.path())).unwrap();
        let text = sinter_compiler::inspect(&model, &options).unwrap().text(selection).unwrap();
        // The reasons for near misses quote the sizes of tiles, which change with tuning.
        let lines = text.lines().filter(|line| !line.starts_with("# no ") && !line.starts_with("weight "));
        insta::with_settings!(
            { snapshot_path => "fused_layers", prepend_module_to_snapshot => false, omit_expression => true },
            { insta::assert_snapshot!(case.name.as_str(), lines.collect::<Vec<_>>().join("\n")) }
        );
    }
}

#[test]
fn long_rope_takes_its_long_factors_for_the_trained_context() {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::open(cases::named("phi3").file().write(folder.path())).unwrap();
    let has_long_factors = |context| {
        let inspection = sinter_compiler::inspect_import(&model, &Options { context, ..Options::default() });
        inspection.unwrap().imported.values().iter().any(|value| value.name == "rope_factors_long.weight")
    };
    assert_eq!([Some(1), None, Some(0)].map(has_long_factors), [false, true, true]);
}

#[test]
fn each_architecture_parses_back_from_its_text() {
    let groups = [cases::architectures(), cases::families(), cases::hybrids(), cases::sparse_attention()];
    for case in groups.into_iter().flatten() {
        let folder = tempfile::tempdir().unwrap();
        let model = Model::open(case.file().write(folder.path())).unwrap();
        let text = sinter_compiler::inspect_import(&model, &Options::default()).unwrap().imported.to_string();
        let parsed = text.parse::<Graph>().unwrap_or_else(|error| panic!("{}: {error}", case.name));
        assert_eq!(parsed.to_string(), text, "{}", case.name);
    }
}
