//! Kernel source: an entry file, the headers that it includes, and the names that the host defines.
//!
//! A file lists its `#include`s before its code, and in lines that start `// Host defines:` the host's names that it
//! uses. A variant does not build unless those lists are exact. The host resolves the includes itself, so every
//! compiler and the cache of compiled kernels see one whole text.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use include_dir::Dir;
use kernary_core::{DType, Error, Result};

const DEFINES: &str = "// Host defines:";
/// How a vendor's file names a portable one.
const PORTABLE_PATH: &str = "../simt/";
const PRELUDE: &str = "prelude.h";

static PORTABLE: Folder = crate::kernel_folder!();

/// Embeds the calling crate's [`Folder`] of `kernels/`, which its build script has found.
#[macro_export]
macro_rules! kernel_folder {
    () => {{
        use $crate::include_dir;
        $crate::Folder::new(include_dir::include_dir!("$CARGO_MANIFEST_DIR/$KERNELS"))
    }};
}

/// An embedded folder of device code.
pub struct Folder {
    embedded: Dir<'static>,
    files: OnceLock<HashMap<&'static str, File>>,
}

impl Folder {
    /// For [`kernel_folder`].
    pub const fn new(embedded: Dir<'static>) -> Self {
        Self { embedded, files: OnceLock::new() }
    }

    /// The source whose entry points are in `file`.
    pub fn source(&'static self, file: &'static str) -> Source {
        Source { folder: self, name: file, generated: None, macros: Vec::new(), types: Vec::new() }
    }

    fn file(&self, name: &str) -> Result<&File, String> {
        let parse = |file: &include_dir::File<'static>| {
            let name = file.path().to_str()?;
            Some((name, File::parse(name, file.contents_utf8()?)))
        };
        let files = self.files.get_or_init(|| self.embedded.files().filter_map(parse).collect());
        files.get(name).ok_or_else(|| format!("there is no file {name}"))
    }
}

struct File {
    name: String,
    includes: Vec<String>,
    /// The names that it says the host defines.
    listed: BTreeSet<String>,
    /// The names in capitals in its code, apart from templates' types.
    used: BTreeSet<String>,
    /// With blank lines for `#pragma once` and the includes.
    code: String,
}

impl File {
    fn parse(name: &str, text: &str) -> Self {
        let (mut includes, mut listed, mut code) = (Vec::new(), BTreeSet::new(), String::new());
        let (mut used, mut template_types, mut is_at_top) = (BTreeSet::new(), BTreeSet::new(), true);
        for line in text.lines() {
            let uncommented = line.split_once("//").map_or(line, |(code, _)| code).trim_end();
            match uncommented.strip_prefix("#include ") {
                Some(path) if is_at_top => includes.push(path.trim_matches('"').into()),
                _ if uncommented == "#pragma once" => {}
                _ => {
                    listed.extend(line.strip_prefix(DEFINES).into_iter().flat_map(words).map(String::from));
                    template_types
                        .extend(uncommented.split("class ").skip(1).filter_map(|it| words(it).next()));
                    used.extend(words(uncommented).filter(|word| !word.contains(char::is_lowercase)));
                    is_at_top &= uncommented.is_empty();
                    code += line;
                }
            }
            code.push('\n');
        }
        let is_own = |word: &&str| template_types.contains(word) && !listed.contains(*word);
        let used = used.into_iter().filter(|word| !is_own(word)).map(String::from).collect();
        Self { name: name.into(), includes, listed, used, code }
    }

