//! The compilers and the disassembler.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use kernary_core::backend::DiskCache;
use kernary_core::{Error, Result};
use object::{Object, ObjectSection, ObjectSymbol};
use tempfile::NamedTempFile;

/// It holds the header that hipRTC puts before every source.
const BUILTINS: &str = "libhiprtc-builtins.so.6";

pub struct Tools {
    /// The `lib` of a prefix with ROCm 6's hipRTC and device libraries, and LLVM 22 in its `bin`.
    libraries: PathBuf,
    header: NamedTempFile,
    clang_version: String,
}

impl Tools {
    pub fn find() -> Self {
        let libraries =
            kernary_core::env::library_path().into_iter().find(|lib| lib.join(BUILTINS).is_file());
        let libraries =
            libraries.unwrap_or_else(|| panic!("no folder of KERNARY_LIBRARY_PATH has {BUILTINS}"));
        let header = file_of(hiprtc_header(&std::fs::read(libraries.join(BUILTINS)).unwrap()));
        let tools = Self { libraries, header, clang_version: String::new() };
        let version = output_of(tools.command("clang-22").arg("--version")).unwrap();
        Self { clang_version: String::from_utf8(version).unwrap(), ..tools }
    }

    fn command(&self, program: &str) -> Command {
        Command::new(self.libraries.join("../bin").join(program))
    }

    pub fn compile(&self, target: &str, name: &str, text: &str) -> Result<Vec<u8>> {
        match target {
            "gfx950" => self.compile_with_clang(target, name, text),
            _ => kernary_rocm::compile(target, name, text),
        }
    }

    /// As hipRTC would, for a target that ROCm 6 does not know.
    fn compile_with_clang(&self, target: &str, name: &str, text: &str) -> Result<Vec<u8>> {
        let flags = format!(
            "-x hip --offload-arch={target} --offload-device-only --no-gpu-bundle-output -nogpuinc -w \
             -D__HIPCC_RTC__ -D__AMDGCN_WAVEFRONT_SIZE=64 {}",
            kernary_rocm::COMPILE_OPTIONS.join(" ")
        );
        DiskCache::for_backend("rocm").get_or_compile(&[text, &flags, &self.clang_version], || {
            let (source, code) = (file_of(text.as_bytes()), file_of(&[]));
            let mut clang = self.command("clang-22");
            clang.args(flags.split(' ')).arg("-include").arg(self.header.path());
            clang.arg(format!("--rocm-device-lib-path={}", self.libraries.join("amdgcn/bitcode").display()));
            output_of(clang.arg(source.path()).arg("-o").arg(code.path()))
                .map_err(|log| Error::compile(name, log))?;
            Ok(std::fs::read(code.path()).unwrap())
        })
    }

    pub fn disassemble(&self, code: &[u8]) -> String {
        let listing = output_of(self.command("llvm-objdump").arg("-d").arg(file_of(code).path()));
        String::from_utf8(listing.unwrap()).unwrap()
    }
}

fn hiprtc_header(library: &[u8]) -> &[u8] {
    let library = object::File::parse(library).unwrap();
    let bytes_at = |name, count| {
        let symbol = library.dynamic_symbols().find(|symbol| symbol.name() == Ok(name)).unwrap();
        let section = library.section_by_index(symbol.section_index().unwrap()).unwrap();
        section.data_range(symbol.address(), count).unwrap().unwrap()
    };
    let size = u32::from_le_bytes(bytes_at("__hipRTC_header_size", 4).try_into().unwrap());
    bytes_at("__hipRTC_header", size.into()).split(|&byte| byte == 0).next().unwrap()
}

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn output_of(command: &mut Command) -> Result<Vec<u8>, String> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
