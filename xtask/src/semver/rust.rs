//! The features and public items of every published library, with re-exports followed from crate to crate.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use super::checkout::Checkout;
use super::interface::Interface;
use super::rust_text::{Docs, list, tagged};
use super::rustdoc;
use crate::builds::Workspace;
use crate::process::Run;

/// Traits that the compiler implements and stable code cannot name.
const UNSTABLE_TRAITS: [&str; 2] = ["core::Freeze", "core::UnsafeUnpin"];

pub fn read(checkout: &Checkout, selection: &str) -> Result<Interface> {
    rustdoc::stand_in_for_it(&mut checkout.cargo(&format!("doc --no-deps --lib {selection}")))?.run()?;
    let workspace: Workspace = checkout.cargo("metadata --no-deps --format-version 1").read_json()?;
    let (mut interface, mut crates) = (Interface::default(), BTreeMap::new());
    for package in workspace.published() {
        for feature in package.features.keys() {
            interface.offer(format!("the feature {}/{feature}", package.name), "");
        }
        for feature in package.features.get("default").into_iter().flatten() {
            interface.offer(format!("the default feature {}/{feature}", package.name), "");
        }
        if let Some(name) = package.library() {
            let path = checkout.target().join(format!("doc/{name}.json"));
            let json = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            crates.insert(name.to_owned(), serde_json::from_slice(&json)?);
        }
    }
    describe(&crates, interface)
}

fn describe(crates: &BTreeMap<String, Value>, interface: Interface) -> Result<Interface> {
    let mut walk = Walk { crates, interface, open_modules: Vec::new() };
    for (name, json) in crates {
        let root = Docs(json).item(&json["root"]).filter(|root| root["inner"]["module"]["items"].is_array());
        walk.item(Docs(json), root.context("this rustdoc's JSON has an unknown form")?, name);
    }
    Ok(walk.interface)
}

struct Walk<'a> {
    crates: &'a BTreeMap<String, Value>,
    interface: Interface,
    /// Modules may re-export each other in a circle.
    open_modules: Vec<&'a Value>,
}

impl<'a> Walk<'a> {
    fn item(&mut self, docs: Docs<'a>, item: &'a Value, path: &str) {
        let Some((kind, inner)) = tagged(&item["inner"]) else { return };
        let description = match kind {
            "function" => docs.signature(inner),
            "struct_field" => docs.text(inner),
            "constant" | "assoc_const" => format!("const {}", docs.text(&inner["type"])),
            "proc_macro" => format!("{} macro", inner["kind"].as_str().unwrap_or_default()),
            "static" => format!("static {}", docs.text(&inner["type"])),
            "type_alias" | "assoc_type" => format!("type {}", docs.text(inner)),
            "trait" => {
                let unsafety = if inner["is_unsafe"] == true { "unsafe " } else { "" };
                format!(
                    "{unsafety}trait{}: {}",
                    docs.generics(&inner["generics"]),
                    docs.text(&inner["bounds"])
                )
            }
            _ => format!("{kind}{}", docs.generics(&inner["generics"])),
        };
        self.interface.offer(path, description);
        match kind {
            "module" => self.members(docs, item, path),
            "function" if inner["header"]["is_const"] == true => {
                self.interface.offer(format!("{path} in constants"), "")
            }
            "struct" | "variant" => self.fields(docs, item, &inner["kind"], path),
            "enum" => self.variants(docs, item, inner, path),
            "trait" => self.trait_items(docs, inner, path),
            _ => {}
        }
        let impls = list(&inner["impls"]).iter().chain(list(&inner["implementations"]));
        for block in impls.filter_map(|id| docs.item(id)) {
            self.implementation(docs, &block["inner"]["impl"], path, kind == "trait");
        }
    }

