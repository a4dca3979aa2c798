//! WordPiece and Unigram.

use sinter_text::{EncodeOptions, LongStart, SpecialTokens, TextModel, Tokenizer};

use crate::tokenizer::{PLAIN, refusal, spelled};
use crate::vocabularies::{CONTROL, NORMAL, add};

fn model(kind: &str, scored: &[(&str, f32)]) -> TextModel {
    let special = SpecialTokens { unknown: Some(0), bos: Some(1), eos: Some(2), ..Default::default() };
    let mut model = TextModel { kind: kind.into(), special, scores: vec![0.0; 3], ..Default::default() };
    ["?", "<a>", "<z>"].iter().for_each(|spelling| add(&mut model, spelling, CONTROL));
    for &(spelling, score) in scored {
        add(&mut model, spelling, NORMAL);
        model.scores.push(score);
    }
    model
}

fn word_piece() -> TextModel {
    model(
        "bert",
        &["▁un", "▁una", "ble", "able", "▁a", "a", "▁Á", "▁,", "▁$", "▁世"].map(|piece| (piece, 0.0)),
    )
}

fn unigram() -> TextModel {
    let scored =
        [("▁", -1.0), ("▁a", -3.0), ("▁ab", -9.0), ("a", -5.0), ("b", -5.0), ("bc", -2.0), ("c", -1.0)];
    TextModel { add_space_prefix: Some(true), ..model("t5", &scored) }
}

#[test]
fn word_piece_takes_the_longest_piece_and_gives_up_on_whole_words() {
    assert_eq!(spelled(&word_piece(), "unable unx a▁a", EncodeOptions::default()), "<a> ▁una ble ? ? <z>");
    assert_eq!(spelled(&word_piece(), "a".repeat(100), PLAIN).len(), "▁a".len() + 2 * 99);
    assert_eq!(spelled(&word_piece(), "a".repeat(101), PLAIN), "?");
}

#[test]
fn word_piece_drops_controls_and_sets_punctuation_and_ideographs_apart() {
    assert_eq!(spelled(&word_piece(), "a\u{200b}\0a,$世a\u{a0}\r\na🦙", PLAIN), "▁a a ▁, ▁$ ▁世 ▁a ?");
    assert_eq!(spelled(&word_piece(), b"a\xffa", PLAIN), "▁a a");
}

#[test]
fn a_start_is_too_long_only_if_the_whole_text_is() {
    const START: usize = 1 << 20;
    let tokenizer = Tokenizer::new(&word_piece()).unwrap();
    let words = "a ".repeat(START);
    assert_eq!(tokenizer.long_start(&words, 8), Some(LongStart { bytes: START, tokens: START / 2 + 2 }));
    assert_eq!(tokenizer.long_start(&words[..START - 1], 8), None);

    // Spaces are dropped, and the word that has 100 tokens before the cut is unknown as a whole.
    let fitting = " ".repeat(START - 100) + &"a".repeat(101);
    assert_eq!((tokenizer.encode(&fitting, PLAIN).len(), tokenizer.long_start(&fitting, 8)), (1, None));
}

#[test]
fn only_an_uncased_vocabulary_loses_case_and_accents() {
    let mut model = word_piece();
    assert_eq!(spelled(&model, "Á A\u{301}", PLAIN), "▁a ▁a");
    model.normalizer.lowercase = Some(false);
    assert_eq!(spelled(&model, "Á A", PLAIN), "▁Á ?");
}

#[test]
fn unigram_finds_the_best_sum_and_joins_unknown_characters() {
    assert_eq!(spelled(&unigram(), "abc 世界c", EncodeOptions::default()), "▁a bc ▁ ? c <z>");
}

#[test]
fn unigram_keeps_collapses_or_trims_spaces() {
    let mut model = unigram();
    assert_eq!(spelled(&model, " a  a ", PLAIN), "▁a ▁ ▁a ▁");
    model.normalizer.remove_extra_whitespaces = Some(true);
    assert_eq!(spelled(&model, " a  a ", PLAIN), "▁a ▁a");
    model.normalizer.keep_last_space = Some(true);
    assert_eq!(spelled(&model, " a  a ", PLAIN), "▁a ▁a ▁");
}

#[test]
fn a_character_map_replaces_its_keys_and_a_damaged_one_never_panics() {
    // The root's children are at their own bytes. That for `X` ends a key, whose value lies in node 1.
    let mut nodes = [0u32; 128];
    nodes[usize::from(b'X')] = u32::from(b'X') | 0x100 | u32::from(b'X' ^ 1) << 10;
    nodes[1] = 0x8000_0002;
    let trie = nodes.into_iter().flat_map(u32::to_le_bytes);
    let whole = Vec::from_iter(512u32.to_le_bytes().into_iter().chain(trie).chain(*b"-\0bc\0"));
    let with = |bytes: &[u8]| TextModel { character_map: bytes.to_vec(), ..unigram() };
    assert_eq!(spelled(&with(&whole), "aX", PLAIN), "▁a bc");
    assert_eq!(spelled(&with(&whole[..516]), "aX", PLAIN), "▁a ?");
    assert!(refusal(&with(&whole[..300])).contains("precompiled_charsmap"));
}
