//! Turns kernel source into an object file, with the host's C++ compiler.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::Command;

use crate::chip::Chip;
use crate::module::Module;

const BUILTINS: &str = include_str!("builtins.h");

/// Follows the source, and tells [`Module`] how to call its kernels.
const EPILOGUE: &str = r#"
#line 1 "the stand-in, whose kernels each take one Params"
extern "C" {
void __stand_in_enter(void (*kernel)(Params), const Params* params) { kernel(*params); }
extern const unsigned long __stand_in_params_bytes = sizeof(Params);
extern const char __stand_in_target[] = __STAND_IN_TARGET;
}
"#;

const FLAGS: &[&str] = &[
    "-xc++",
    "-std=c++17",
    "-nostdinc",
    "-pipe",
    "-w",
    // Threads meet where their chains of calls agree, which an optimizer that copies code would upset. It
    // would also take twice the time.
    "-O0",
    "-fno-omit-frame-pointer",
    // AMD's cards forgive a misaligned access, but NVIDIA's run the same source and do not.
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
    // Leaves out what nothing uses.
    "-ftoplevel-reorder",
    "-mf16c",
    "-fno-math-errno",
    // Nothing that needs a run-time library, whatever the distribution's defaults.
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
    "-fno-asynchronous-unwind-tables",
    "-fno-stack-protector",
    "-fcf-protection=none",
    // Every function and variable can be placed anywhere, with one kind of relocation.
    "-ffunction-sections",
    "-fdata-sections",
    "-fno-pic",
    "-mcmodel=large",
];

/// A number below 100,000 that changes with anything but the source that shapes an object file.
pub(crate) fn fingerprint(compiler: &str) -> i32 {
    let mut hasher = DefaultHasher::new();
    (compiler, BUILTINS, EPILOGUE, FLAGS).hash(&mut hasher);
    (hasher.finish() % 100_000) as i32
}

/// The object file, or the compiler's log.
pub(crate) fn compile(compiler: &str, chip: &Chip, name: &str, source: &str) -> Result<Vec<u8>, String> {
    let Chip { name: target, generation } = chip;
    // The one thing that a macro cannot say: dynamic shared memory is a weak symbol that nothing defines.
    let source = source.replace("extern __shared__", "extern __attribute__((weak))");
    let text = format!(
        "#define __{target}__ 1\n#define __GFX{generation}__ 1\n#define __STAND_IN_TARGET {target:?}\n\
         #define __STAND_IN_WAVE {}\n#line 1 \"builtins.h\"\n{BUILTINS}#line 1 {name:?}\n{source}{EPILOGUE}",
        chip.wave()
    );
    let object = run(compiler, &text)
        .map_err(|error| format!("the stand-in cannot run {compiler}: {error}. Install g++ 12 or later"))??;
    // Undefined functions and too much shared memory are errors of the compiler, too.
    Module::parse(&object).map_err(|failure| failure.detail)?;
    Ok(object)
}

fn run(compiler: &str, text: &str) -> io::Result<Result<Vec<u8>, String>> {
    let (mut input, mut output) = (memory_file()?, memory_file()?);
    input.write_all(text.as_bytes())?;
    input.rewind()?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), output.as_raw_fd());
    let finished = Command::new(compiler).args(FLAGS).args(["-c", "-", "-o", &path]).stdin(input).output()?;
    if !finished.status.success() {
        let log = String::from_utf8_lossy(&finished.stderr);
        return Ok(Err(format!("{log}{compiler} ended with {}\n", finished.status)));
    }
    let mut object = Vec::new();
    output.read_to_end(&mut object)?;
    Ok(Ok(object))
}

fn memory_file() -> io::Result<File> {
    // SAFETY: the name is a C string, and a new descriptor has no other owner.
    unsafe {
        match libc::memfd_create(c"hip-stand-in".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}
