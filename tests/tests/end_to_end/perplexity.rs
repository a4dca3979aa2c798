//! `sinter-run perplexity`, against the same sums over `sinter-run logits`.

use serde_json::Value;
use sinter_tests::{Random, talking_model};

use crate::folder::Folder;

const CHUNK: usize = 24;
const BOS: u32 = 1;

#[test]
fn it_scores_the_second_half_of_each_whole_chunk_after_a_bos() {
    let mut file = talking_model();
    file.metadata.insert("tokenizer.ggml.add_bos_token", true);
    let folder = Folder::with(&file);
    folder.succeeds("sinter compile model.gguf -o model.plan --cpu-codegen cranelift -c 64 -ub 8");
    // Token 3 is `!`.
    let letters = Random::new(5).tokens(2 * CHUNK as u32 + 9, 26);
    let tokens: Vec<u32> = [BOS].into_iter().chain(letters.iter().map(|letter| letter + 67)).collect();
    let text: String = letters.iter().map(|&letter| char::from(b'a' + letter as u8)).collect();

    let mut losses = Vec::new();
    for chunk in tokens.chunks_exact(CHUNK) {
        folder.write("ids", format!("{:?}", [&[BOS], &chunk[1..]].concat()));
        folder.succeeds("sinter-run logits model.plan --ids ids -o out.npy");
        for (row, &next) in folder.floats("out.npy").chunks(97).zip(&chunk[1..]).skip(CHUNK / 2) {
            let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            losses.push(total.ln() - f64::from(row[next as usize]));
        }
    }
    let expected = (losses.iter().sum::<f64>() / losses.len() as f64).exp();

    for saved in [text.clone(), format!("\u{feff}{text}\r\n")] {
        folder.write("text", saved);
        let line = format!("sinter-run perplexity model.plan -f text -c {CHUNK} --json");
        let result: Value = serde_json::from_str(&folder.succeeds(&line)[0]).unwrap();
        assert_eq!([&result["chunks"], &result["scored_tokens"]], [2, 22]);
        assert!(
            (result["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-5,
            "{result} for {expected}"
        );
    }
    folder.refuses("sinter-run perplexity model.plan -f text -c 64", &["text has 58 tokens", "64"]);
}
