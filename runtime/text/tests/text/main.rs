//! The crate as its callers see it, on small made-up vocabularies.

mod chat;
mod sampler;
mod tokenizer;

use sinter_text::{SpecialTokens, TextModel};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

/// Token `b` is byte `b`, then come BOS, EOS, the product of each merge, and `extra`.
fn byte_level(pre: &str, merges: &[&str], extra: &[(&str, i32)]) -> TextModel {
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

fn add(model: &mut TextModel, spelling: &str, kind: i32) {
    model.tokens.push(spelling);
    model.token_types.push(kind);
}
