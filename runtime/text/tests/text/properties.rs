//! What must hold for any vocabulary and any text. The tests and the fuzzer both check it.

use serde_json::json;
use sinter_text::{ChatRequest, ChatTemplate, Decoder, EncodeOptions, TextModel, Tokenizer};

use crate::vocabularies::{CONTROL, NORMAL, USER_DEFINED, add, byte_level, sentence_piece};

#[rustfmt::skip]
const PRE_TOKENIZERS: [&str; 12] = [
    "default", "gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "deepseek-llm", "deepseek-coder",
    "deepseek-v3", "kimi-k2", "tekken", "gpt-4o",
];
const MARKUP: [(&str, i32); 3] = [("<|a|>", CONTROL), ("<|a|>>", CONTROL), ("[u]", USER_DEFINED)];

/// The first byte chooses the kind of tokenizer. The rest is its text, and a change to its vocabulary.
pub fn check(bytes: &[u8]) {
    let [kind, text @ ..] = bytes else { return };
    let mut model = model(usize::from(kind & 15));
    if kind & 16 == 0 {
        return check_sound_vocabulary(&Tokenizer::new(&model).unwrap(), text);
    }
    if kind & 32 == 0 {
        for line in text.split(|&byte| byte == 0).take(16) {
            model.tokens.push(line.get(1..).unwrap_or_default());
            model.token_types.push(line.first().map_or(NORMAL, |&byte| i32::from(byte % 8)));
            model
                .scores
                .resize(model.tokens.len(), f32::from_bits((line.len() as u32).wrapping_mul(0x7fc0_0001)));
            model.merges.push(line);
        }
    } else {
        let mut stored = model.to_bytes();
        for &[high, low, byte] in text.as_chunks().0.iter().take(4) {
            let place = usize::from(u16::from_be_bytes([high, low])) % stored.len();
            stored[place] = byte;
        }
        let Ok(damaged) = TextModel::from_bytes(&stored) else { return };
        model = damaged;
    }
    if let Ok(tokenizer) = Tokenizer::new(&model) {
        encode_and_decode(&tokenizer, text, EncodeOptions::default());
        chat(&tokenizer, text);
    }
}

fn check_sound_vocabulary(tokenizer: &Tokenizer, text: &[u8]) {
    for parse_special in [false, true] {
        let decoded = encode_and_decode(tokenizer, text, EncodeOptions { add_special: false, parse_special });
        if let Ok(text) = str::from_utf8(text) {
            assert_eq!(decoded.replace('▁', " "), text.replace('▁', " "));
        }
    }
    let controls =
        |text| chat(tokenizer, text).into_iter().filter(|&token| tokenizer.is_control(token)).count();
    assert_eq!(controls(text), controls(b"a"), "a message made a control token: {text:?}");
}

fn encode_and_decode(tokenizer: &Tokenizer, text: &[u8], options: EncodeOptions) -> String {
    let tokens = tokenizer.encode(text, options);
    assert!(tokens.iter().all(|&token| (token as usize) < tokenizer.vocabulary_size()));
    let (mut decoder, mut streamed) = (Decoder::new(true), String::new());
    tokens.iter().for_each(|&token| streamed += decoder.push(tokenizer, token));
    streamed += decoder.finish();
    assert_eq!(streamed, tokenizer.decode(&tokens, true));
    streamed
}

/// The halves of the text are two messages, which the template joins.
fn chat(tokenizer: &Tokenizer, text: &[u8]) -> Vec<u32> {
    let (first, second) = text.split_at(text.len() / 2);
    let messages =
        [first, second].map(|half| json!({"role": "user", "content": String::from_utf8_lossy(half)}));
    let template =
        ChatTemplate::from_source("<|a|>.{{ messages[0].content | trim }}{{ messages[1].content }}.");
    template.unwrap().render(tokenizer, &ChatRequest::new(messages.into())).unwrap().tokens
}

fn model(kind: usize) -> TextModel {
    if let Some(pre) = PRE_TOKENIZERS.get(kind) {
        return byte_level(pre, &["a a", "a b", "aa ab", "Ġ a", "Ġ Ġ", "Ċ Ċ", "Ã ©", "1 1"], &MARKUP);
    }
    let scored = [("▁", 0.0), ("a", 0.0), ("b", 0.0), ("\n", 0.0), ("aa", -1.0), ("▁a", -2.0), ("ab", 1.0)];
    let mut model = TextModel { add_space_prefix: Some(false), ..sentence_piece(&scored) };
    MARKUP.iter().for_each(|&(spelling, kind)| add(&mut model, spelling, kind));
    model.scores.resize(model.tokens.len(), 0.0);
    if kind % 2 == 1 {
        (model.kind, model.special.bos) = ("gemma4".into(), Some(1));
        model.merges = ["a b", "a a", "▁ a"].into_iter().collect();
    }
    model
}
