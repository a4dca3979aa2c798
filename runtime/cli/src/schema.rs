//! The flags that hold an answer to a JSON schema.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use sinter_server::SchemaGuide;
use sinter_text::{Tokenizer, read_text_file};

#[derive(clap::Args)]
#[group(multiple = false, conflicts_with = "ignore_eos")]
pub struct SchemaArguments {
    /// Write only JSON that fits this schema; {} is any JSON
    #[arg(short, long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// A file that holds the schema; also -jf
    #[arg(long, value_name = "FILE")]
    json_schema_file: Option<PathBuf>,
}

impl SchemaArguments {
    pub fn guide(&self, tokenizer: &Tokenizer, vocabulary: u32) -> Result<Option<SchemaGuide>> {
        let (source, text) = match (&self.json_schema, &self.json_schema_file) {
            (Some(text), _) => ("--json-schema".into(), text.clone()),
            (_, Some(file)) => (file.display().to_string(), read_text_file(file)?),
            _ => return Ok(None),
        };
        let schema = serde_json::from_str(&text).with_context(|| format!("{source} is not valid JSON"))?;
        SchemaGuide::new(&schema, tokenizer, vocabulary)
            .map(Some)
            .map_err(|reason| anyhow!("{source}: {reason}"))
    }
}
