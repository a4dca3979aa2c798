//! Resolves names against a hub on the loopback interface.

mod conversion;
mod download;
mod mock;
