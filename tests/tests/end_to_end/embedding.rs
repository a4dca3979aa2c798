//! Plans that embed or rank: their accuracy on every back end, packing, pooling and pairs.

use std::fs;
use std::path::Path;

use sinter_compiler::{Model, Options, Pooling, dry_run, verify};
use sinter_embedding::{Embedder, Error, Output, Reader, Settings, Text, run_all};
use sinter_runtime::Engine;
use sinter_tests::File;
use sinter_tests::embedding::{self, CLS, CONTEXT, SEP};
use sinter_text::Codec;

use crate::judge::{is_as_accurate, relative_error};
use crate::plan::{BackEnd, Plan, assert_same_bits};

on_every_back_end!(accuracy);

fn accuracy(back_end: BackEnd) {
    embedding::all().iter().for_each(|case| judge(back_end, case.name, false));
}

#[test]
fn packed_attention_has_no_races_and_reads_nothing_unwritten_on_any_kind_of_gpu() {
    for target in ["sim:sm_90", "sim:sm_80", "sim:gfx906", "sim:mp_22"] {
        judge(BackEnd::Simulated(target), "modern-bert", true);
    }
}

#[test]
fn a_text_has_the_same_bits_alone_and_in_any_batch() {
    for name in ["bert-cls", "gemma-embedding", "qwen3-embedding"] {
        let plan = Plan::new(&embedding::named(name).file(), &BackEnd::Native.options(CONTEXT));
        let mut engine = plan.engine();
        let texts = recorded_texts();
        let alone: Vec<_> = texts.chunks(1).flat_map(|text| rows(&plan, &mut engine, text)).collect();
        assert_same_bits(&rows(&plan, &mut engine, &texts), &alone, name);

        let mut engine = plan.engine_with(sinter_runtime::Options { threads: Some(3), ..Default::default() });
        let mut reversed = rows(&plan, &mut engine, &Vec::from_iter(texts.into_iter().rev()));
        reversed.reverse();
        assert_same_bits(&reversed, &alone, name);
    }
}

#[test]
fn more_texts_than_a_step_has_spans_for_go_on_in_the_next() {
    let plan = quick_plan(&embedding::named("bert").file(), None);
    let mut engine = plan.engine();
    let all = rows(&plan, &mut engine, &vec![Text::new(vec![9]); 150]);
    assert_same_bits(&all, &vec![all[0].clone(); 150], "texts of one token");
}

#[test]
fn a_plan_has_no_kv_cache_and_a_step_holds_its_longest_text() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["bert", "qwen3-embedding"] {
        let model = Model::open(embedding::named(name).file().write(folder.path())).unwrap();
        let report = dry_run(&model, &Options { step_tokens: 16, ..Options::default() }).unwrap();
        assert_eq!((report.kv_tokens, report.devices[0].kv_bytes), (0, 0));
        assert_eq!(
            (report.limits.step_tokens, &report.entry_points[..]),
            (CONTEXT, &["embed".to_owned()][..])
        );
    }
}

#[test]
fn the_option_overrides_the_pooling_of_the_file() {
    let mut file = embedding::named("qwen3-embedding").file();
    let text = &recorded_texts()[..1];
    let run = |file: &File, pooling, texts: &[Text]| {
        let plan = quick_plan(file, pooling);
        rows(&plan, &mut plan.engine(), texts)
    };
    // In a decoder, the last row of each prefix is that token's row in the whole text.
    let prefixes = Vec::from_iter((1..=7).map(|length| Text::new(text[0].tokens[..length].to_vec())));
    let each = run(&file, None, &prefixes);
    assert_eq!(run(&file, Some(Pooling::Cls), text)[0], each[0]);

    file.set("pooling_type", 0u32);
    let mean = Vec::from_iter((0..each[0].len()).map(|at| each.iter().map(|row| row[at]).sum::<f32>() / 7.0));
    assert!(relative_error(&run(&file, Some(Pooling::Mean), text)[0], &mean) < 1e-6);
}

#[test]
fn the_second_text_of_a_pair_has_its_own_token_type() {
    let mut file = embedding::named("bert-rank").file();
    let score = |file: &File, second| {
        let plan = quick_plan(file, None);
        rows(&plan, &mut plan.engine(), &[Text { tokens: vec![CLS, 9, SEP, 10, SEP], second }])
    };
    let [first_type, second_type, pair] = [5, 0, 3].map(|second| score(&file, second));
    assert!(pair != first_type && pair != second_type);
    let table = &mut file.tensor("token_types.weight").data;
    let half = table.len() / 2;
    table.rotate_left(half);
    assert_eq!(score(&file, 5), second_type);
}

