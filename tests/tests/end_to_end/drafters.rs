//! Each drafter guesses what llama.cpp's does, and one that does not suit its target is refused.

use serde_json::Value;
use sinter_compiler::{Model, Options, SpecType, dry_run};
use sinter_runtime::{Engine, SpecOptions};
use sinter_tests::drafting::{self, ANSWER_TOKENS, DENSE, DRAFTS, Pair, RECURRENT, SLIDING};
use sinter_tests::{Shape, checksum};

use crate::core::{Core, request};
use crate::plan::{BackEnd, Plan};

#[test]
fn drafts_are_those_of_llama_cpp() {
    drafting::recorded()
        .into_iter()
        .for_each(|(name, pair)| drafts_as_recorded(name, &pair, BackEnd::Cranelift));
}

/// One of each form of attention and of sampling that drafters add.
#[test]
fn drafts_are_those_of_llama_cpp_on_simulated_gpus() {
    let back_ends = [("gemma4-assistant", "sim:sm_90"), ("dflash", "sim:sm_86"), ("dflash2", "sim:gfx906")];
    for (name, pair) in drafting::recorded() {
        for &(_, target) in back_ends.iter().filter(|(wanted, _)| *wanted == name) {
            drafts_as_recorded(name, &pair, BackEnd::Simulated(target));
        }
    }
}

fn drafts_as_recorded(name: &str, pair: &Pair, back_end: BackEnd) {
    let recorded: Value = serde_json::from_str(include_str!("../../recorded/drafts.json")).unwrap();
    let bytes = [&pair.target].into_iter().chain(&pair.drafter).flat_map(|file| file.bytes());
    assert_eq!(
        recorded[name]["checksum"],
        checksum(bytes.map(u32::from)),
        "{name}: run bench/record_drafts.py"
    );
    let mut expected: Vec<(usize, Vec<u32>)> =
        serde_json::from_value(recorded[name]["rounds"].clone()).unwrap();

    let spec_types = Some(vec![pair.spec_type.parse().unwrap()]);
    let options = Options { spec_types, step_tokens: 8, max_drafts: Some(DRAFTS), ..back_end.options(256) };
    let plan = Plan::of_pair(pair, &options);
    let mut core = Core::drafting(&plan, 1, None, SpecOptions { always: true, ..Default::default() });
    let mut request = request(drafting::prompt(), 0, ANSWER_TOKENS);
    (request.sampling.temperature, request.sampling.logit_bias) = (0.0, Vec::new());
    core.answer(request);
    // We draft nothing after an end token, and llama.cpp skips a round where it replays recurrent state.
    let has = |rounds: &[(usize, Vec<u32>)], at| rounds.iter().any(|(position, _)| *position == at);
    core.backend.rounds.retain(|(at, drafts)| drafts.len() == DRAFTS as usize && has(&expected, *at));
    expected.retain(|(at, _)| has(&core.backend.rounds, *at));
    assert!(expected.len() >= 8, "{name}: only {} rounds in common", expected.len());
    assert_eq!(core.backend.rounds, expected, "{name} on {back_end:?}");
}

