//! Keeps names, which come from files, as text in each format.

/// One line that a terminal shows and does not obey.
pub fn plain(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) { safe.extend(character.escape_unicode()) } else { safe.push(character) }
    }
    safe
}

/// JSON on one line, with escapes for the control characters that JSON itself lets through.
pub fn json_text(value: &serde_json::Value) -> String {
    let mut safe = String::new();
    for character in value.to_string().chars() {
        if is_unprintable(character) {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// For the content or an attribute of an XML or HTML element.
pub(crate) fn markup(text: &str) -> String {
    plain(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// For the inside of a quoted DOT string, where Graphviz also expands entities.
pub(crate) fn dot(text: &str) -> String {
    plain(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

/// Controls, marks that reorder or break lines, and the two characters that XML forbids.
fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}
