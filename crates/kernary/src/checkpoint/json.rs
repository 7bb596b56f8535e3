//! JSON files as Python and editors write them.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::MAX_JSON_BYTES;
use crate::{Error, Result};

/// A file that holds one JSON object.
#[derive(Debug)]
pub(super) struct JsonFile {
    pub path: PathBuf,
    pub fields: Map<String, Value>,
    text: String,
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path).map_err(|message| Error::file(path, message))?;
        let fields = parse(&text).map_err(|message| Error::file(path, message))?;
        Ok(Self { path: path.into(), fields, text })
    }

    /// The text with `key`, which is absent or null, set to `value`. The rest stays as it was written, since
    /// going through a `Value` would lose its order, its infinities and its long integers.
    pub fn with_field(&self, key: &str, value: &Value) -> String {
        let quoted = format!("{key:?}");
        let field = format!("{quoted}: {}", format!("{value:#}").replace('\n', "\n  "));
        // A nested object may have the same key, so each replacement is checked.
        let nulls = self.text.match_indices(&quoted).filter_map(|(at, _)| {
            let rest = self.text[at + quoted.len()..].trim_start().strip_prefix(':')?;
            Some([&self.text[..at], &field, rest.trim_start().strip_prefix("null")?].concat())
        });
        let is_set = |text: &String| parse(text).is_ok_and(|fields| fields.get(key) == Some(value));
        nulls.take(8).find(is_set).unwrap_or_else(|| {
            let body = self.text.trim_end().strip_suffix('}').unwrap_or_default().trim_end();
            format!("{body}{}\n  {field}\n}}\n", if self.fields.is_empty() { "" } else { "," })
        })
    }
}

/// UTF-8, or what a byte order mark says: Windows PowerShell writes UTF-16.
fn read_text(path: &Path) -> Result<String, String> {
    let unreadable = |error| format!("cannot be read: {error}");
    let facts = fs::metadata(path).map_err(unreadable)?;
    if !facts.is_file() {
        return Err("is not a regular file".into());
    }
    if facts.len() > MAX_JSON_BYTES {
        return Err(format!("has {} bytes, but the limit is {MAX_JSON_BYTES}", facts.len()));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_JSON_BYTES).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err("is not UTF-8 text; save it in that encoding".into()),
    }
}

/// serde_json refuses nesting of 128 levels or more.
pub(super) fn parse(text: &str) -> Result<Map<String, Value>, String> {
    match serde_json::from_slice(&with_finite_numbers(text)) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err("must hold a JSON object".into()),
        Err(error) => Err(format!("is not valid JSON: {error}")),
    }
}

/// Python writes `NaN` and `Infinity`, as in Mamba's configs. Each becomes a number of the same width, so that
/// an error still gives the right column.
fn with_finite_numbers(text: &str) -> Vec<u8> {
    let (mut bytes, mut at, mut in_string) = (text.as_bytes().to_vec(), 0, false);
    while let Some(rest) = bytes.get_mut(at..) {
        match rest {
            [b'"', ..] => in_string = !in_string,
            [b'\\', ..] if in_string => at += 1,
            _ if in_string => {}
            _ if rest.starts_with(b"NaN") => rest[..3].copy_from_slice(b"0.5"),
            _ if rest.starts_with(b"Infinity") => rest[..8].copy_from_slice(b"1.00e300"),
            _ => {}
        }
        at += 1;
    }
    bytes
}

/// A value for a message, cut short.
pub(super) fn shown(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(60) {
        _ if value.is_null() => "missing".into(),
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
