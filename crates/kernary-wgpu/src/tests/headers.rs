//! A check that a file's header is true: the file compiles with only what that names, and names nothing else.

use kernary_core::ops::Fill;
use kernary_core::{DType, Error, Layout, Result};

use super::inspecting;
use crate::capabilities::Capabilities;
use crate::dispatch::Dispatch;
use crate::params::Param;
use crate::shader::{self, File};
use crate::wgsl;

/// `dispatch` is one that links `file`.
pub(super) fn check(file: &'static File, dispatch: &Dispatch, capabilities: &Capabilities) -> Result<()> {
    let mut dispatch = Dispatch { generated: None, ..dispatch.clone() };
    let files = shader::with_imports(&dispatch, &[file]);
    let is_declared = |name| shader::asks_for(&files, &format!("p.{name}"));
    let is_implied = |name: &str, param: &Param| matches!(param, Param::View(_)) || name == "workgroups";
    dispatch.params.retain(|(name, param)| is_implied(name, param) || is_declared(name.clone()));

    let mut source = shader::link(&dispatch, capabilities, &files);
    let lines = files.iter().flat_map(|file| file.text.lines());
    for function in lines.filter_map(|line| line.strip_prefix("// Importer: ")) {
        let name = function.split_inclusive('(').next().unwrap_or(function);
        if !source.lines().any(|line| line.starts_with(name)) {
            source += &format!("{function} {{}}\n");
        }
    }
    naga::front::wgsl::parse_str(&source)
        .map_err(|error| Error::compile(file.name, error.emit_to_string(&source)))?;

    let code = String::from_iter(
        file.text.lines().map(|line| line.split("//").next().unwrap_or(line).to_lowercase()),
    );
    match file.host.iter().find(|name| !code.contains(&name.to_lowercase())) {
        Some(name) => Err(Error::compile(file.name, format!("it does not use `{name}`"))),
        None => Ok(()),
    }
}

#[test]
fn a_header_that_drifts_is_caught() {
    const fn drifted(imports: &'static [&'static File], host: &'static [&'static str]) -> File {
        File {
            name: "drifted",
            text: "fn f() -> u32 { return div_ceil(p.rows, THREADS) + dst.rows; }",
            imports,
            host,
        }
    }
    static PRELUDE: [&File; 1] = [&wgsl::PRELUDE];
    static CASES: [(File, Option<&str>); 5] = [
        (drifted(&PRELUDE, &["THREADS", "p.rows", "dst"]), None),
        (drifted(&PRELUDE, &["p.rows", "dst"]), Some("`THREADS`")),
        (drifted(&PRELUDE, &["THREADS", "dst"]), Some("`rows`")),
        (drifted(&PRELUDE, &["THREADS", "p.rows"]), Some("`dst`")),
        (drifted(&PRELUDE, &["THREADS", "p.rows", "dst", "p.value"]), Some("`p.value`")),
    ];
    let target = inspecting(
        Capabilities::new(&Default::default(), Default::default()),
        |dispatch, _, capabilities| {
            for (file, expected) in &CASES {
                let error = check(file, dispatch, capabilities).err().map(|error| error.to_string());
                assert_eq!(error.is_some(), expected.is_some(), "{error:?}");
                assert!(error.iter().zip(expected).all(|(error, name)| error.contains(name)), "{error:?}");
            }
            Err(Error::compile("all", "checked"))
        },
    );
    let error = target.compile(Fill::new(Layout::new(DType::F32, &[4]).unwrap(), 1.0)).unwrap_err();
    assert!(error.to_string().contains("checked"), "{error}");
}
