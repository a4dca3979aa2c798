//! Where Sinter keeps what it can make again.

use std::env;
use std::path::PathBuf;

/// `sinter` in the user's cache folder, which the XDG base directories name.
pub fn cache_folder() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("sinter"))
}
