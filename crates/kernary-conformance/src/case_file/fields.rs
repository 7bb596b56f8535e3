//! A case's options and inputs. Each is taken once, so whatever is left was not understood.

use std::collections::BTreeSet;

use kernary_core::Error;
use kernary_core::backend::{Slot, SlotKind};
use serde_json::{Map, Value};

use super::storage::{Entry, Tensors};
use crate::Verdict;
use crate::array::Array;
use crate::case::Setting;

/// Keys that say where a case comes from.
const REMARKS: [&str; 3] = ["peer", "device", "note"];
/// An empty tensor takes no room in the file, so its other dimensions need a limit of their own.
const MAX_EMPTY_EXTENT: usize = 1 << 26;

/// Why a case ended early: a verdict other than a pass.
pub(super) struct Stop(pub(super) Verdict);

pub(super) type Step<T> = Result<T, Stop>;

pub(super) fn failed(why: impl Into<String>) -> Stop {
    Stop(Verdict::Failed(why.into()))
}

pub(super) fn unsupported(why: impl Into<String>) -> Stop {
    Stop(Verdict::Unsupported(why.into()))
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported { .. } => unsupported(error.to_string()),
            _ => failed(error.to_string()),
        }
    }
}

pub(super) struct Options(pub(super) Map<String, Value>);

impl Options {
    pub(super) fn parse(json: &str) -> Step<Self> {
        let parsed = serde_json::from_str(json)
            .or_else(|error| serde_json::from_str(&quote_non_finite(json)).or(Err(error)));
        parsed.map(Self).map_err(|error| failed(format!("its metadata must be a JSON object: {error}")))
    }

    /// An option that is absent or null gives `None`.
    pub(super) fn take<T>(
        &mut self,
        name: &str,
        needed: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Step<Option<T>> {
        let wrong = |value| failed(format!("option `{name}` is {value}, but must be {needed}"));
        let value = self.0.remove(name).filter(|value| !value.is_null());
        value.map(|value| read(&value).ok_or_else(|| wrong(value))).transpose()
    }

    pub(super) fn number(&mut self, name: &str) -> Step<Option<f64>> {
        self.take(name, "a number", number)
    }

    pub(super) fn integer(&mut self, name: &str) -> Step<Option<i64>> {
        self.take(name, "an integer", Value::as_i64)
    }

    pub(super) fn flag(&mut self, name: &str) -> Step<Option<bool>> {
        let numeric = |value: &Value| value.as_u64().filter(|&number| number < 2).map(|number| number == 1);
        self.take(name, "true or false", |value| value.as_bool().or_else(|| numeric(value)))
    }

    pub(super) fn text(&mut self, name: &str) -> Step<Option<String>> {
        self.take(name, "a name", |value| {
            value.as_str().map(Into::into).or(value.as_bool().map(|b| b.to_string()))
        })
    }

    /// The option `name` as a value for `slot`.
    pub(super) fn setting(&mut self, name: &str, slot: Slot) -> Step<Option<Setting>> {
        Ok(match slot.kind() {
            SlotKind::Scalar(..) => self.number(name)?.map(Setting::Scalar),
            SlotKind::Integer(_) => self.integer(name)?.map(Setting::Integer),
            SlotKind::Choice(known) => match self.text(name)? {
                Some(found) if !known.contains(&found.as_str()) => {
                    return Err(unsupported(format!(
                        "option `{name}` is {found:?}, but must be one of {known:?}"
                    )));
                }
                found => found.map(Setting::Choice),
            },
            _ => None,
        })
    }

    pub(super) fn finish(&self) -> Step<()> {
        let unknown = self.0.keys().find(|name| !REMARKS.contains(&name.as_str()));
        unknown.map_or(Ok(()), |name| Err(unsupported(format!("option `{name}` is unknown"))))
    }
}

/// Python writes bare words for the numbers that JSON lacks. This makes strings of them, except within a string.
fn quote_non_finite(json: &str) -> String {
    let (mut quoted, mut in_string) = (String::new(), false);
    for piece in json.split_inclusive('"') {
        if in_string {
            quoted += piece;
            let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
            in_string = backslashes % 2 == 1;
        } else {
            quoted += &piece
                .replace("-Infinity", "\"-inf\"")
                .replace("Infinity", "\"inf\"")
                .replace("NaN", "\"nan\"");
            in_string = true;
        }
    }
    quoted
}

pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

pub(super) struct Fields<'a> {
    pub(super) options: Options,
    pub(super) recorded: &'a Tensors,
    inputs: &'a Tensors,
    unread: BTreeSet<&'a str>,
}

impl<'a> Fields<'a> {
    pub(super) fn new(entry: &'a Entry) -> Step<Self> {
        let (options, unread) =
            (Options::parse(&entry.options)?, entry.inputs.keys().map(String::as_str).collect());
        Ok(Self { options, recorded: &entry.outputs, inputs: &entry.inputs, unread })
    }

    pub(super) fn optional(&mut self, name: &str) -> Step<Option<Array>> {
        let Some(stored) = self.inputs.get(name) else { return Ok(None) };
        self.unread.remove(name);
        if stored.shape.contains(&0) && extent(&stored.shape) > MAX_EMPTY_EXTENT {
            let shape = &stored.shape;
            return Err(failed(format!(
                "`{name}` has shape {shape:?}, but an empty tensor's limit is {MAX_EMPTY_EXTENT}"
            )));
        }
        let array = stored.to_array();
        array
            .map(Some)
            .ok_or_else(|| unsupported(format!("input `{name}` is {}, which no op takes", stored.dtype)))
    }

    pub(super) fn input(&mut self, name: &str) -> Step<Array> {
        self.optional(name)?.ok_or_else(|| failed(format!("input `{name}` is missing")))
    }

    /// To be called once all is read, and before anything runs.
    pub(super) fn finish(&self) -> Step<()> {
        self.options.finish()?;
        self.unread.first().map_or(Ok(()), |name| Err(unsupported(format!("input `{name}` is unknown"))))
    }
}

/// The product of the dimensions that are not 0.
pub(super) fn extent(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product: usize, &size| product.saturating_mul(size.max(1)))
}
