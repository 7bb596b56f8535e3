//! One value of a policy, and where it came from.

use std::fmt;
use std::path::PathBuf;

use super::GradientCollective;
use crate::Error;

/// What a setting is set to. It prints as TOML.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// A number of threads or bytes.
    Count(usize),
    /// One of a few names.
    Word(String),
    /// Flags or kernels.
    List(Vec<String>),
}

impl Value {
    /// The number, if it is one.
    pub fn as_count(&self) -> Option<usize> {
        if let Self::Count(count) = self { Some(*count) } else { None }
    }

    /// The word, if it is one.
    pub fn as_word(&self) -> Option<&str> {
        if let Self::Word(word) = self { Some(word) } else { None }
    }

    /// The items, if it is a list.
    pub fn as_list(&self) -> Option<&[String]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Word(word) => write!(f, "{word:?}"),
            Self::List(items) => write!(f, "{items:?}"),
        }
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<&str> for Value {
    fn from(word: &str) -> Self {
        Self::Word(word.into())
    }
}

impl From<GradientCollective> for Value {
    fn from(collective: GradientCollective) -> Self {
        collective.name().into()
    }
}

impl<const N: usize> From<[&str; N]> for Value {
    fn from(items: [&str; N]) -> Self {
        Self::List(items.map(String::from).into())
    }
}

impl From<Vec<String>> for Value {
    fn from(items: Vec<String>) -> Self {
        Self::List(items)
    }
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The backend.
    Default,
    /// [`Overrides::set`](super::Overrides::set).
    Program,
    /// A policy file.
    #[non_exhaustive]
    File {
        /// The file, as it was named.
        path: PathBuf,
        /// The line, from 1.
        line: usize,
    },
}

impl Origin {
    /// An error about what was written here.
    pub(super) fn error(&self, message: impl fmt::Display) -> Error {
        match self {
            Self::File { path, line } => Error::file(path, format_args!("line {line}: {message}")),
            _ => Error::invalid("policy", message.to_string()),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Program => f.write_str("set by the program"),
            Self::File { path, line } => write!(f, "{}, line {line}", path.display()),
        }
    }
}

/// A value with its origin.
#[derive(Clone, Debug)]
pub(super) struct Given {
    pub value: Value,
    pub origin: Origin,
    /// For a list in a file, which may span lines.
    pub item_origins: Vec<Origin>,
}

impl Given {
    pub fn new(value: Value, origin: Origin) -> Self {
        Self { value, origin, item_origins: Vec::new() }
    }

    /// None unless it is a list.
    pub fn items(&self) -> impl Iterator<Item = (&str, &Origin)> {
        let items = self.value.as_list().unwrap_or_default().iter().enumerate();
        items.map(|(index, item)| (&**item, self.item_origins.get(index).unwrap_or(&self.origin)))
    }
}

/// One setting of a [`Policy`](super::Policy).
#[derive(Clone, Debug)]
pub struct Setting {
    pub(super) key: String,
    pub(super) given: Given,
    pub(super) default: Value,
    pub(super) reason: &'static str,
}

impl Setting {
    /// Its name in a policy file.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The value in effect.
    pub fn value(&self) -> &Value {
        &self.given.value
    }

    /// Where that came from.
    pub fn origin(&self) -> &Origin {
        &self.given.origin
    }

    /// The value with no overrides.
    pub fn default_value(&self) -> &Value {
        &self.default
    }

    /// Why that is the default.
    pub fn reason(&self) -> &'static str {
        self.reason
    }
}
