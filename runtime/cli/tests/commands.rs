//! The command line, on a plan with no commands: its logits are all zero.

use std::fs;
use std::ops::ControlFlow;
use std::process::{Command, Output, Stdio};

use sinter_plan::*;
use sinter_session::{Message, Session};
use sinter_text::TextModel;
use tempfile::TempDir;

const LIMITS: Limits = Limits { context: 40, sequences: 2, step_tokens: 8 };
const TOKENS: [&str; 4] = ["a", "b", "c", "<|endoftext|>"];

fn folder_with_plan(gpu: Option<DeviceKind>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = PlanWriter::create(folder.path().join("plan")).unwrap();
    let mut text = TextModel {
        kind: "gpt2".into(),
        pre_tokenizer: Some("gpt-2".into()),
        tokens: TOKENS.into_iter().collect(),
        token_types: vec![1, 1, 1, 3],
        merges: ["c c"].into_iter().collect(),
        chat_template: Some("{% for message in messages %}ab{{ message.content }}{% endfor %}".into()),
        ..TextModel::default()
    };
    (text.special.bos, text.special.eos) = (Some(3), Some(3));
    let device = |kind| Device {
        name: "DEVICE".into(),
        target: "target".into(),
        kind,
        code: None,
        kernels: Vec::new(),
        weights_bytes: 0,
        weights: None,
        scratch_bytes: 32,
        counters_bytes: 0,
        self_test: None,
        offload: None,
        caches: Vec::new(),
    };
    let host = DeviceKind::Cpu(HostCode {
        architecture: std::env::consts::ARCH.into(),
        features: Vec::new(),
        tuned_for: None,
    });
    let program = Program::with_logits(8, Vec::new(), Vec::new(), Location::in_scratch(0, 0, 16));
    let manifest = Manifest {
        producer: "test".into(),
        model: Model {
            name: "zero".into(),
            architecture: "none".into(),
            vocabulary: 4,
            trained_context: 40,
            bytes_read_per_token: 1_000_000_000,
            operations_per_token: 2_000_000_000,
        },
        limits: LIMITS,
        kv_pages: Capacity::of(LIMITS).kv_pages,
        max_outputs: LIMITS.sequences,
        step: StepLayout::new(Capacity::of(LIMITS)),
        devices: [host].into_iter().chain(gpu).map(device).collect(),
        entry_points: vec![EntryPoint::of_model(LOGITS, 4, vec![program])],
        external: None,
        speculation: None,
        embedding: None,
        vision: None,
        text: Some(writer.blob(&text.to_bytes()).unwrap()),
        inspection: None,
    };
    writer.finish(&manifest).unwrap();
    folder
}

fn command(folder: &TempDir, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sinter-run"));
    command.current_dir(folder).args(line.split(' '));
    command
}

/// Standard output and standard error.
#[track_caller]
fn run(folder: &TempDir, line: &str, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command(folder, line).output().unwrap();
    let [output, errors] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{line}: {errors}");
    (output, errors)
}

#[test]
fn generate_prints_only_new_text_and_stops_for_each_reason() {
    let folder = folder_with_plan(None);
    let text = |flags: &str| run(&folder, &format!("generate -m plan -p ab {flags}"), 0).0;
    assert_eq!(text("--temp 0 -n 5 -no-cnv -t -1"), "aaaaa");
    assert_eq!(text("--temp 0 -n 0"), "");
    assert_eq!(text("--temp 0 -n -1").len(), 38);
    assert_eq!(text("--temp 0 --chat -sys c").len(), 33);
    assert_eq!(text("--temp 0 --presence-penalty 1"), "c");
    assert_eq!(text("--temp 0 --frequency_penalty 1 --ignore-eos --stop bc"), "ca");

    let sampled = |seed| text(&format!("--ignore-eos --seed {seed}"));
    assert_eq!(sampled(1), sampled(1));
    assert_ne!(sampled(1), sampled(2));
    assert!(run(&folder, "generate plan -p ab --temp 0", 0).1.contains("context of 40 tokens is full"));
}

