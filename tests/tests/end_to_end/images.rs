//! Image encoders: their accuracy on every back end, and their place among other requests.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use half::f16;
use sinter_compiler::Options;
use sinter_generation::Request;
use sinter_image::{Attachments, Encoder, Preparer};
use sinter_runtime::SpecOptions;
use sinter_session::{Message, Session, Settings};
use sinter_tests::VOCABULARY;
use sinter_tests::vision::{self, AFTER, BEFORE, CASES, Case, SIZES, picture};
use sinter_text::Draft;

use crate::core::{Core, request};
use crate::folder::Folder;
use crate::judge::{Recording, is_as_accurate, relative_error};
use crate::plan::{BackEnd, Plan, fill_cache};

const CONTEXT: u32 = 384;

#[test]
fn every_projector_matches_libmtmd_on_the_cpu() {
    for case in CASES {
        let is_native = ["gemma3", "qwen3-vl"].contains(&case.name);
        judge(case, if is_native { BackEnd::Native } else { BackEnd::Cranelift });
    }
}

#[test]
fn every_projector_matches_libmtmd_on_a_simulated_gpu() {
    let targets = ["sim:sm_90", "sim:sm_90", "sim:gfx906", "sim:sm_80", "sim:mp_22"].into_iter().cycle();
    CASES.into_iter().zip(targets).for_each(|(case, target)| judge(case, BackEnd::Simulated(target)));
}

#[test]
fn an_image_is_encoded_once_and_another_of_its_size_never_hits() {
    for (name, pieces) in [("smolvlm", 5), ("qwen3.5", 1)] {
        let plan = compiled(vision::named(name), BackEnd::Cranelift);
        let mut core = Core::new(&plan, 2, None);
        let mut ask = |text: &str, seed| {
            let reply = core.answer(question(&plan, &core, text, &[picture([50, 50], seed)]));
            (reply, core.counts().encoded_images, core.counts().cached_tokens)
        };
        let long = format!("{}@{}", "ab".repeat(25), "cd".repeat(20));
        let (first, ..) = ask(&long, 1);
        let (again, encoded, cached) = ask(&long, 1);
        assert!(again == first && encoded == pieces && cached >= 64, "{name}: {encoded}, {cached}");
        assert_eq!(ask("elsewhere@", 1).1, pieces);
        let (other, encoded, cached_since) = ask(&long, 2);
        assert!(other != first && encoded == 2 * pieces && cached_since - cached <= 51, "{name}");
    }
}

#[test]
fn requests_with_images_get_the_same_answers_together_as_alone() {
    for name in ["gemma3", "qwen2.5-vl"] {
        let plan = compiled(vision::named(name), BackEnd::Cranelift);
        let mut alone = Core::new(&plan, 1, None);
        // The pool is too small for all, and every step has drafts.
        let mut together =
            Core::drafting(&plan, 3, Some(CONTEXT), SpecOptions { always: true, ..Default::default() });
        let [square, wide, tiny] = SIZES.map(|size| picture(size, 1));
        let requests = [
            question(&plan, &alone, "ababab", &[]),
            question(&plan, &alone, "a@b@a", &[square.clone(), wide]),
            question(&plan, &alone, "@@", &[tiny.clone(), tiny]),
            question(&plan, &alone, &format!("{}@", "ab".repeat(40)), &[square]),
        ];
        let readers = requests.clone().map(|request| together.submit(request));
        for (reader, request) in readers.into_iter().zip(requests) {
            assert_eq!(together.finish(reader), alone.answer(request), "{name}");
        }
    }
}

#[test]
fn a_session_chats_about_images() {
    let plan = compiled(vision::named("mistral3"), BackEnd::Cranelift);
    let mut session = Session::open(plan.file.path(), &Default::default()).unwrap();
    let mut settings = Settings::default();
    (settings.max_tokens, settings.sampling.temperature) = (Some(12), 0.0);
    let about = |file: &[u8]| [Message::new("user", "what?").with_image(file)];
    let mut ask = |file: &[u8]| session.chat(&about(file), &settings, |_| ControlFlow::Continue(()));
    let [first, again, other] = [0, 0, 1].map(|index| ask(&picture(SIZES[index], 1)).unwrap());
    assert!(
        first.text == again.text && again.cached_tokens > 30 && other.cached_tokens == 5,
        "{again:?} {other:?}"
    );
    assert_eq!(ask(b"text").unwrap_err().to_string(), "the image is no PNG, JPEG, WebP or GIF");
    assert!(session.chat_prompt(&about(b"")).unwrap_err().to_string().contains("Session::chat"));
}

