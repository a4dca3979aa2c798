//! The sampler's flags, with llama.cpp's names and defaults.

use anyhow::Result;
use sinter_text::SamplerSettings;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArguments {
    /// 0 always picks the likeliest token
    #[arg(long, alias = "temperature", value_name = "X", default_value_t = defaults().temperature)]
    temp: f32,
    /// Keep this many of the likeliest tokens; 0 is off
    #[arg(long, value_name = "N", default_value_t = defaults().top_k as i64)]
    top_k: i64,
    /// Keep the fewest tokens whose probabilities add up to this; 1 is off
    #[arg(long, value_name = "X", default_value_t = defaults().top_p)]
    top_p: f32,
    /// Keep tokens at least this likely, relative to the likeliest; 0 is off
    #[arg(long, value_name = "X", default_value_t = defaults().min_p)]
    min_p: f32,
    /// How many of the latest tokens the penalties see; -1 is the whole context
    #[arg(long, value_name = "N", default_value_t = defaults().penalty_window as i64, value_parser = clap::value_parser!(i64).range(-1..))]
    repeat_last_n: i64,
    /// Scales down the logit of a token that has appeared; 1 is off
    #[arg(long, value_name = "X", default_value_t = defaults().repeat_penalty)]
    repeat_penalty: f32,
    /// Subtracted from a token's logit for each time that it has appeared
    #[arg(long, value_name = "X", default_value_t = defaults().frequency_penalty)]
    frequency_penalty: f32,
    /// Subtracted from the logit of a token that has appeared
    #[arg(long, value_name = "X", default_value_t = defaults().presence_penalty)]
    presence_penalty: f32,
    /// The same seed gives the same text; -1 draws a fresh one
    #[arg(short, long, value_name = "N", default_value_t = -1, value_parser = clap::value_parser!(i64).range(-1..))]
    seed: i64,
}

impl SamplingArguments {
    pub fn settings(&self, context: u32) -> Result<SamplerSettings> {
        let mut settings = defaults();
        settings.temperature = self.temp;
        settings.top_k = self.top_k.try_into().unwrap_or(0);
        settings.top_p = self.top_p;
        settings.min_p = self.min_p;
        settings.penalty_window = self.repeat_last_n.try_into().unwrap_or(usize::MAX).min(context as usize);
        settings.repeat_penalty = self.repeat_penalty;
        settings.frequency_penalty = self.frequency_penalty;
        settings.presence_penalty = self.presence_penalty;
        settings.seed = self.seed.try_into().ok();
        settings.validate()?;
        Ok(settings)
    }
}

fn defaults() -> SamplerSettings {
    SamplerSettings::default()
}
