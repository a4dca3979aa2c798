//! Follows what a model's file says about sampling.

use super::settings::LONGEST_PENALTY_WINDOW;
use super::{SamplerSettings, SamplerStage};
use crate::{Codec, ModelSampling};

impl SamplerSettings {
    /// The default settings, with those that the model's file recommends on top.
    pub fn of_model(codec: &Codec) -> Self {
        Self::with_keys(&codec.sampling).0
    }

    /// Bans the tokens that the model's file says must never be drawn. `vocabulary` is the length of a row
    /// of logits.
    #[doc(hidden)]
    pub fn suppress_tokens(&mut self, codec: &Codec, vocabulary: u32) {
        let tokens = codec.sampling.suppressed.iter().filter(|&&token| token < vocabulary);
        self.logit_bias.extend(tokens.map(|&token| (token, f32::NEG_INFINITY)));
    }

    /// The usual settings with the file's on top, and the keys that could not be used.
    #[doc(hidden)]
    pub fn with_keys(keys: &ModelSampling) -> (Self, Vec<&str>) {
        let (mut settings, mut unusable) = (Self::default(), Vec::new());
        for (key, &number) in &keys.numbers {
            match with(settings.clone(), key, number).filter(|changed| changed.validate().is_ok()) {
                Some(changed) => settings = changed,
                None => unusable.push(key.as_str()),
            }
        }
        if let Some(names) = &keys.sequence {
            let order = SamplerStage::from_names(names.split([';', ',']));
            let changed = order.ok().map(|order| Self { order, ..settings.clone() });
            match changed.filter(|changed| changed.validate().is_ok()) {
                Some(changed) => settings = changed,
                None => unusable.push("sequence"),
            }
        }
        (settings, unusable)
    }
}

fn with(mut settings: SamplerSettings, key: &str, number: f32) -> Option<SamplerSettings> {
    match key {
        "temp" => settings.temperature = number,
        "top_k" => settings.top_k = number as usize,
        "top_p" => settings.top_p = number,
        "min_p" => settings.min_p = number,
        "xtc_probability" => settings.xtc_probability = number,
        "xtc_threshold" => settings.xtc_threshold = number,
        // The whole context, to which each user of the settings shortens it.
        "penalty_last_n" if number < 0.0 => settings.penalty_window = LONGEST_PENALTY_WINDOW,
        "penalty_last_n" => settings.penalty_window = number as usize,
        "penalty_repeat" => settings.repeat_penalty = number,
        "mirostat" => settings.mirostat = number as u8,
        "mirostat_tau" => settings.mirostat_tau = number,
        "mirostat_eta" => settings.mirostat_eta = number,
        _ => return None,
    }
    Some(settings)
}

#[test]
fn a_bad_key_is_named_and_costs_no_other() {
    let numbers = [("temp", 0.5), ("top_p", 7.0), ("later", 1.0), ("penalty_last_n", -1.0)];
    let numbers = numbers.map(|(key, number)| (key.to_owned(), number)).into();
    let sampling =
        ModelSampling { numbers, sequence: Some("top_k;temperature".into()), suppressed: Vec::new() };
    let (settings, unusable) = SamplerSettings::with_keys(&sampling);
    assert_eq!((settings.temperature, settings.top_p, settings.order.len()), (0.5, 0.95, 2));
    assert_eq!(unusable, ["later", "top_p"]);
}
