//! Loads the tokenizer and the chat template, by the flags of the commands that take text.

use std::path::PathBuf;

use anyhow::{Context, Result};
use sinter_runtime::PlanFile;
use sinter_text::{ChatTemplate, Codec, read_text_file};

use crate::note;

#[derive(clap::Args)]
pub struct TemplateArguments {
    /// A Jinja template, or a tokenizer_config.json that holds one, to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
}

impl TemplateArguments {
    /// Warns of the model's faults. Those of its template matter only where it is to chat.
    pub fn codec(&self, plan: &PlanFile, chats: bool) -> Result<Codec> {
        let mut codec = Codec::load(plan.text())?;
        if let Some(file) = &self.chat_template_file {
            let template = ChatTemplate::from_file_text(&read_text_file(file)?);
            codec.set_template(template.with_context(|| format!("cannot use {}", file.display()))?);
        }
        let warnings = if chats { codec.warnings() } else { codec.tokenizer().warnings().to_vec() };
        warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(codec)
    }
}
