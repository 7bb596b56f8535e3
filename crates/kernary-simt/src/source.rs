//! Kernel source, put together from files and definitions.

use kernary_core::DType;

/// An embedded file of device code.
#[derive(Clone, Copy, Debug)]
pub struct SourceFile {
    /// The name that compiler messages show.
    pub name: &'static str,
    /// The contents.
    pub text: &'static str,
}

/// Embeds a file from the calling crate's folder of `kernels/`, which its build script has found.
#[macro_export]
macro_rules! source_file {
    ($name:literal) => {
        $crate::SourceFile {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", env!("KERNELS"), "/", $name)),
        }
    };
}

/// One variant of a kernel file. Definitions are numbers and fixed names, so no text of a user's gets in.
#[derive(Clone, Debug)]
pub struct Source {
    files: Vec<SourceFile>,
    macros: String,
    types: String,
}

impl Source {
    /// The prelude and then `files`: headers first, the kernel last.
    pub fn new(files: &[SourceFile]) -> Self {
        Self { files: files.into(), macros: String::new(), types: String::new() }
    }

    fn define(mut self, name: &'static str, value: impl std::fmt::Display) -> Self {
        self.macros += &format!("#define {name} {value}\n");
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
        self.types += &format!("typedef {dtype} {name};\n");
        self
    }

    pub(crate) fn name(&self) -> &'static str {
        self.files[self.files.len() - 1].name
    }

    pub(crate) fn text(&self) -> String {
        let text = |file: &SourceFile| format!("#line 1 \"{}\"\n{}\n", file.name, file.text);
        let start = [self.macros.clone(), text(&source_file!("prelude.h")), self.types.clone()];
        start.into_iter().chain(self.files.iter().map(text)).collect()
    }
}
