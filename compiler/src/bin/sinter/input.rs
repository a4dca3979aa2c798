//! The flags that name a model, and opening it by them.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use sinter_compiler::Model;
use sinter_flags::files;
use sinter_hub::{PREFIX, Settings};

/// How long `run` and `serve` go without asking the hub for a newer model.
const LISTING_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Args)]
pub struct Input {
    #[command(flatten)]
    name: Name,
    /// (-hff) The file of that repository, in place of a QUANT
    #[arg(long, value_name = "FILE")]
    hf_file: Option<String>,
    #[command(flatten)]
    pub hub: Hub,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Name {
    /// A .gguf file (any shard of a split one) or hf:OWNER/REPO[:QUANT]; run, serve and inspect also take a plan
    #[arg(value_name = "MODEL")]
    positional: Option<PathBuf>,
    /// The same as MODEL
    #[arg(short, long, value_name = "MODEL")]
    model: Option<PathBuf>,
    /// (-hf) The same as hf:OWNER/REPO[:QUANT]
    #[arg(long, value_name = "OWNER/REPO[:QUANT]", value_parser = hub_name)]
    hf_repo: Option<PathBuf>,
}

#[derive(Args, Default)]
pub struct Hub {
    /// (-hft) A token for the hub, in place of $HF_TOKEN
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what has been downloaded
    #[arg(long)]
    offline: bool,
    #[arg(skip)]
    pub trusts_recent_listing: bool,
}

impl Input {
    /// A path, or a name that starts with `hf:`.
    pub fn path(&self) -> Result<PathBuf> {
        let given = self.given();
        match (&self.hf_file, on_hub(given)) {
            (None, _) => Ok(given.to_owned()),
            (Some(file), Some(name)) => {
                Ok(format!("{PREFIX}{}:{file}", name.split(':').next().unwrap_or(name)).into())
            }
            (Some(_), None) => bail!("-hff names a file of a repository, and needs -hf OWNER/REPO"),
        }
    }

    /// What llama-server calls the model in its replies.
    pub fn name(&self) -> String {
        let file_name = || self.given().file_name().unwrap_or_default().to_string_lossy().into_owned();
        on_hub(self.given()).map_or_else(file_name, str::to_owned)
    }

    pub fn open(&self) -> Result<Model> {
        self.hub.open(&self.path()?)
    }

    fn given(&self) -> &Path {
        let Name { positional, model, hf_repo } = &self.name;
        positional.iter().chain(model).chain(hf_repo).next().expect("clap requires one of them")
    }
}

impl Hub {
    /// `path` is in any form that MODEL takes.
    pub fn open(&self, path: &Path) -> Result<Model> {
        let path = self.fetch(path)?;
        if files::is_plan(&path) {
            bail!("{} is a plan, not a GGUF model", path.display());
        }
        Ok(Model::open(path)?)
    }

    /// The local file for a path or a name on the hub.
    pub fn fetch(&self, path: &Path) -> Result<PathBuf> {
        let Some(name) = on_hub(path) else { return Ok(path.to_owned()) };
        Ok(sinter_hub::resolve_with(&format!("{PREFIX}{name}"), &self.settings()?)?)
    }

    /// The local file of the projector in a repository on the hub, if `path` names one that has any.
    pub fn fetch_projector(&self, path: &Path) -> Result<Option<PathBuf>> {
        let Some(name) = on_hub(path) else { return Ok(None) };
        // Finding the model has just listed its files.
        let mut settings = self.settings()?;
        settings.listing_lifetime = LISTING_LIFETIME;
        Ok(sinter_hub::resolve_projector_with(&format!("{PREFIX}{name}"), &settings)?)
    }

    fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::from_environment()?;
        settings.token = self.hf_token.clone().or(settings.token);
        settings.offline |= self.offline;
        if self.trusts_recent_listing {
            settings.listing_lifetime = LISTING_LIFETIME;
        }
        Ok(settings)
    }
}

/// `OWNER/REPO[:QUANT]`
fn on_hub(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix(PREFIX)
}

pub fn hub_name(text: &str) -> Result<PathBuf, Infallible> {
    Ok(format!("{PREFIX}{text}").into())
}
