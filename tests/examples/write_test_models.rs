//! Writes the tests' models to a folder, and lists them as JSON for `bench/record_test_data.py`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use serde_json::json;
use sinter_tests::{cases, checksum, drafting, embedding, type_names, vision};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("usage: write_test_models FOLDER")?);
    fs::create_dir_all(&folder)?;
    let mut listed = Vec::new();
    for case in cases::all() {
        let bytes = case.file().bytes();
        fs::write(folder.join(format!("{}.gguf", case.name)), &bytes)?;
        let checksum = checksum(bytes.into_iter().map(u32::from).chain(case.ids()));
        listed.push(json!({"name": case.name, "ids": case.ids(), "cache": case.cache, "checksum": checksum}));
    }
    for name in type_names() {
        fs::write(folder.join(format!("table-{name}.gguf")), cases::transparent(name).bytes())?;
    }
    let mut embedders = Vec::new();
    for case in embedding::all() {
        fs::write(folder.join(format!("embedder-{}.gguf", case.name)), case.file().bytes())?;
        embedders.push(json!({"name": case.name, "texts": embedding::texts(), "checksum": case.checksum()}));
    }
    let mut seers = Vec::new();
    for case in vision::CASES {
        fs::write(folder.join(format!("seer-{}.gguf", case.name)), case.model().bytes())?;
        fs::write(folder.join(format!("mmproj-{}.gguf", case.name)), case.projector().bytes())?;
        let (name, tokens, checksum) = (format!("vision-{}", case.name), case.tokens(), case.checksum());
        seers.push(json!({"name": name, "tokens": tokens, "before": vision::BEFORE, "after": vision::AFTER, "checksum": checksum}));
    }
    for (index, size) in vision::SIZES.into_iter().enumerate() {
        fs::write(folder.join(format!("picture-{index}.png")), vision::picture(size, 1))?;
    }
    let mut pairs = Vec::new();
    for (name, pair) in drafting::recorded() {
        fs::write(folder.join(format!("target-{name}.gguf")), pair.target.bytes())?;
        if let Some(drafter) = &pair.drafter {
            fs::write(folder.join(format!("drafter-{name}.gguf")), drafter.bytes())?;
        }
        pairs.push(json!({"name": name, "spec_type": pair.spec_type}));
    }
    let (drafts, tokens) = (drafting::DRAFTS, drafting::ANSWER_TOKENS);
    let drafting = json!({"pairs": pairs, "prompt": drafting::prompt(), "drafts": drafts, "tokens": tokens});
    let (rows, table_rows) = (cases::ROWS, cases::TABLE_ROWS);
    println!(
        "{}",
        json!({"cases": listed, "rows": rows, "types": type_names(), "table_rows": table_rows, "drafting": drafting, "embedders": embedders, "seers": seers})
    );
    Ok(())
}