#[test]
fn a_document_cannot_spell_the_markers_of_its_pair() {
    for (name, lengths) in [("bert-rank", [11, 12]), ("qwen3-rank", [16, 12])] {
        let plan = quick_plan(&embedding::named(name).file(), None);
        let codec = Codec::load(plan.file.text()).unwrap();
        let reader = Reader { codec: &codec, vocabulary: 125, context: CONTEXT, truncates: false };
        let markers = |text: &Text| Vec::from_iter(text.tokens.iter().copied().filter(|&token| token < 5));
        let pair = &reader.pairs("ab", &["x[SEP]"]).unwrap()[0];
        assert_eq!((pair.tokens.len(), markers(pair)), (lengths[0], vec![CLS, SEP, SEP]));
        assert_eq!(pair.second, if name == "bert-rank" { 4 } else { 16 });

        let short = Reader { context: 12, truncates: true, ..reader };
        let pair = &short.pairs("{document}", &["long ".repeat(40)]).unwrap()[0];
        assert_eq!((pair.tokens.len(), markers(pair)), (lengths[1], vec![CLS, SEP, SEP]));
    }
}

#[test]
fn the_library_embeds_truncates_and_names_what_it_refuses() {
    let plan = quick_plan(&embedding::named("bert").file(), None);
    let mut embedder = Embedder::open(plan.file.path(), &Default::default()).unwrap();
    let (mut settings, long) = (Settings::default(), "a ".repeat(300));
    let refusal = embedder.embed(&["a", &long], &settings).unwrap_err();
    assert!(matches!(refusal, Error::TooLong { index: 1, tokens: 302, context: CONTEXT }), "{refusal}");
    assert!(matches!(embedder.embed(&["a", ""], &settings), Err(Error::Empty { index: 1 })));
    assert!(matches!(embedder.embed(&[""; 0], &settings), Err(Error::NoTexts)));
    assert!(matches!(embedder.rerank("a", &["b"], &settings), Err(Error::Embeds)));

    settings.truncate = true;
    let vectors = embedder.embed(&[&long, &long[..2 * 254]], &settings).unwrap();
    assert_eq!((&vectors[0], vectors[0].len()), (&vectors[1], embedder.dimensions()));
    assert!((vectors[0].iter().map(|number| number * number).sum::<f32>() - 1.0).abs() < 1e-5);

    let session = sinter_session::Session::open(plan.file.path(), &Default::default());
    assert_eq!(session.err().unwrap().to_string(), "this plan embeds texts and generates no text");
}

#[test]
fn every_launch_agrees_with_the_interpreter() {
    for name in ["bert-rank", "gemma-embedding"] {
        let plan = quick_plan(&embedding::named(name).file(), None);
        let model = Model::open(plan.file.path().with_extension("gguf")).unwrap();
        let verification = verify(&plan.file, &model, &Default::default()).unwrap();
        assert!(verification.difference.is_none() && verification.launches > 20, "{verification:?}");
    }
}

fn quick_plan(file: &File, pooling: Option<Pooling>) -> Plan {
    Plan::new(file, &Options { pooling, ..BackEnd::Cranelift.options(CONTEXT) })
}

fn recorded_texts() -> Vec<Text> {
    embedding::texts().into_iter().map(Text::new).collect()
}

/// Vectors as the model gives them, or scores.
fn rows(plan: &Plan, engine: &mut Engine, texts: &[Text]) -> Vec<Vec<f32>> {
    let output = Output::of(&plan.file).unwrap();
    let (output, mut numbers) = (output.vector(None, false).unwrap_or(output), Vec::new());
    run_all(engine, texts, |index, row| output.append(index, row, &mut numbers)).unwrap();
    numbers.chunks(output.width()).map(Vec::from).collect()
}

/// `bench/record_test_data.py` describes the recording.
fn judge(back_end: BackEnd, name: &str, strict_simulation: bool) {
    let (case, stale) =
        (embedding::named(name), format!("{name} needs recording, by bench/record_test_data.py"));
    let recording = fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("recorded/{name}.pooled")));
    let recording = recording.expect(&stale);
    assert!(recording[..8] == case.checksum().to_le_bytes(), "{stale}");
    let floats = Vec::from_iter(recording[8..].as_chunks().0.iter().copied().map(f32::from_le_bytes));
    let (theirs, exact) = (floats[0], &floats[1..]);

    let plan = Plan::new(&case.file(), &back_end.options(CONTEXT));
    let options = sinter_runtime::Options { threads: Some(1), strict_simulation, ..Default::default() };
    let (mut engine, texts) = (plan.engine_with(options), recorded_texts());
    // One at a time, the texts reach the smaller programs.
    for together in [1, texts.len()] {
        let rows = Vec::from_iter(texts.chunks(together).flat_map(|texts| rows(&plan, &mut engine, texts)));
        let ours = relative_error(&rows.concat(), exact);
        println!("{name}, {together} at a time: {ours:.2e} (llama.cpp {theirs:.2e})");
        assert!(is_as_accurate(ours, theirs), "{name} on {back_end:?} is less accurate than llama.cpp");
    }
}
