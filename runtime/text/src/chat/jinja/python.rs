//! Writes values as Python does. Models were trained on that text, down to the spaces.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::budget::Budget;
use super::invalid;
use crate::chat::guard::MARK;

/// `str(value)`
pub fn to_text<'a>(value: &'a Value, budget: &Budget) -> Result<Cow<'a, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => Style::plain(false, budget).write(value).map(Cow::Owned),
    }
}

/// `json.dumps`, with the arguments and defaults that transformers gives the `tojson` filter.
pub fn to_json(
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
    budget: &Budget,
) -> Result<String, Error> {
    let mut style = Style::plain(true, budget);
    style.is_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    style.sorts_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    if let Some(indent) = options.get::<Option<Value>>("indent")? {
        let spaces = || indent.as_usize().filter(|&count| count <= 64).map(|count| " ".repeat(count));
        let indent = indent.as_str().filter(|text| text.len() <= 64).map(str::to_owned).or_else(spaces);
        style.indent = Some(indent.ok_or_else(|| invalid("indent must be at most 64 characters"))?);
        style.item_separator = ",".into();
    }
    if let Some(separators) = options.get::<Option<Value>>("separators")? {
        let separators: Vec<String> = separators.try_iter()?.take(3).map(|it| it.to_string()).collect();
        [style.item_separator, style.key_separator] =
            separators.try_into().map_err(|_| invalid("separators must be two strings"))?;
    }
    options.assert_all_used()?;
    style.write(value)
}

struct Style<'a> {
    budget: &'a Budget,
    /// JSON, or else `repr`.
    is_json: bool,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl<'a> Style<'a> {
    fn plain(is_json: bool, budget: &'a Budget) -> Self {
        let (item_separator, key_separator) = (", ".into(), ": ".into());
        Self {
            budget,
            is_json,
            is_ascii: false,
            sorts_keys: false,
            indent: None,
            item_separator,
            key_separator,
        }
    }

    fn write(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write_value(&mut text, value, 0)?;
        Ok(text)
    }

    fn write_value(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        self.budget.check_size(text.len())?;
        let pick = |json, python| if self.is_json { json } else { python };
        match value.kind() {
            ValueKind::None | ValueKind::Undefined => text.push_str(pick("null", "None")),
            ValueKind::Bool if value.is_true() => text.push_str(pick("true", "True")),
            ValueKind::Bool => text.push_str(pick("false", "False")),
            ValueKind::Number if !value.is_integer() => write_float(text, f64::try_from(value.clone())?)?,
            ValueKind::String => self.write_string(text, value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => {
                self.write_items(text, ['[', ']'], value.try_iter()?, depth, |text, item| {
                    self.write_value(text, &item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sorts_keys {
                    keys.sort();
                }
                self.write_items(text, ['{', '}'], keys.into_iter(), depth, |text, key| {
                    if self.is_json && key.as_str().is_none() {
                        self.write_string(text, &self.write(&key)?)?;
                    } else {
                        self.write_value(text, &key, depth + 1)?;
                    }
                    text.push_str(&self.key_separator);
                    self.write_value(text, &value.get_item(&key)?, depth + 1)
                })?;
            }
            _ => write!(text, "{value}")?,
        }
        Ok(())
    }

    fn write_items(
        &self,
        text: &mut String,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut String, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let break_line = |text: &mut String, depth| {
            if let Some(indent) = &self.indent {
                text.push('\n');
                text.push_str(&indent.repeat(depth));
            }
        };
        text.push(open);
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                text.push_str(&self.item_separator);
            }
            break_line(text, depth + 1);
            write_item(text, item)?;
        }
        if !is_empty {
            break_line(text, depth);
        }
        text.push(close);
        Ok(())
    }

    fn write_string(&self, text: &mut String, string: &str) -> std::fmt::Result {
        let quote = if self.is_json || (string.contains('\'') && !string.contains('"')) { '"' } else { '\'' };
        text.push(quote);
        for character in string.chars() {
            match character {
                '\n' => text.push_str("\\n"),
                '\r' => text.push_str("\\r"),
                '\t' => text.push_str("\\t"),
                '\x08' if self.is_json => text.push_str("\\b"),
                '\x0c' if self.is_json => text.push_str("\\f"),
                _ if character == '\\' || character == quote => text.extend(['\\', character]),
                ..' ' | '\x7f'..='\u{a0}' if !self.is_json => {
                    write!(text, "\\x{:02x}", u32::from(character))?
                }
                _ if character < ' ' || (self.is_ascii && character > '~' && character != MARK) => {
                    for unit in character.encode_utf16(&mut [0; 2]) {
                        write!(text, "\\u{unit:04x}")?;
                    }
                }
                _ => text.push(character),
            }
        }
        text.push(quote);
        Ok(())
    }
}

/// Rust's debug form has Python's digits and turns to exponents at the same sizes, but writes them shorter.
fn write_float(text: &mut String, number: f64) -> std::fmt::Result {
    let written = format!("{number:?}");
    match written.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => write!(text, "{digits}e{exponent:+03}"),
        _ => text.write_str(&written),
    }
}
