use rand::prelude::*;
use sinter_text::{Decoder, EncodeOptions, TextModel, Tokenizer};

use crate::vocabularies::{CONTROL, NORMAL, USER_DEFINED, add, byte_level, sentence_piece};

pub const PLAIN: EncodeOptions = EncodeOptions { add_special: false, parse_special: false };

/// The spellings of the tokens of `text`, with spaces between them.
pub fn spelled(model: &TextModel, text: impl AsRef<[u8]>, options: EncodeOptions) -> String {
    let tokens = Tokenizer::new(model).unwrap().encode(text, options);
    let spellings = tokens.iter().map(|&token| str::from_utf8(&model.tokens[token as usize]).unwrap());
    spellings.collect::<Vec<_>>().join(" ")
}

pub fn refusal(model: &TextModel) -> String {
    Tokenizer::new(model).err().expect("the model is refused").to_string()
}

#[test]
fn merges_go_by_rank_then_from_the_left_and_stay_inside_words() {
    let model = byte_level("gpt-2", &["c Ġ", "b c", "a b", "a a", "Ġ aa"], &[]);
    assert_eq!(spelled(&model, "abc aaa", PLAIN), "a bc Ġaa a");
}

#[test]
fn listed_merges_outrank_scores_and_stop_at_line_breaks() {
    let scored = ["a", "b", "▁", "\n", "▁a", "ab", "b\n", "\n\n\n"].map(|spelling| (spelling, 0.0));
    let mut model = TextModel { kind: "gemma4".into(), add_bos: Some(false), ..sentence_piece(&scored) };
    model.merges = ["b \n", "a b", "▁ a"].into_iter().collect();
    model.special.bos = Some(1);
    let tokens = spelled(&model, " ab\n\n\n aé", EncodeOptions::default());
    assert_eq!(tokens, "<s> ▁ ab \n\n\n ▁a <0xC3> <0xA9>");
}

#[test]
fn llama_3_adds_bos_and_takes_whole_words_where_qwen_does_neither() {
    let model = |pre| byte_level(pre, &["a b"], &[("abc", NORMAL)]);
    assert_eq!(spelled(&model("llama-bpe"), "abc", EncodeOptions::default()), "<s> abc");
    assert_eq!(spelled(&model("qwen2"), "abc", EncodeOptions::default()), "ab c");
    let stated = TextModel { add_bos: Some(false), add_eos: Some(true), ..model("llama-bpe") };
    assert_eq!(spelled(&stated, "abc", EncodeOptions::default()), "abc </s>");
}

#[test]
fn control_tokens_are_parsed_on_request_and_user_defined_ones_always() {
    let model = byte_level("gpt-2", &["a b"], &[("<u>", USER_DEFINED), ("s>long", CONTROL)]);
    assert_eq!(spelled(&model, "<s>a<u>b", EncodeOptions::default()), "<s> a <u> b");
    assert_eq!(spelled(&model, "<s>a<u>b", PLAIN), "< s > a <u> b");
    assert_eq!(spelled(&model, "<s>long", EncodeOptions::default()), "< s>long");
}

#[test]
fn bytes_that_are_not_utf8_go_as_in_llama_cpp() {
    let tokenizer = Tokenizer::new(&byte_level("gpt-2", &["a b"], &[])).unwrap();
    assert_eq!(tokenizer.encode(b"x\xe4\xb8", PLAIN), tokenizer.encode("x\u{fffd}\u{fffd}", PLAIN));
    assert_eq!(tokenizer.encode(b"\xed\xa0\x80", PLAIN), [0xed, 0xa0, 0x80]);
    assert_eq!(spelled(&sentence_piece(&[("▁", 0.0)]), b"\xff\xe4", PLAIN), "▁ <0xFF> <0xE4>");
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let model =
        sentence_piece(&[("▁", 0.0), ("a", 0.0), ("ab", -2.0), ("bc", -1.0), ("▁a", -3.0), ("cd", 1.0)]);
    assert_eq!(spelled(&model, "abc é\n", EncodeOptions::default()), "<s> ▁a bc ▁ <0xC3> <0xA9> <0x0A>");
    assert_eq!(spelled(&model, "abcd</s>a", EncodeOptions::default()), "<s> ▁ ab cd </s> ▁a");
    assert_eq!(spelled(&model, "", EncodeOptions::default()), "<s>");
    assert_eq!(spelled(&TextModel { add_space_prefix: Some(false), ..model }, "a", PLAIN), "a");
}

