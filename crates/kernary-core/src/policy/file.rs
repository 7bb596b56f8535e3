//! Reading a policy file: a version, and a table for each backend.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::overrides::Entry;
use super::setting::Given;
use super::{Origin, Overrides, Value};
use crate::{Error, Result};

const VERSION: usize = 1;
/// Far more than any policy, so that a model named by mistake is not read whole.
const MOST_BYTES: u64 = 1 << 20;

pub(super) fn read(path: &Path) -> Result<Overrides> {
    parse(path, &text(path).map_err(|why| Error::file(path, format_args!("cannot read the policy: {why}")))?)
}

/// For a path that the user may have forgotten setting.
pub(super) fn read_named_by(variable: &str, path: &Path) -> Result<Overrides> {
    let unreadable =
        |why| Error::file(path, format_args!("cannot read the policy that {variable} names: {why}"));
    parse(path, &text(path).map_err(unreadable)?)
}

fn text(path: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)? as u64 > MOST_BYTES {
        return Err(std::io::Error::other(format!("it has more than {MOST_BYTES} bytes")));
    }
    // This follows a byte-order mark, as on the UTF-16 that PowerShell writes.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn parse(path: &Path, text: &str) -> Result<Overrides> {
    let source = Source { path, text };
    let document = DeTable::parse(text).map_err(|error| source.syntax_error(&error))?;
    let document = document.get_ref();
    let version = in_order(document).into_iter().find(|(key, _)| key.get_ref() == "version");
    // A later version may have another form, so its number is the error to report.
    if let Some((key, value)) = version.filter(|(_, value)| count(value.get_ref()) != Some(VERSION)) {
        let message = format!("`version` is {}, but this kernary reads only {VERSION}", source.of(value));
        return Err(source.origin(key.span().start).error(message));
    }
    let mut overrides = Overrides::new();
    for (name, section) in in_order(document).into_iter().filter(|(key, _)| key.get_ref() != "version") {
        let (backend, origin) = (name.get_ref().to_string(), source.origin(name.span().start));
        let Some(table) = section.get_ref().as_table() else {
            return Err(origin.error(format_args!(
                "`{backend}` is outside any section, where the only key is `version`; \
                 a setting goes under its backend's name in single brackets, such as [cpu]"
            )));
        };
        for (key, value) in in_order(table) {
            let given = source.given(key.get_ref(), value, source.origin(key.span().start))?;
            let key = key.get_ref().to_string();
            overrides.entries.push(Entry { backend: backend.clone(), key, given, is_trusted: true });
        }
        overrides.sections.push((backend, origin));
    }
    match version {
        Some(_) => Ok(overrides),
        None => Err(source.origin(0).error(format_args!("a policy must start with `version = {VERSION}`"))),
    }
}

type Pair<'a, 'i> = (&'a Spanned<toml::de::DeString<'i>>, &'a Spanned<DeValue<'i>>);

/// As written, so that the first mistake is the one reported.
fn in_order<'a, 'i>(table: &'a DeTable<'i>) -> Vec<Pair<'a, 'i>> {
    let mut pairs = Vec::from_iter(table);
    pairs.sort_by_key(|(key, _)| key.span().start);
    pairs
}

fn count(value: &DeValue<'_>) -> Option<usize> {
    let integer = value.as_integer()?;
    usize::from_str_radix(integer.as_str(), integer.radix()).ok()
}

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
}

impl Source<'_> {
    fn line(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn origin(&self, offset: usize) -> Origin {
        Origin::File { path: self.path.into(), line: self.line(offset) }
    }

    fn of<T>(&self, value: &Spanned<T>) -> &str {
        self.text.get(value.span()).unwrap_or_default()
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.line(offset) - 1).unwrap_or_default();
        // Escaped, since the cause may be a character that looks like a space or a quote.
        let escape = |c: char| if matches!(c, ' '..='~') { c.into() } else { c.escape_default().to_string() };
        let shown: String = line.chars().take(100).map(escape).collect();
        self.origin(offset).error(format_args!("`{shown}` is not TOML: {}", error.message()))
    }

    fn given(&self, key: &str, value: &Spanned<DeValue<'_>>, origin: Origin) -> Result<Given> {
        let needed = "a whole number from 0 up, a string or a list of strings";
        match value.get_ref() {
            DeValue::String(word) => Ok(Given::new(Value::Word(word.to_string()), origin)),
            DeValue::Array(array) => {
                let (mut items, mut item_origins) = (Vec::new(), Vec::new());
                for item in array.iter() {
                    let origin = self.origin(item.span().start);
                    let Some(text) = item.get_ref().as_str() else {
                        let found = self.of(item);
                        return Err(
                            origin.error(format_args!("`{key}` holds {found}, but must hold strings"))
                        );
                    };
                    items.push(text.to_owned());
                    item_origins.push(origin);
                }
                Ok(Given { value: Value::List(items), origin, item_origins })
            }
            DeValue::Table(_) => Err(origin.error(format_args!("`{key}` is a table, but must be {needed}"))),
            other => match count(other) {
                Some(count) => Ok(Given::new(Value::Count(count), origin)),
                None => {
                    Err(origin.error(format_args!("`{key}` is {}, but must be {needed}", self.of(value))))
                }
            },
        }
    }
}