#[test]
fn a_drafter_that_does_not_suit_is_refused_with_the_cause() {
    let refusal = |target: Pair, drafter: Pair, types: Option<&[SpecType]>, max_drafts| {
        let options =
            Options { spec_types: types.map(Vec::from), max_drafts, ..BackEnd::Cranelift.options(64) };
        Plan::try_pair(&Pair { drafter: drafter.drafter, ..target }, &options)
            .err()
            .expect("a refusal")
            .to_string()
    };
    let beside = |target: Shape, drafter: Pair| refusal(Pair::simple(target), drafter, None, None);
    let with_file = |file| Pair { drafter: Some(file), ..Pair::simple(DENSE) };
    let own_head = |types| refusal(Pair::simple(DENSE), Pair::mtp(DENSE), Some(types), None);
    let mut renamed = Pair::simple(DENSE).drafter.unwrap();
    let tokens = (0..97).map(|id| sinter_gguf::Value::String(id.to_string().into()));
    renamed.metadata.insert("tokenizer.ggml.tokens", sinter_gguf::Value::Array(tokens.collect()));

    let refusals = [
        (
            beside(DENSE, with_file(Shape { vocabulary: 300, ..DENSE }.file())),
            "has 300 tokens, and the target's has 97",
        ),
        (beside(DENSE, with_file(renamed)), "token 5 is"),
        (
            beside(DENSE, Pair::dflash(Shape { width: 128, ..DENSE })),
            "of 128 numbers, and the target's have 64",
        ),
        (beside(DENSE, Pair::mtp(SLIDING)), "an assistant for gemma4, and the target is llama"),
        (beside(DENSE, with_file(RECURRENT.mtp_file())), "a head for qwen35, and the target is llama"),
        (beside(Shape { head_size: 64, ..SLIDING }, Pair::mtp(SLIDING)), "in the drafter"),
        (own_head(&[SpecType::DraftMtp]), "the model has none"),
        (own_head(&[SpecType::DraftDflash]), "give its file with -md"),
        (own_head(&[SpecType::DraftMtp, SpecType::DraftSimple]), "one drafter"),
        (
            refusal(Pair::simple(DENSE), Pair::simple(DENSE), Some(&[SpecType::DraftDflash]), None),
            "is for draft-simple",
        ),
        (refusal(Pair::simple(DENSE), Pair::dflash(DENSE), None, Some(8)), "block has room for only 7"),
    ];
    for (message, cause) in refusals {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_models_own_head_comes_by_default_where_it_displaces_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let model = sinter_compiler::Model::open(Pair::mtp(RECURRENT).target.write(folder.path())).unwrap();
    let report = |target: String, spec_types| {
        let options = Options {
            targets: vec![target.parse().unwrap()],
            spec_types,
            step_tokens: 16,
            ..Options::default()
        };
        sinter_compiler::dry_run(&model, &options).unwrap()
    };
    for (target, device) in [("cpu", 0), ("sim:sm_90", 1)] {
        let [full, ngrams, plain] = [None, Some(vec![SpecType::NgramMod]), Some(Vec::new())]
            .map(|types| report(target.into(), types));
        let drafts = full.speculation.as_ref().unwrap();
        assert_eq!(drafts.types, ["draft-mtp", "ngram-mod"]);
        let [with, without] = [&full, &ngrams].map(|report| &report.devices[device]);
        assert_eq!(with.kv_bytes - without.kv_bytes, drafts.kv_bytes);
        // The rest is padding.
        assert!((with.weights_bytes - without.weights_bytes).abs_diff(drafts.weights_bytes) < 4096);
        assert_eq!((&with.layers, &full.warnings), (&without.layers, &Vec::new()));

        for (fitting, types) in [(&ngrams, Some(vec!["ngram-mod".to_owned()])), (&plain, None)] {
            let budget = fitting.devices[device].total_bytes() + fitting.devices[device].driver_bytes + 8192;
            let tight = report(format!("{target}={budget}B"), None);
            assert_eq!(tight.speculation.map(|drafts| drafts.types), types, "{target}");
            assert_eq!(tight.devices[device].weights_bytes, fitting.devices[device].weights_bytes);
            assert!(tight.notes.iter().any(|note| note.starts_with("there is no")), "{:?}", tight.notes);
        }
    }
}

#[test]
fn a_run_cannot_ask_for_more_than_its_plan_has() {
    let plan = Plan::new(&DENSE.file(), &Options { step_tokens: 4, ..BackEnd::Cranelift.options(64) });
    let refusal = |speculation| {
        let options = sinter_runtime::Options { speculation, ..Default::default() };
        Engine::load(&plan.file, &options).err().expect("a refusal").to_string()
    };
    let types = Some(vec![SpecType::DraftMtp]);
    assert!(refusal(SpecOptions { types, ..Default::default() }).contains("this plan has ngram-mod"));
    assert!(
        refusal(SpecOptions { max_drafts: Some(4), ..Default::default() }).contains("--spec-draft-n-max")
    );
    assert!(
        refusal(SpecOptions { synthetic_length: Some(4.5), ..Default::default() }).contains("1 to 4 tokens")
    );
}

#[test]
fn a_note_names_each_default_drafter_that_the_budget_leaves_out() {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::open(Pair::mtp(RECURRENT).target.write(folder.path())).unwrap();
    let report = |spec_types: Option<&[SpecType]>, target: &str| {
        let targets = vec![target.parse().unwrap()];
        let options =
            Options { targets, spec_types: spec_types.map(Vec::from), ..BackEnd::Cranelift.options(256) };
        dry_run(&model, &options).unwrap()
    };
    let left_out_with_room_for = |types: &[SpecType]| {
        let budget = report(Some(types), "cpu").devices[0].total_bytes();
        let notes = report(None, &format!("cpu={budget}B")).notes;
        let is_named = |name| notes.iter().any(|note| note.starts_with(&format!("there is no {name},")));
        ["draft-mtp", "ngram-mod"].map(is_named)
    };
    assert_eq!(left_out_with_room_for(&[SpecType::DraftMtp, SpecType::NgramMod]), [false, false]);
    assert_eq!(left_out_with_room_for(&[SpecType::NgramMod]), [true, false]);
    assert_eq!(left_out_with_room_for(&[]), [true, true]);
}