#[test]
fn phi_3_drops_white_space_after_its_markup() {
    let model = sentence_piece(&[("▁", 0.0), ("a", 0.0), ("▁a", 0.0)]);
    let phi = TextModel { model_name: Some("Phi-3 Mini".into()), ..model.clone() };
    assert_eq!(spelled(&model, "</s>\na", EncodeOptions::default()), "<s> </s> ▁ <0x0A> a");
    assert_eq!(spelled(&phi, "</s>\na", EncodeOptions::default()), "<s> </s> ▁a");
}

#[test]
fn one_endless_word_is_merged() {
    let model = byte_level("gpt-2", &["a a", "aa aa"], &[]);
    assert_eq!(spelled(&model, "a".repeat(400_003), PLAIN), "aaaa ".repeat(100_000) + "aa a");
}

#[test]
fn every_end_token_ends_generation() {
    let extra =
        [("<|im_start|>", CONTROL), ("<|im_end|>", NORMAL), ("<|end|>", CONTROL), ("<stop>", CONTROL)];
    let mut model = byte_level("gpt-2", &["a b"], &extra);
    model.special.eot = Some(262);
    let tokenizer = Tokenizer::new(&model).unwrap();
    assert_eq!(tokenizer.end_of_generation(), [257, 260, 261, 262]);
    assert!(tokenizer.is_control(260));

    add(&mut model, "<|return|>", CONTROL);
    add(&mut model, "<|call|>", CONTROL);
    assert_eq!(Tokenizer::new(&model).unwrap().end_of_generation(), [257, 260, 262, 263, 264]);
}

#[test]
fn streamed_text_equals_the_whole() {
    let spaces = TextModel { add_space_prefix: Some(false), ..sentence_piece(&[("▁", 0.0)]) };
    for model in [byte_level("gpt-2", &["a b"], &[]), spaces] {
        let tokenizer = Tokenizer::new(&model).unwrap();
        let mut tokens =
            tokenizer.encode("ab 🦙\n</s>\u{ad}é", EncodeOptions { parse_special: true, ..PLAIN });
        *tokens.last_mut().unwrap() = 9999;
        for (show_control, expected) in
            [(false, "ab 🦙\n\u{ad}\u{fffd}"), (true, "ab 🦙\n</s>\u{ad}\u{fffd}")]
        {
            let (mut decoder, mut streamed) = (Decoder::new(show_control), String::new());
            tokens.iter().for_each(|&token| streamed += decoder.push(&tokenizer, token));
            assert_eq!(streamed + decoder.finish(), expected);
            assert_eq!(tokenizer.decode(&tokens, show_control), expected);
        }
    }
}

#[test]
fn faults_in_the_model_are_named() {
    let good = || byte_level("gpt-2", &["a b"], &[]);
    assert!(refusal(&byte_level("nonesuch", &["a b"], &[])).contains("pre-tokenizer \"nonesuch\""));
    assert!(refusal(&TextModel { kind: "rwkv".into(), ..good() }).contains("tokenizer \"rwkv\""));
    assert!(refusal(&byte_level("gpt-2", &[], &[])).contains("no merges"));
    assert!(
        refusal(&TextModel { token_types: vec![1], ..good() }).contains("259 tokens but only 1 token types")
    );
    assert!(refusal(&TextModel::default()).contains("no vocabulary"));
    let lone = TextModel { kind: "llama".into(), tokens: ["a"].into_iter().collect(), ..Default::default() };
    assert!(refusal(&lone).contains("BOS"));

    let warnings = |model| Tokenizer::new(&model).unwrap().warnings().join("\n");
    assert_eq!(warnings(good()), "");
    assert!(warnings(TextModel { pre_tokenizer: None, ..good() }).contains("tokenizer.ggml.pre"));
    let mut stray = good();
    stray.special.eos = Some(5000);
    assert!(warnings(stray).contains("EOS token 5000"));
}

#[test]
fn any_text_survives_any_tokenizer_and_a_damaged_vocabulary_causes_no_panic() {
    let parts = [
        "a", "b", " ", "\n", "\0", "1", "'s", "é", "中", "\u{301}", "▁", "<|", "a|>", ">", "[u]", "</s>",
        "\u{fdd0}",
    ];
    let mut random = StdRng::seed_from_u64(5);
    for _ in 0..2000 {
        let mut bytes = vec![random.random()];
        for _ in 0..random.random_range(0..24) {
            bytes.extend(parts.choose(&mut random).unwrap().as_bytes());
            bytes.extend(random.random_bool(0.03).then(|| random.random::<u8>()));
        }
        crate::properties::check(&bytes);
    }
}
