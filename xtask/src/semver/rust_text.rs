//! Types, bounds and signatures from rustdoc's JSON, as text that is equal when they are.

use serde_json::Value;

/// The JSON of one crate.
#[derive(Clone, Copy)]
pub struct Docs<'a>(pub &'a Value);

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The key and value of an object with one key, which is how rustdoc writes an enum.
pub fn tagged(value: &Value) -> Option<(&str, &Value)> {
    let fields = value.as_object().filter(|fields| fields.len() == 1)?;
    fields.iter().next().map(|(tag, inner)| (tag.as_str(), inner))
}

impl<'a> Docs<'a> {
    pub fn item(self, id: &Value) -> Option<&'a Value> {
        self.0["index"].get(id.to_string())
    }

    /// The crate, modules and name under which an item was defined.
    pub fn definition(self, id: &Value) -> &'a Value {
        &self.0["paths"][id.to_string()]
    }

    /// Without modules, and for kernary's own items without the crate, so that a move behind a re-export is no change.
    pub fn name(self, id: &Value) -> Option<String> {
        let path = list(&self.definition(id)["path"]);
        let (origin, name) = (path.first()?.as_str()?, path.last()?.as_str()?);
        Some(if origin.starts_with("kernary") { name.into() } else { format!("{origin}::{name}") })
    }

    pub fn signature(self, function: &Value) -> String {
        let header = &function["header"];
        let qualifier = |flag: &str, word| if header[flag] == true { word } else { "" };
        let inputs: Vec<_> =
            list(&function["sig"]["inputs"]).iter().map(|input| self.text(&input[1])).collect();
        format!(
            "{}{}fn{}({}){}",
            qualifier("is_async", "async "),
            qualifier("is_unsafe", "unsafe "),
            self.generics(&function["generics"]),
            inputs.join(", "),
            between(" -> ", self.text(&function["sig"]["output"]), ""),
        )
    }

    pub fn generics(self, generics: &Value) -> String {
        // An `impl Trait` argument is listed here too, under a name that depends on how it was spelled.
        let named =
            list(&generics["params"]).iter().filter(|param| param["kind"]["type"]["is_synthetic"] != true);
        let param = |param: &Value| self.text(&param["name"]) + &between(": ", self.text(&param["kind"]), "");
        let clause = between("where ", self.text(&generics["where_predicates"]), "");
        between("<", join(named.map(param).chain([clause])), ">")
    }

    /// Forms that are not listed are spelled out field by field, so nothing in them is overlooked.
    pub fn text(self, value: &Value) -> String {
        let fields = match value {
            Value::Null | Value::Bool(false) => return String::new(),
            Value::String(text) => return text.clone(),
            Value::Array(values) => return join(values.iter().map(|value| self.text(value))),
            Value::Object(fields) => fields,
            other => return other.to_string(),
        };
        if let (Some(id), Some(written)) = (fields.get("id"), fields.get("path")) {
            return self.name(id).unwrap_or_else(|| self.text(written)) + &self.text(&value["args"]);
        }
        match tagged(value) {
            Some(("resolved_path" | "generic" | "primitive" | "type" | "lifetime", inner)) => {
                self.text(inner)
            }
            Some(("angle_bracketed", inner)) => {
                between("<", join(["args", "constraints"].map(|part| self.text(&inner[part]))), ">")
            }
            Some(("borrowed_ref", inner)) => {
                let mutable = if inner["is_mutable"] == true { "mut " } else { "" };
                format!(
                    "&{}{mutable}{}",
                    between("", self.text(&inner["lifetime"]), " "),
                    self.text(&inner["type"])
                )
            }
            Some(("trait_bound", inner)) if inner["modifier"] == "none" => {
                between("for<", self.text(&inner["generic_params"]), "> ") + &self.text(&inner["trait"])
            }
            Some(("impl_trait", bounds)) => format!("impl {}", self.text(bounds)),
            Some(("slice", inner)) => format!("[{}]", self.text(inner)),
            Some(("tuple", inner)) => format!("({})", self.text(inner)),
            _ => join(fields.iter().map(|(key, value)| between(&format!("{key}("), self.text(value), ")"))),
        }
    }
}

fn between(open: &str, text: String, close: &str) -> String {
    if text.is_empty() { text } else { format!("{open}{text}{close}") }
}

fn join(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}
