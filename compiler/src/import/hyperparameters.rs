//! The metadata keys under an architecture's name.

use std::cell::RefCell;
use std::collections::HashSet;

use sinter_gguf::{FromValue, Metadata, MetadataError, Value};

use super::Result;

/// The most that each kind of count may be. Any product that an importer forms fits 32 bits.
pub mod limits {
    pub const LAYERS: u32 = 1024;
    /// Of the residual stream, a feed-forward block or a low-rank projection.
    pub const WIDTH: u32 = 1 << 20;
    pub const HEADS: u32 = 1024;
    pub const HEAD_SIZE: u32 = 4096;
    pub const EXPERTS: u32 = 2048;
    pub const VOCABULARY: u32 = 1 << 22;
    pub const CONTEXT: u32 = 1 << 30;
    /// A longer `general.name` is cut.
    pub const NAME_CHARACTERS: usize = 256;
}

/// Ollama's files have the second key in place of the first.
const ALIASES: [(&str, &str); 2] =
    [("rope.freq_base", "rope.global.freq_base"), ("rope.freq_base_swa", "rope.local.freq_base")];

/// The keys that have been looked up, without their architecture's name.
pub type ReadKeys = RefCell<HashSet<String>>;

/// Any key may hold one value for the model, or an array with a value for each block.
#[derive(Clone, Copy)]
pub struct Hyperparameters<'a> {
    metadata: &'a Metadata,
    read: &'a ReadKeys,
    /// What an architecture assumes where its files are silent.
    pub defaults: &'static [(&'static str, Value)],
    pub architecture: &'a str,
    /// With the blocks that only predict further tokens.
    pub blocks: u32,
    pub layer: u32,
}

impl<'a> Hyperparameters<'a> {
    pub fn new(metadata: &'a Metadata, architecture: &'a str, read: &'a ReadKeys) -> Result<Self> {
        let unsized_keys = Self { metadata, read, defaults: &[], architecture, blocks: 1, layer: 0 };
        Ok(Self { blocks: unsized_keys.required_count("block_count", limits::LAYERS)?, ..unsized_keys })
    }

    pub fn of_layer(self, layer: u32) -> Self {
        Self { layer, ..self }
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        let value = match self.value(key) {
            None => return Ok(None),
            Some(Value::Array(values)) if values.len() == self.blocks as usize => {
                // An MTP head's file may leave the head out of its count of blocks.
                let lacking = || MetadataError::Wrong {
                    key: self.full_name(key),
                    expected: format!("an array that reaches block {}", self.layer),
                    found: format!("one of {} values", values.len()),
                };
                values.get(self.layer as usize).ok_or_else(lacking)?
            }
            Some(array @ Value::Array(_)) => {
                return self.wrong(
                    key,
                    format!("one value, or one for each of {} blocks", self.blocks),
                    array,
                );
            }
            Some(value) => value,
        };
        T::from_value(value).map_or_else(|| self.wrong(key, T::expected(), value), |value| Ok(Some(value)))
    }

    /// A count from 1 to `limit`.
    pub fn count(&self, key: &str, limit: u32) -> Result<Option<u32>> {
        self.integer(key, 1, limit)
    }

    pub fn required_count(&self, key: &str, limit: u32) -> Result<u32> {
        self.required(key, self.count(key, limit)?)
    }

    /// A count for which zero and absence both mean that the model has none of the thing.
    pub fn count_or_zero(&self, key: &str, limit: u32) -> Result<u32> {
        Ok(self.integer(key, 0, limit)?.unwrap_or(0))
    }

    /// A finite number that is not negative.
    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            Some(number) if !(number.is_finite() && number >= 0.0) => {
                self.wrong(key, "a finite number that is not negative".to_owned(), number)
            }
            number => Ok(number),
        }
    }

    /// A switch for each block, where the key holds an array.
    pub fn switch_of_layer(&self, key: &str) -> Result<Option<bool>> {
        match self.value(key) {
            Some(Value::Array(_)) => {
                self.get(key).or_else(|_| Ok(self.get::<i64>(key)?.map(|number| number != 0)))
            }
            _ => Ok(None),
        }
    }

    /// An array of any length, of integers up to `most`.
    pub fn indexes(&self, key: &str, most: u32) -> Result<Vec<u32>> {
        let value = self.required(key, self.value(key))?;
        let index = |item| u32::from_value(item).filter(|&index| index <= most);
        let indexes = match value {
            Value::Array(items) if !items.is_empty() => items.iter().map(index).collect(),
            _ => None,
        };
        indexes.map_or_else(|| self.wrong(key, format!("an array of integers from 0 to {most}"), value), Ok)
    }

    /// An array of any length, or else nothing.
    pub fn list<T: FromValue<'a>>(&self, key: &str) -> Result<Vec<T>> {
        let Some(value) = self.value(key) else { return Ok(Vec::new()) };
        Vec::from_value(value).map_or_else(|| self.wrong(key, Vec::<T>::expected(), value), Ok)
    }

    /// An integer up to `most`, or a switch. Unlike most arrays, the key's need only reach the current layer.
    pub fn entry_of_layer(&self, key: &str, most: u32) -> Result<Option<u32>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let entry =
            if let Value::Array(items) = value { items.get(self.layer as usize) } else { Some(value) };
        let number =
            entry.and_then(|entry| u32::from_value(entry).or(bool::from_value(entry).map(u32::from)));
        let expected = || format!("an integer from 0 to {most} for layer {}", self.layer);
        number
            .filter(|&number| number <= most)
            .map_or_else(|| self.wrong(key, expected(), value), |n| Ok(Some(n)))
    }

    /// A bound, for which zero and absence both mean none.
    pub fn cap(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.number(key)?.filter(|cap| cap.is_normal()))
    }

    /// A multiplier, for which zero and absence both mean one.
    pub fn factor(&self, key: &str) -> Result<f32> {
        Ok(self.number(key)?.filter(|factor| factor.is_normal()).unwrap_or(1.0))
    }

    pub fn required<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        Ok(value.ok_or_else(|| MetadataError::Missing(self.full_name(key)))?)
    }

    pub fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// The architecture's keys that nothing has looked up.
    pub fn unread(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let own = self.metadata.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(self.architecture)?.strip_prefix('.')?, value))
        });
        own.filter(|(key, _)| !self.read.borrow().contains(*key))
    }

    pub fn value(&self, key: &str) -> Option<&'a Value> {
        let aliases = ALIASES.iter().filter(|(own, _)| *own == key).map(|&(_, alias)| alias);
        let stated = [key].into_iter().chain(aliases).find_map(|key| {
            self.read.borrow_mut().insert(key.to_owned());
            self.metadata.value(&self.full_name(key))
        });
        stated.or_else(|| self.defaults.iter().find(|(own, _)| *own == key).map(|(_, value)| value))
    }

    fn integer(&self, key: &str, least: u32, most: u32) -> Result<Option<u32>> {
        match self.get::<i64>(key)? {
            Some(found) if !(least.into()..=most.into()).contains(&found) => {
                self.wrong(key, format!("an integer from {least} to {most}"), found)
            }
            count => Ok(count.map(|count| count as u32)),
        }
    }

    fn wrong<T>(&self, key: &str, expected: String, found: impl ToString) -> Result<T> {
        Err(MetadataError::Wrong { key: self.full_name(key), expected, found: found.to_string() }.into())
    }
}