    /// Describes each of `ids` under `path`, and returns those that are public.
    fn children(&mut self, docs: Docs<'a>, ids: &Value, path: &str) -> Vec<&'a Value> {
        let children: Vec<_> = list(ids).iter().filter_map(|id| docs.item(id)).collect();
        for child in &children {
            self.item(docs, child, &format!("{path}::{}", name(child)));
        }
        children
    }

    /// The items of a module, or the variants of an enum, as if they were declared at `path`.
    fn members(&mut self, docs: Docs<'a>, parent: &'a Value, path: &str) {
        if self.open_modules.iter().any(|open| std::ptr::eq(*open, parent)) {
            return;
        }
        self.open_modules.push(parent);
        let ids = list(&parent["inner"]["module"]["items"])
            .iter()
            .chain(list(&parent["inner"]["enum"]["variants"]));
        for member in ids.filter_map(|id| docs.item(id)) {
            match member["inner"].get("use") {
                Some(import) => self.reexport(docs, import, path),
                None if member["inner"]["module"]["is_stripped"] == true || member["name"].is_null() => {}
                None => self.item(docs, member, &format!("{path}::{}", name(member))),
            }
        }
        self.open_modules.pop();
    }

    fn reexport(&mut self, docs: Docs<'a>, import: &Value, module: &str) {
        let path = format!("{module}::{}", name(import));
        match self.resolve(docs, &import["id"]) {
            Some((docs, item)) if import["is_glob"] == true => self.members(docs, item, module),
            Some((docs, item)) => self.item(docs, item, &path),
            None => self.interface.offer(path, docs.name(&import["id"]).unwrap_or_default()),
        }
    }

    fn resolve(&self, docs: Docs<'a>, id: &Value) -> Option<(Docs<'a>, &'a Value)> {
        if let Some(item) = docs.item(id).filter(|item| item["crate_id"] == 0) {
            return Some((docs, item));
        }
        let wanted = docs.definition(id);
        let home = self.crates.get(wanted["path"][0].as_str()?)?;
        let is_wanted = |found: &Value| found["path"] == wanted["path"] && found["kind"] == wanted["kind"];
        let (id, _) = home["paths"].as_object()?.iter().find(|(_, found)| is_wanted(found))?;
        Some((Docs(home), home["index"].get(id)?))
    }

    fn fields(&mut self, docs: Docs<'a>, item: &Value, form: &Value, path: &str) {
        let (form, inner) = tagged(form).unwrap_or(("unit", &Value::Null));
        let fields = self.children(docs, inner.get("fields").unwrap_or(inner), path);
        let has_private = inner["has_stripped_fields"] == true || list(inner).contains(&Value::Null);
        if !has_private && is_exhaustive(item) {
            self.interface.offer(format!("{path} as a literal"), format!("{form} of {}", names(&fields)));
        }
    }

    fn variants(&mut self, docs: Docs<'a>, item: &Value, inner: &Value, path: &str) {
        let variants = self.children(docs, &inner["variants"], path);
        if inner["has_stripped_variants"] != true && is_exhaustive(item) {
            self.interface.offer(format!("{path} in a full match"), names(&variants));
        }
        if variants.iter().all(|variant| variant["inner"]["variant"]["kind"] == "plain") {
            let mut number = -1i128;
            for variant in variants {
                let given = variant["inner"]["variant"]["discriminant"]["value"].as_str();
                number = given.and_then(|text| text.parse().ok()).unwrap_or(number + 1);
                self.interface.offer(format!("{path}::{} as an integer", name(variant)), number.to_string());
            }
        }
    }

    fn trait_items(&mut self, docs: Docs<'a>, inner: &Value, path: &str) {
        if inner["is_dyn_compatible"] == true {
            self.interface.offer(format!("{path} as a trait object"), "");
        }
        for member in self.children(docs, &inner["items"], path) {
            let is_provided = match tagged(&member["inner"]) {
                Some(("function", function)) => function["has_body"] == true,
                Some(("assoc_const", constant)) => !constant["value"].is_null(),
                _ => !member["inner"]["assoc_type"]["type"].is_null(),
            };
            if !is_provided {
                self.interface.demand(path, format!("implementers to define `{}`", name(member)));
            }
        }
    }

    fn implementation(&mut self, docs: Docs<'a>, block: &Value, path: &str, is_under_trait: bool) {
        if block["trait"].is_null() {
            let (members, owner) = (self.children(docs, &block["items"], path), docs.text(&block["for"]));
            for member in members.into_iter().filter(|_| owner.contains('<')) {
                let name = format!("{path}::{} on {owner}", name(member));
                self.interface.offer(name, docs.generics(&block["generics"]));
            }
            return;
        }
        let implemented = docs.text(&block["trait"]);
        let follows_from_others = !block["blanket_impl"].is_null() && !is_under_trait;
        if block["is_negative"] == true || follows_from_others || UNSTABLE_TRAITS.contains(&&*implemented) {
            return;
        }
        let members = list(&block["items"]).iter().filter_map(|id| docs.item(id));
        let types: String = members.map(|member| docs.text(&member["inner"]["assoc_type"]["type"])).collect();
        let name = format!("{path}: impl {implemented} for {}", docs.text(&block["for"]));
        self.interface.offer(name, docs.generics(&block["generics"]) + &types);
    }
}

fn name(item: &Value) -> &str {
    item["name"].as_str().unwrap_or_default()
}

fn names(items: &[&Value]) -> String {
    let mut names: Vec<_> = items.iter().map(|item| name(item)).collect();
    names.sort_unstable();
    names.join(", ")
}

fn is_exhaustive(item: &Value) -> bool {
    !list(&item["attrs"])
        .iter()
        .any(|attribute| attribute == "non_exhaustive" || attribute == "#[non_exhaustive]")
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEFORE: &str = "
        mod inner { #[derive(Clone)] pub struct Open { pub a: u8 } }
        pub use inner::Open;
        pub use std::time::Duration;
        pub struct Closed { a: u8 }
        impl Closed { pub const fn get(&self, index: usize) -> Option<Open> { None } }
        pub struct Any<T>(T);
        impl<T> Any<T> { pub fn narrowed() {} }
        impl<U> Any<U> { pub fn bounded() {} }
        pub enum Fixed { A, B }
        #[non_exhaustive] pub enum Growing { First, Second }
        pub trait Backend { fn run(&self); fn wait(&self) {} }
    ";

    fn interface_of(source: &str) -> Interface {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("kernary.rs"), source).unwrap();
        let args = ["--edition=2024", "--crate-type=lib", "kernary.rs"];
        rustdoc::with_json_output().args(args).current_dir(&folder).run().unwrap();
        let json =
            serde_json::from_slice(&fs::read(folder.path().join("doc/kernary.json")).unwrap()).unwrap();
        describe(&[("kernary".into(), json)].into(), Interface::default()).unwrap()
    }

    fn breaks(edits: &[(&str, &str)]) -> Vec<String> {
        let after = edits.iter().fold(BEFORE.to_owned(), |text, (from, to)| {
            assert!(text.contains(from), "{from}");
            text.replace(from, to)
        });
        interface_of(BEFORE).breaks_in(&interface_of(&after))
    }

    #[test]
    fn additions_and_private_changes_break_nothing() {
        let edits = [
            ("inner", "moved"),
            ("index", "position"),
            ("Closed { a: u8 }", "Closed { b: u16 } pub fn new() {}"),
            ("Second", "Second, Third"),
            ("fn run(&self);", "fn run(&self) {} fn stop(&self) {}"),
        ];
        assert_eq!(breaks(&edits), [""; 0]);
    }

    #[test]
    fn each_kind_of_break_is_named() {
        let found = breaks(&[
            ("#[derive(Clone)]", ""),
            ("pub a: u8", "pub a: u8, pub b: u8"),
            ("pub use std::time::Duration;", ""),
            ("Closed { a: u8 }", "Closed { a: std::cell::Cell<u8> }"),
            ("const fn get(&self, index: usize)", "fn get(&self, index: u32)"),
            ("impl<T> Any<T>", "impl Any<u8>"),
            ("impl<U>", "impl<U: Copy>"),
            ("A, B", "A, B, C"),
            ("First, Second", "First, Third, Second"),
            ("fn wait(&self) {}", "fn wait(&self);"),
        ]);
        let expected = [
            "kernary::Any::bounded on Any<U> was `<U>`, and is `<U: bounds(core::Copy)>`",
            "gone: kernary::Any::narrowed on Any<T>",
            "gone: kernary::Closed: impl core::RefUnwindSafe for Closed",
            "gone: kernary::Closed: impl core::Sync for Closed",
            "kernary::Closed::get was `fn(&Self, usize) -> core::Option<Open>`, and is `fn(&Self, u32) -> core::Option<Open>`",
            "gone: kernary::Closed::get in constants",
            "gone: kernary::Duration",
            "kernary::Fixed in a full match was `A, B`, and is `A, B, C`",
            "kernary::Growing::Second as an integer was `1`, and is `2`",
            "kernary::Open as a literal was `plain of a`, and is `plain of a, b`",
            "gone: kernary::Open: impl core::Clone for Open",
            "kernary::Backend now requires implementers to define `wait`",
        ];
        assert_eq!(found, expected);
    }
}
