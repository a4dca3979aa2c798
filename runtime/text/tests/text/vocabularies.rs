//! Small made-up vocabularies.

use sinter_text::{SpecialTokens, TextModel};

pub const NORMAL: i32 = 1;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

/// Token `b` is byte `b`, then come BOS, EOS, the product of each merge, and `extra`.
pub fn byte_level(pre: &str, merges: &[&str], extra: &[(&str, i32)]) -> TextModel {
    let mut model = TextModel {
        kind: "gpt2".into(),
        pre_tokenizer: Some(pre.into()),
        merges: merges.iter().collect(),
        special: SpecialTokens { bos: Some(256), eos: Some(257), ..Default::default() },
        ..Default::default()
    };
    let mut spare = '\u{100}'..;
    for byte in (0..=255u8).map(char::from) {
        let is_hidden = byte.is_control() || byte.is_whitespace() || byte == '\u{ad}';
        add(&mut model, &if is_hidden { spare.next().unwrap() } else { byte }.to_string(), NORMAL);
    }
    add(&mut model, "<s>", CONTROL);
    add(&mut model, "</s>", CONTROL);
    merges.iter().for_each(|merge| add(&mut model, &merge.replace(' ', ""), NORMAL));
    extra.iter().for_each(|&(spelling, kind)| add(&mut model, spelling, kind));
    model
}

pub fn add(model: &mut TextModel, spelling: &str, kind: i32) {
    model.tokens.push(spelling);
    model.token_types.push(kind);
}

pub fn sentence_piece(scored: &[(&str, f32)]) -> TextModel {
    let mut model = TextModel { kind: "llama".into(), scores: vec![0.0; 259], ..Default::default() };
    ["<unk>", "<s>", "</s>"].iter().for_each(|spelling| add(&mut model, spelling, CONTROL));
    (0..256).for_each(|byte| add(&mut model, &format!("<0x{byte:02X}>"), BYTE));
    for &(spelling, score) in scored {
        add(&mut model, spelling, NORMAL);
        model.scores.push(score);
    }
    model
}
