//! What this crate declares by hand, against AMD's own headers.
//!
//! `KERNARY_TEST_HEADERS` lists include folders as `PATH` does. A test checks each one that has its header, with
//! `cc` and `c++`, and fails if none has.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::{hip, hiprtc, rocblas};

type Signature = (&'static str, &'static [&'static str], &'static str);

/// Prints a type as the calling convention sees it. Enums are integers, and structures are opaque.
const DESCRIBE: &str = r#"
#include <cstddef>
#include <iostream>
#include <string>
#include <type_traits>
template <class T> std::string describe() {
    if constexpr (std::is_pointer_v<T>) return "*" + describe<std::remove_pointer_t<T>>();
    else if constexpr (std::is_floating_point_v<T>) return "float" + std::to_string(sizeof(T));
    else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) return "int" + std::to_string(sizeof(T));
    else return "void";
}
template <class R, class... A> std::string signature(R (*)(A...)) {
    return (describe<R>() + ... + (" " + describe<A>()));
}
"#;

/// The same for a type as this crate writes it.
fn describe(rust: &str) -> String {
    if let Some(pointee) = rust.strip_prefix("*mut ").or(rust.strip_prefix("*const ")) {
        return format!("*{}", describe(pointee));
    }
    let description = match rust {
        "()" => "void",
        "u8" | "c_char" => "int1",
        "c_int" | "c_uint" => "int4",
        "usize" => "int8",
        "f32" => "float4",
        "Object" | "Address" => "*void",
        "Texts" => "**int1",
        _ => panic!("{rust} is not described"),
    };
    description.into()
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A header, and C++ expressions with what this crate takes each to be.
struct Claims {
    folder: PathBuf,
    header: PathBuf,
    /// The header as C sees it, which is without overloads.
    preprocessed: String,
    declarations: String,
    claims: Vec<(String, String)>,
}

impl Claims {
    /// For each folder that has the header under one of `names`.
    fn about(names: &[&str]) -> Vec<Self> {
        let folders = env::var_os("KERNARY_TEST_HEADERS").unwrap_or_default();
        let about = |folder: PathBuf| {
            let header = names.iter().map(|name| folder.join(name)).find(|path| path.is_file())?;
            let preprocessed = output_of(compiler("cc", &folder).args(["-E", "-P", "-xc"]).arg(&header));
            Some(Self { folder, header, preprocessed, declarations: String::new(), claims: Vec::new() })
        };
        let all: Vec<_> = env::split_paths(&folders).filter_map(about).collect();
        assert!(!all.is_empty(), "no folder of KERNARY_TEST_HEADERS has {}", names[0]);
        all
    }

    fn functions(mut self, signatures: &[Signature]) -> Self {
        for &(name, arguments, result) in signatures {
            let mut statements = self.preprocessed.split([';', '}']);
            let declaration = statements.find(|statement| statement.contains(&format!("{name}(")));
            let declaration = declaration.unwrap_or_else(|| panic!("{:?} lacks {name}", self.header));
            self.declarations += &format!("{declaration};\n");
            let types: Vec<_> = [result].iter().chain(arguments).map(|rust| describe(rust)).collect();
            self.claims.push((format!("signature(decltype(&in_c::{name})())"), types.join(" ")));
        }
        self
    }

    fn numbers(mut self, numbers: &[(&str, i64)]) -> Self {
        self.claims
            .extend(numbers.iter().map(|(name, value)| (format!("(long)({name})"), value.to_string())));
        self
    }

    fn check(self) {
        let Self { folder, header, declarations, claims, .. } = self;
        let prints: String =
            claims.iter().map(|(value, _)| format!("std::cout << {value} << '\\n';\n")).collect();
        let scratch = tempfile::tempdir().unwrap();
        let (source, program) = (scratch.path().join("claims.cc"), scratch.path().join("claims"));
        let text = format!(
            "#include {header:?}\n{DESCRIBE}namespace in_c {{\n{declarations}}}\nint main() {{\n{prints}}}"
        );
        fs::write(&source, text).unwrap();
        output_of(compiler("c++", &folder).args(["-std=c++17", "-o"]).args([&program, &source]));
        let printed = output_of(&mut Command::new(program));
        assert_eq!(printed.lines().count(), claims.len());
        for ((value, claimed), found) in claims.iter().zip(printed.lines()) {
            assert_eq!(claimed, found, "{value} in {header:?}");
        }
        println!("{} declarations match {header:?}", claims.len());
    }
}

fn compiler(name: &str, folder: &Path) -> Command {
    let mut command = Command::new(name);
    command.args(["-w", "-D__HIP_PLATFORM_AMD__", "-I"]).arg(folder);
    command
}

/// Where `gcnArchName` is in `layout`, and that the buffer holds it.
fn properties(claims: Claims, layout: &str, offset: usize) -> Claims {
    let fits = format!("sizeof({layout}) <= {} && alignof({layout}) <= 8", hip::PROPERTIES_BYTES);
    claims.numbers(&[(&format!("offsetof({layout}, gcnArchName)"), offset as i64), (&fits, 1)])
}

#[test]
#[ignore = "needs HIP's headers in KERNARY_TEST_HEADERS"]
fn hip_is_declared_as_in_its_header() {
    for claims in Claims::about(&["hip/hip_runtime_api.h"]) {
        let is_declared = |(name, _): &(&str, usize)| claims.preprocessed.contains(&format!("{name}("));
        let (name, offset) = hip::PROPERTIES.into_iter().find(is_declared).unwrap();
        let claims =
            claims.functions(hip::Api::SIGNATURES).functions(&[(name, &["Address", "c_int"], "c_int")]);
        properties(claims, "hipDeviceProp_t", offset).numbers(hip::CONSTANTS).check();
    }
}

#[test]
#[ignore = "needs HIP's headers, from 6.0 on, in KERNARY_TEST_HEADERS"]
fn the_old_device_properties_are_declared_as_in_their_header() {
    for mut claims in Claims::about(&["hip/hip_deprecated.h"]) {
        // It does not include what it needs.
        claims.declarations = format!("#include {:?}\n", claims.header);
        claims.header.set_file_name("hip_runtime_api.h");
        properties(claims, "in_c::hipDeviceProp_tR0000", hip::PROPERTIES[1].1).check();
    }
}

#[test]
#[ignore = "needs HIP's headers in KERNARY_TEST_HEADERS"]
fn hiprtc_is_declared_as_in_its_header() {
    for claims in Claims::about(&["hip/hiprtc.h"]) {
        claims.functions(hiprtc::Api::SIGNATURES).numbers(&[("HIPRTC_SUCCESS", 0)]).check();
    }
}

#[test]
#[ignore = "needs comgr's header in KERNARY_TEST_HEADERS"]
fn comgr_is_declared_as_in_its_header() {
    for claims in Claims::about(&["amd_comgr/amd_comgr.h", "amd_comgr.h"]) {
        claims.functions(hiprtc::Comgr::SIGNATURES).check();
    }
}

#[test]
#[ignore = "needs rocBLAS's headers in KERNARY_TEST_HEADERS"]
fn rocblas_is_declared_as_in_its_header() {
    for claims in Claims::about(&["rocblas/rocblas.h"]) {
        claims.functions(rocblas::Api::SIGNATURES).numbers(rocblas::CONSTANTS).check();
    }
}
