//! Where the hub and its cache are.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::{Error, Result};

#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// A URL without a final slash.
    pub endpoint: String,
    pub cache: PathBuf,
    /// Sent to the endpoint, and to no host that it redirects to.
    pub token: Option<String>,
    /// Uses only what the cache holds.
    pub offline: bool,
    /// For this long, a repository's list of files is used again without asking the hub. The default is zero.
    pub listing_lifetime: Duration,
    /// A larger file comes in ranges of this size, since the hub refuses to send a huge one whole.
    #[doc(hidden)]
    pub range_bytes: u64,
}

impl Settings {
    /// With no token, and online.
    pub fn new(endpoint: &str, cache: impl Into<PathBuf>) -> Self {
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self {
            endpoint,
            cache: cache.into(),
            token: None,
            offline: false,
            listing_lifetime: Duration::ZERO,
            range_bytes: 8 << 30,
        }
    }

    /// Reads the variables that the hub's own client reads.
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| env::var_os(name))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().into_owned());
        let path = |name: &str| {
            let path = variable(name)?;
            let path = PathBuf::from(path.to_str().map_or(path.clone(), |path| expand(path, text).into()));
            Some(match (path.strip_prefix("~"), variable("HOME")) {
                (Ok(rest), Some(user)) => PathBuf::from(user).join(rest),
                _ => path,
            })
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let stored_token = || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(stored_token);
        let is_on = |flag: Option<String>| {
            flag.is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()))
        };
        let token = token.filter(|_| !is_on(text("HF_HUB_DISABLE_IMPLICIT_TOKEN")));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Ok(Self {
            token: token
                .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
                .filter(|token| !token.is_empty()),
            offline: is_on(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            ..Self::new(&endpoint, cache.ok_or(Error::NoCacheFolder)?)
        })
    }
}

/// Replaces `$NAME` and `${NAME}`, which service files and container images leave as they are. One
/// that is not set stays.
fn expand(path: &str, variable: impl Fn(&str) -> Option<String>) -> String {
    let mut parts = path.split('$');
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |expanded, part| {
        let end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len());
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(end));
        expanded + &variable(name).map_or_else(|| format!("${part}"), |value| value + rest)
    })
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
        fs::write(folder.path().join("token"), "\u{feff}stored\r\n").unwrap();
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

    #[test]
    fn reads_older_names_and_expands_variables_as_the_hubs_client_does() {
        let with = |name, value| settings(&[("HOME", "/user"), (name, value)]).unwrap();
        assert!(with("TRANSFORMERS_OFFLINE", "1").offline);
        assert_eq!(with("HUGGING_FACE_HUB_TOKEN", "old").token.as_deref(), Some("old"));
        let cache = with("HUGGINGFACE_HUB_CACHE", "$HOME/a${HOME}b/$UNSET").cache;
        assert_eq!(cache, PathBuf::from("/user/a/userb/$UNSET"));
        let withheld = [("HOME", "/user"), ("HF_TOKEN", "given"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")];
        assert_eq!(settings(&withheld).unwrap().token, None);
    }
}