    /// Adds what it includes from `folder` to `order`, and then itself.
    fn resolve<'a>(
        &'a self,
        folder: &'a Folder,
        order: &mut Vec<&'a Self>,
        depth: usize,
    ) -> Result<(), String> {
        const DEEPEST: usize = 32;
        if depth > DEEPEST {
            return Err(format!("{} includes itself", self.name));
        }
        for path in &self.includes {
            let (folder, name) =
                path.strip_prefix(PORTABLE_PATH).map_or((folder, &**path), |it| (&PORTABLE, it));
            let header = folder.file(name)?;
            if !order.iter().any(|&known| std::ptr::eq(known, header)) {
                header.resolve(folder, order, depth + 1)?;
            }
        }
        order.push(self);
        Ok(())
    }

    fn check_list(&self, defined: &BTreeSet<&str>) -> Result<(), String> {
        let needed = Vec::from_iter(defined.iter().copied().filter(|&name| self.used.contains(name)));
        if self.listed.iter().eq(&needed) {
            return Ok(());
        }
        let Self { name, listed, .. } = self;
        Err(format!("{name} lists {listed:?} after `{DEFINES}`, but of the host's names it uses {needed:?}"))
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// One variant of a kernel file. Definitions are numbers and fixed names, so no text of a user's gets in.
#[derive(Clone)]
pub struct Source {
    folder: &'static Folder,
    name: &'static str,
    generated: Option<Arc<str>>,
    macros: Vec<(&'static str, String)>,
    types: Vec<(&'static str, DType)>,
}

impl Source {
    /// A file of `kernels/simt`.
    pub(crate) fn portable(file: &'static str) -> Self {
        PORTABLE.source(file)
    }

    /// `text`, as if it were a file of `kernels/simt`.
    pub(crate) fn generated(file: &'static str, text: String) -> Self {
        Self { generated: Some(text.into()), ..Self::portable(file) }
    }

    /// Defines `name` as a macro.
    pub(crate) fn define(mut self, name: &'static str, value: impl Display) -> Self {
        self.macros.push((name, value.to_string()));
        self
    }

    /// Defines `name` as a number.
    pub fn number(self, name: &'static str, value: usize) -> Self {
        self.define(name, value)
    }

    /// Defines `name` as 0 or 1.
    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.define(name, u8::from(value))
    }

    /// Defines `name` as another name in the source.
    pub fn symbol(self, name: &'static str, value: &'static str) -> Self {
        self.define(name, value)
    }

    /// Defines `name` as the prelude's type for `dtype`.
    pub fn dtype(mut self, name: &'static str, dtype: DType) -> Self {
        self.types.push((name, dtype));
        self
    }

    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    /// What the compiler is given.
    pub(crate) fn text(&self) -> Result<String> {
        self.resolved().map_err(|reason| Error::compile(self.name, reason))
    }

    fn resolved(&self) -> Result<String, String> {
        let generated = self.generated.as_ref().map(|text| File::parse(self.name, text));
        let entry = generated.as_ref().map_or_else(|| self.folder.file(self.name), Ok)?;
        let mut files = Vec::new();
        entry.resolve(self.folder, &mut files, 0)?;

        let names = self.macros.iter().map(|it| it.0).chain(self.types.iter().map(|it| it.0));
        let defined = BTreeSet::from_iter(names);
        files.iter().try_for_each(|file| file.check_list(&defined))?;
        if let Some(name) = defined.iter().find(|&&name| !files.iter().any(|file| file.listed.contains(name)))
        {
            return Err(format!("the host defines {name}, which no file uses"));
        }

        let mut text =
            String::from_iter(self.macros.iter().map(|(name, it)| format!("#define {name} {it}\n")));
        for File { name, code, .. } in files {
            let _ = write!(text, "#line 1 \"{name}\"\n{code}\n");
            if name == PRELUDE {
                text.extend(self.types.iter().map(|(name, dtype)| format!("typedef {dtype} {name};\n")));
            }
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(text: &str, names: &[&'static str]) -> Result<String, String> {
        let source = Source::generated("test.cu", text.into());
        let names = ["WAVE", "PARAMS_BYTES", "PARAMS_FIELDS"].iter().chain(names);
        names.fold(source, |source, name| source.number(name, 1)).resolved()
    }

    #[test]
    fn a_header_comes_once_and_before_its_users() {
        let text = resolved("#include \"fault.h\"\n#include \"../simt/prelude.h\"\nint x;", &[]).unwrap();
        let files = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("#line 1 ")));
        assert_eq!(files, ["\"prelude.h\"", "\"fault.h\"", "\"test.cu\""]);
        assert!(text.ends_with("\"test.cu\"\n\n\nint x;\n\n"), "lines keep their numbers");
    }

    #[test]
    fn the_list_of_the_hosts_names_must_be_exact() {
        let build = |text: &str, names| resolved(&format!("#include \"prelude.h\"\n{text}"), names);
        assert!(build("// Host defines: WIDTH.\nint x = WIDTH;", &["WIDTH"]).is_ok());
        for (text, names, error) in [
            ("int x = WIDTH;", &["WIDTH"][..], "it uses [\"WIDTH\"]"),
            ("// Host defines: WIDTH.\nint x = WIDTH;", &[], "lists {\"WIDTH\"}"),
            ("// Host defines: WIDTH.\nint x; // WIDTH", &["WIDTH"], "lists {\"WIDTH\"}"),
            ("int x;", &["WIDTH"], "no file uses"),
            ("#include \"absent.h\"", &[], "no file absent.h"),
        ] {
            let found = build(text, names).unwrap_err();
            assert!(found.contains(error), "{found}");
        }
    }
}
