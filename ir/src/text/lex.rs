//! The words and marks of one line of the text form.

use std::str::FromStr;

use super::is_word_character;

pub type Parsed<T> = Result<T, String>;

/// The part of a line that has not been read.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a str);

/// What stands between parentheses: plain words, and settings written as `key=value`.
pub struct Arguments {
    pub words: Vec<String>,
    settings: Vec<(String, String)>,
}

impl Cursor<'_> {
    pub fn is_at_end(&self) -> bool {
        self.0.trim_start().chars().next().is_none_or(|next| next == '#')
    }

    pub fn take(&mut self, mark: char) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    pub fn expect(&mut self, mark: char) -> Parsed<()> {
        if self.take(mark) { Ok(()) } else { Err(self.expected(&format!("`{mark}`"))) }
    }

    /// A word, or any text in quotes, where a backslash starts two hexadecimal digits, or `u` and four.
    pub fn word(&mut self) -> Parsed<String> {
        if self.take('"') {
            let (quoted, rest) = self.0.split_once('"').ok_or("a quote is not closed")?;
            self.0 = rest;
            let mut pieces = quoted.split('\\');
            let mut word = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let digits = if piece.starts_with('u') { 1..5 } else { 0..2 };
                let code = piece.get(digits.clone()).and_then(|digits| u32::from_str_radix(digits, 16).ok());
                let character = code.and_then(char::from_u32);
                word.push(character.ok_or("a backslash needs two hexadecimal digits, or u and four")?);
                word.push_str(&piece[digits.end..]);
            }
            return Ok(word);
        }
        let text = self.0.trim_start();
        let (word, rest) = text.split_at(text.find(|c| !is_word_character(c)).unwrap_or(text.len()));
        if word.is_empty() {
            return Err(self.expected("a word"));
        }
        self.0 = rest;
        Ok(word.to_owned())
    }

    /// Items between two marks, separated by commas.
    pub fn list<T>(
        &mut self,
        [open, close]: [char; 2],
        item: impl Fn(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.take(close) {
            if !items.is_empty() && !self.take(',') {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn arguments(&mut self) -> Parsed<Arguments> {
        let mut arguments = Arguments { words: Vec::new(), settings: Vec::new() };
        let item =
            |cursor: &mut Self| Ok((cursor.word()?, cursor.take('=').then(|| cursor.word()).transpose()?));
        for (word, value) in self.list(['(', ')'], item)? {
            match value {
                Some(value) => arguments.settings.push((word, value)),
                None => arguments.words.push(word),
            }
        }
        Ok(arguments)
    }

    /// The rest of the line, up to a comment.
    pub fn rest(&mut self) -> &str {
        let (rest, comment) = self.0.split_at(self.0.find('#').unwrap_or(self.0.len()));
        self.0 = comment;
        rest.trim()
    }

    pub fn expected(&self, what: &str) -> String {
        match self.0.trim() {
            "" => format!("expected {what} at the end of the line"),
            rest => format!("expected {what} at `{rest}`"),
        }
    }
}

impl Arguments {
    pub fn optional<T: FromStr>(&mut self, key: &str) -> Parsed<Option<T>> {
        let index = self.settings.iter().position(|(known, _)| known == key);
        index.map(|index| convert(&self.settings.remove(index).1)).transpose()
    }

    pub fn required<T: FromStr>(&mut self, key: &str) -> Parsed<T> {
        self.optional(key)?.ok_or_else(|| format!("the setting `{key}` is missing"))
    }

    pub fn flag(&mut self, key: &str) -> Parsed<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// The plain words, provided that every setting was read.
    pub fn finish(self) -> Parsed<Vec<String>> {
        match self.settings.first() {
            Some((key, _)) => Err(format!("the setting `{key}` is unknown or repeated")),
            None => Ok(self.words),
        }
    }
}

pub fn convert<T: FromStr>(word: &str) -> Parsed<T> {
    word.parse().map_err(|_| format!("`{word}` is not a valid {}", std::any::type_name::<T>()))
}
