//! Where the hub and its cache are.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs};

use crate::{Error, Result};

#[derive(Clone)]
pub struct Settings {
    /// A URL without a final slash.
    pub endpoint: String,
    pub cache: PathBuf,
    /// Sent to the endpoint, and to no host that it redirects to.
    pub token: Option<String>,
    /// Uses only what the cache holds.
    pub offline: bool,
}

impl Settings {
    /// Reads the variables that the hub's own client reads.
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| env::var_os(name))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().into_owned());
        let path = |name: &str| {
            let path = PathBuf::from(variable(name)?);
            Some(match (path.strip_prefix("~"), variable("HOME")) {
                (Ok(rest), Some(user)) => PathBuf::from(user).join(rest),
                _ => path,
            })
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let stored_token = || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = text("HF_TOKEN").or_else(stored_token).map(|token| token.trim().to_owned());
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE").or_else(|| in_home("hub")).ok_or(Error::NoCacheFolder)?,
            token: token.filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase())),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)]) -> Result<Settings> {
        Settings::from_variables(|name| {
            variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables =
            [("HOME", "/user"), ("XDG_CACHE_HOME", "/xdg"), ("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "/models")];
        let expected = ["/user/.cache/huggingface/hub", "/xdg/huggingface/hub", "/user/hf/hub", "/models"];
        for (count, expected) in (1..).zip(expected) {
            assert_eq!(settings(&variables[..count]).unwrap().cache, PathBuf::from(expected));
        }
        assert!(matches!(settings(&[("HF_HOME", "")]), Err(Error::NoCacheFolder)));
    }

    #[test]
    fn the_token_variable_wins_over_the_stored_token() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("token"), "stored\n").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(settings(&[home]).unwrap().token.as_deref(), Some("stored"));
        assert_eq!(settings(&[home, ("HF_TOKEN", "given")]).unwrap().token.as_deref(), Some("given"));
    }

    #[test]
    fn reads_the_endpoint_and_the_offline_flag() {
        let with = |name, value| settings(&[("HOME", "/user"), (name, value)]).unwrap();
        assert_eq!(with("HF_ENDPOINT", "https://mirror.example/").endpoint, "https://mirror.example");
        assert!(with("HF_HUB_OFFLINE", "TRUE").offline);
        assert!(!with("HF_HUB_OFFLINE", "0").offline);
    }
}
