//! How a repository's sentence-transformers modules make one vector of a text.

use super::json::Json;
use super::{Outcome, Refusal};
use crate::Result;
use crate::repository::Repository;

/// GGUF's `pooling_type` of a classifier.
pub const RANK: u32 = 4;

/// The older key of each mode, its newer name, and GGUF's number for it.
const MODES: [(&str, &str, u32); 3] = [
    ("pooling_mode_mean_tokens", "mean", 1),
    ("pooling_mode_cls_token", "cls", 2),
    ("pooling_mode_lasttoken", "lasttoken", 3),
];

pub struct Modules {
    list: Json,
    pooling: Json,
    transformer: Json,
}

impl Modules {
    pub fn fetch(repository: &Repository) -> Result<Self> {
        Ok(Self {
            list: Json::fetch_optional(repository, "modules.json")?,
            pooling: Json::fetch_optional(repository, "1_Pooling/config.json")?,
            transformer: Json::fetch_optional(repository, "sentence_bert_config.json")?,
        })
    }

    /// There is none for a repository without such modules.
    pub fn pooling_type(&self) -> Outcome<Option<u32>> {
        for module in self.list.value.as_array().into_iter().flatten() {
            let kind = module["type"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or_default();
            if !["Transformer", "Pooling", "Normalize"].contains(&kind) {
                return Err(Refusal(format!(
                    "its module {kind:?} is not supported; name a GGUF of the model"
                )));
            }
        }
        if self.transformer.get("do_lower_case")? == Some(true) {
            return Err(Refusal("`do_lower_case` in sentence_bert_config.json is not supported".into()));
        }
        let Some(settings) = self.pooling.value.as_object() else { return Ok(None) };
        let switches =
            settings.iter().filter(|(key, is_on)| key.starts_with("pooling_mode_") && **is_on == true);
        let modes: Vec<&str> =
            switches.map(|(key, _)| &**key).chain(self.pooling.get("pooling_mode")?).collect();
        let found = MODES.iter().find(|(key, name, _)| modes == [*key] || modes == [*name]);
        let refusal = || Refusal(format!("it pools by {modes:?}, and not by one of mean, cls and last"));
        found.map(|&(.., number)| Some(number)).ok_or_else(refusal)
    }
}