#[test]
fn files_as_editors_save_them_give_the_clean_files_result() {
    let folder = folder_with_plan(None);
    let encodings: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| format!("{text}\n").into(),
        |text| format!("\u{feff}{text}\r\n").into(),
        |text| format!("\u{feff}{text}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for encode in encodings {
        let template = "{{ raise_exception(messages | map(attribute='content') | list) }}";
        for (name, text) in [("prompt", "a b"), ("template", template), ("ids", "[1, 2]")] {
            fs::write(folder.path().join(name), encode(text)).unwrap();
        }
        let seen = run(&folder, "generate plan -f prompt --chat --chat-template-file template", 1).1;
        assert_eq!(seen, "error: ['a b']\n");
        run(&folder, "logits plan --ids ids -o out.npy", 0);
        assert_eq!(fs::metadata(folder.path().join("out.npy")).unwrap().len(), 128 + 2 * 16);
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let folder = folder_with_plan(None);
    for line in ["generate plan -p ab --temp 0", "bench plan -p 8 -n 2", "profile plan -p 8 -n 2 --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(&folder, line).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
}

#[test]
fn logits_writes_an_array_of_the_rows_asked_for() {
    let folder = folder_with_plan(None);
    fs::write(folder.path().join("ids"), "0 1 2\n3, 0 1 2 3 0 1 2\n").unwrap();
    for (flags, rows) in [("-t 1", 11), ("--step 1", 11), ("--step 3 --last 4", 4), ("--last 99", 11)] {
        run(&folder, &format!("logits plan --ids ids -o out.npy {flags}"), 0);
        let bytes = fs::read(folder.path().join("out.npy")).unwrap();
        assert_eq!(
            (&bytes[..10], bytes[127], bytes.len()),
            (&b"\x93NUMPY\x01\x00v\x00"[..], b'\n', 128 + 16 * rows)
        );
        assert!(String::from_utf8_lossy(&bytes).contains(&format!("'shape': ({rows}, 4)")));
    }
}

#[test]
fn bench_reports_rates_and_skips_a_half_of_zero_tokens() {
    let folder = folder_with_plan(None);
    let report = |flags: &str| -> serde_json::Value {
        serde_json::from_str(&run(&folder, &format!("bench plan --json {flags}"), 0).0).unwrap()
    };
    let ratio = |report: &serde_json::Value, over: &str, under: &str| {
        report[over].as_f64().unwrap() / report[under].as_f64().unwrap()
    };
    let both = report("-p 20 -n 4 -d 20 -np 2 -r 5");
    assert!((ratio(&both, "prefill_gops", "prefill_tps") - 2.0).abs() < 1e-9);
    assert!((ratio(&both, "decode_gbps", "decode_tps") - 0.5).abs() < 1e-9);
    assert_eq!(both["decode_runs"].as_array().unwrap().len(), 5);
    assert_eq!(report("-p 0 -n 4")["prefill_tps"], 0.0);
}

#[test]
fn each_refusal_is_one_line_that_names_its_cause() {
    let folder = folder_with_plan(None);
    for (name, text) in [
        ("long", "ab".repeat(30)),
        ("huge", "ab".repeat(1 << 20)),
        ("words", "1 two".into()),
        ("large", "4".into()),
        ("ids", "1 ".repeat(20)),
        ("model", "GGUF".into()),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let cases = [
        ("generate plan -f long", "the prompt has 60 tokens, and the context holds 40"),
        ("generate plan -f huge", "the first 1048576 bytes of the prompt have 1048576 tokens"),
        ("generate plan -f absent", "absent"),
        ("generate plan -p a --top-p 7", "not 7"),
        ("generate absent -p a", "cannot read absent"),
        ("generate long -p a", "not a Sinter plan"),
        ("generate plan -p a -c 41", "from 1 to 40, not 41"),
        ("bench plan", "a context of 512 tokens, and the limit is 40"),
        ("bench plan -p 1 -n 1 -np 3", "from 1 to 2, not 3"),
        ("profile plan -p 0 -n 1 --trace plan", "would be overwritten"),
        ("logits plan --ids words -o out", "\"two\" is not a token id"),
        ("logits plan --ids large -o out", "token id 4 is outside the vocabulary of 4"),
        ("logits plan --ids ids -o out --step 9", "limit of 8 tokens"),
        ("logits plan --ids ids -o absent/out", "cannot write absent/out"),
        ("logits plan --ids ids -o ./plan", "would be overwritten"),
        ("logits plan --ids ids -o model", "would be overwritten"),
    ];
    for (line, cause) in cases {
        let (output, errors) = run(&folder, line, 1);
        assert!(
            output.is_empty() && errors.contains(cause) && errors.lines().count() == 1,
            "{line}: {errors}"
        );
    }
    assert!(!folder.path().join("out").exists());
    run(&folder, "generate plan", 2);
    assert!(
        run(&folder, "generate -fa plan -p a -n 1 -b 8 -dev CUDA0", 0).1.contains("--device is not used")
    );
    for flags in ["-ngl 99", "-fa on -ctk q8_0", "--cpu-moe"] {
        assert!(
            run(&folder, &format!("serve plan {flags}"), 2).1.contains("give this flag to `sinter compile`")
        );
    }
}

#[test]
fn a_session_refuses_a_huge_prompt_by_its_start_and_still_counts_one() {
    let folder = folder_with_plan(None);
    let mut session = Session::open(folder.path().join("plan"), &Default::default()).unwrap();
    let refusal = "a sequence of 1048576 tokens is longer than the context of 40";
    let huge = "a".repeat(1_100_000);
    assert_eq!(session.checked_text_prompt(&huge).unwrap_err().to_string(), refusal);

    let (one, many) = ([Message::new("user", &huge)], vec![Message::new("user", &huge[..100_000]); 11]);
    for messages in [&one[..], &many] {
        let answer = session.chat(messages, &Default::default(), |_| ControlFlow::Continue(()));
        assert_eq!(answer.unwrap_err().to_string(), refusal);
    }
    assert_eq!(session.chat_prompt(&one).unwrap().len(), 1_100_002);
}

#[test]
fn a_missing_driver_or_gpu_is_a_message() {
    let folder = folder_with_plan(Some(DeviceKind::Cuda { ordinal: 999, capability: 90, exact: true }));
    let errors = run(&folder, "generate plan -p a", 1).1;
    assert!(
        errors.starts_with("error: this plan needs target as DEVICE") && errors.contains("NVIDIA driver"),
        "{errors}"
    );
}
