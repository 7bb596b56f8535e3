//! `kernary policy`.

use anyhow::Result;
use kernary::policy::{Origin, Setting, Value};
use kernary::{Device, Target};
use serde::Serialize;

use crate::kind;
use crate::output::{JSON_VERSION, print, print_json};

#[derive(Serialize)]
struct Listing<'a> {
    version: u32,
    target: &'a str,
    kind: Option<&'static str>,
    backend: &'static str,
    settings: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    key: &'a str,
    value: serde_json::Value,
    origin: &'static str,
    file: Option<String>,
    line: Option<usize>,
    default: serde_json::Value,
    reason: &'static str,
}

impl<'a> From<&'a Setting> for Row<'a> {
    fn from(setting: &'a Setting) -> Self {
        let (origin, file, line) = match setting.origin() {
            Origin::Default => ("default", None, None),
            Origin::File { path, line, .. } => ("file", Some(path.display().to_string()), Some(*line)),
            _ => ("program", None, None),
        };
        let (value, default) = (json(setting.value()), json(setting.default_value()));
        Self { key: setting.key(), value, origin, file, line, default, reason: setting.reason() }
    }
}

pub fn json(value: &Value) -> serde_json::Value {
    match value {
        Value::Count(count) => (*count).into(),
        Value::Word(word) => word.clone().into(),
        Value::List(items) => items.clone().into(),
        other => other.to_string().into(),
    }
}

/// The text is itself a policy file, for a user to start from.
pub fn show(target: &Target, device: Option<&Device>, json: bool) -> Result<()> {
    let (backend, settings) = (target.policy().backend(), target.policy().settings());
    if json {
        let (kind, settings) = (device.map(kind::name), settings.iter().map(Row::from).collect());
        return print_json(&Listing {
            version: JSON_VERSION,
            target: target.name(),
            kind,
            backend,
            settings,
        });
    }
    let subject = device.map_or_else(|| target.name().into(), kind::marked);
    print(format_args!("# The policy of {subject}\nversion = 1\n\n[{backend}]"))?;
    for setting in settings {
        let (key, value, origin) = (setting.key(), setting.value(), setting.origin());
        let reason = match origin {
            Origin::Default => setting.reason().into(),
            _ => format!("The default is {}. {}", setting.default_value(), setting.reason()),
        };
        print(format_args!("{key} = {value}  # {origin}\n    # {reason}"))?;
    }
    Ok(())
}
