//! Paths name people, machines and projects, so a report has only the names of libraries.

use std::cmp::Reverse;
use std::env;
use std::path::{Path, PathBuf};

use kernary_core::env as own;
use regex_lite::{Captures, Regex};

pub struct Redactor {
    /// Paths that the pattern would miss or cut short, longest first.
    awkward: Vec<String>,
    path: Regex,
    library: Regex,
}

const ENDS_A_PATH: &str = r#"\s;,()'"`"#;

impl Redactor {
    /// Libraries are found only in fixed folders, and under those that the environment names.
    pub fn new(policy: Option<&Path>) -> Self {
        let named = env::vars_os().flat_map(|(_, value)| Vec::from_iter(env::split_paths(&value)));
        let mut redactor = Self::knowing(named.chain(env::current_exe()).chain(env::home_dir()));
        let files = [policy.map(Path::to_owned), own::cache_dir(), own::record()].into_iter().flatten();
        redactor.hide(files.chain(own::bundles()).chain(own::library_path()));
        redactor
    }

    /// What was given to kernary may be relative, and is then not known for a path by its form.
    fn hide(&mut self, paths: impl Iterator<Item = PathBuf>) {
        // A bare word says little, and may be one of the report's own.
        let is_path = |path: &String| path.len() > 2 && path.contains(['/', '\\', '.']);
        self.awkward.extend(paths.map(|path| path.to_string_lossy().into()).filter(is_path));
        self.awkward.sort_by_key(|path| Reverse(path.len()));
    }

    fn knowing(paths: impl Iterator<Item = PathBuf>) -> Self {
        let regex = |pattern: &str| Regex::new(pattern).expect("the pattern is well formed");
        let (paths, end) =
            (Vec::from_iter(paths.filter(|path| path.has_root())), regex(&format!("[{ENDS_A_PATH}]")));
        let folders = paths.iter().flat_map(|path| path.ancestors()).map(Path::to_string_lossy);
        let mut awkward = Vec::from_iter(folders.filter(|folder| end.is_match(folder)).map(String::from));
        awkward.sort_by_key(|folder| Reverse(folder.len()));
        Self {
            awkward,
            path: regex(&format!(r"(^|[{ENDS_A_PATH}=:])((?:/|\.\.?/|[A-Za-z]:\\|\\\\)[^{ENDS_A_PATH}]+)")),
            library: regex(r"[\w.+-]+\.(so[.\d]*|dll|dylib):?$"),
        }
    }

    pub fn redact(&self, text: &str) -> String {
        let text = self.awkward.iter().fold(text.to_owned(), |text, folder| text.replace(folder, "/folder"));
        let shortened = |found: &Captures<'_>| match self.library.find(&found[2]) {
            Some(library) => format!("{}…/{}", &found[1], library.as_str()),
            None => format!("{}…", &found[1]),
        };
        self.path.replace_all(&text, shortened).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_librarys_name_is_left_of_a_path() {
        let redactor = Redactor::knowing(["/data/new model (v2)/env/bin".into()].into_iter());
        for (text, redacted) in [
            ("NVRTC 13.0 (/home/user/env/lib/libnvrtc.so.13)", "NVRTC 13.0 (…/libnvrtc.so.13)"),
            ("/data/new model (v2)/env/lib/libhiprtc.so: no such file", "…/libhiprtc.so: no such file"),
            (r"found C:\Users\user\nvrtc64_130_0.dll; not /home/user", "found …/nvrtc64_130_0.dll; not …"),
            ("flags = [\"--include=/srv/project/x.h\"]", "flags = [\"--include=…\"]"),
        ] {
            assert_eq!(redactor.redact(text), redacted);
        }
        let kept = "rms_norm/row x=bf16[3,8]/16,1 at 4200 GB/s, for sm_90/132";
        assert_eq!(redactor.redact(kept), kept);
    }
}