fn compiled(case: Case, back_end: BackEnd) -> Plan {
    let [image_min_tokens, image_max_tokens] = [0, 1].map(|end| case.tokens().map(|tokens| tokens[end]));
    let options = Options {
        image_min_tokens,
        image_max_tokens,
        sequences: 3,
        step_tokens: 16,
        ..back_end.options(CONTEXT)
    };
    Plan::with_projector(&case.model(), &case.projector(), &options)
}

fn attachments(plan: &Plan) -> Attachments {
    Attachments::new(plan.file.manifest().vision.as_ref().map(Preparer::new), CONTEXT)
}

/// Each `@` in the text is the next of the files.
fn question(plan: &Plan, core: &Core, text: &str, files: &[Vec<u8>]) -> Request {
    let (mut images, mut draft) = (attachments(plan), Draft::default());
    let text =
        files.iter().fold(text.to_owned(), |text, file| text.replacen('@', &images.attach(file).unwrap(), 1));
    draft.push_markup(&text);
    let (tokens, images, _) = images.encode(&draft, core.codec.tokenizer());
    let mut request = Request { images, ..request(tokens, 1, 24) };
    request.sampling.top_logprobs = Some(2);
    request
}

/// Steps of text come between the encoder's stages, as they do in a server.
fn rows(plan: &Plan, file: &[u8]) -> Vec<f32> {
    let (mut engine, mut images, mut encoder) = (plan.strict_engine(), attachments(plan), Encoder::default());
    images.attach(file).unwrap();
    let mut numbers = Vec::new();
    for piece in &images.images()[0].pieces {
        while !encoder.holds(piece) {
            encoder.advance(&mut engine, piece, Duration::ZERO).unwrap();
            fill_cache(&mut engine, &BEFORE);
        }
        let rows = engine.read_image_rows(piece.rows).unwrap();
        numbers.extend((0..piece.rows).flat_map(|row| rows.floats(row)));
    }
    numbers
}

/// `bench/record_test_data.py` describes the recording.
fn judge(case: Case, back_end: BackEnd) {
    let stale = format!("vision-{} needs recording, by bench/record_test_data.py", case.name);
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("recorded/{}.vision", case.name));
    let recording = fs::read(path).expect(&stale);
    let mut rest = &recording[..];
    let mut take = |bytes: usize| rest.split_off(..bytes).expect(&stale);
    assert!(take(8) == case.checksum().to_le_bytes(), "{stale}");

    let (plan, folder) = (compiled(case, back_end), Folder::empty());
    folder.write("ids", format!("{BEFORE:?} -1 {AFTER:?}"));
    for size in SIZES {
        let (file, what) = (picture(size, 1), format!("{} on {back_end:?}, {size:?}", case.name));
        let [count, theirs] = [take(4), take(4)].map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap()));
        let exact =
            take(2 * count as usize).as_chunks().0.iter().map(|&bits| f16::from_le_bytes(bits).to_f32());
        let ours = relative_error(&rows(&plan, &file), &Vec::from_iter(exact));
        println!("{what}: rows {ours:.2e} (llama.cpp {theirs:.2e})");
        assert!(is_as_accurate(ours, theirs), "{what}: its rows are less accurate than llama.cpp's");

        folder.write("picture", file);
        let (plan, last) = (plan.file.path().display(), AFTER.len());
        folder.succeeds(&format!(
            "sinter-run logits {plan} --ids ids --image picture --last {last} -o out.npy -t 1"
        ));
        let logits = folder.floats("out.npy").chunks(VOCABULARY as usize).map(Vec::from).collect();
        let recording = Recording::from_bytes(take(8 + 2 * last * VOCABULARY as usize), VOCABULARY);
        assert_eq!(recording.complaint(&what, &logits), None);
    }
}
