//! The run-time compiler, and the list of targets that it has from comgr.

use std::ffi::{c_char, c_int};

use super::{Library, Out, call, conclude, describe, give, give_bytes, lasting, string};
use crate::chip::{Chip, known_to};
use crate::compiler;
use crate::runtime::{Handle, Runtime};
use crate::status::{Failure, Result, Status, refuse, require};

const INVALID_INPUT: Status = 3;
const INVALID_PROGRAM: Status = 4;
const INVALID_OPTION: Status = 5;
const COMPILATION: Status = 6;
const COMGR_INVALID_ARGUMENT: Status = 2;

#[derive(Clone, Default)]
pub(crate) struct Program {
    name: String,
    source: String,
    log: Vec<u8>,
    code: Vec<u8>,
}

fn find(runtime: &mut Runtime, program: Handle) -> Result<&mut Program> {
    runtime.programs.get(program).map_err(|failure| failure.renumbered(INVALID_PROGRAM))
}

fn bad_input(failure: Failure) -> Failure {
    failure.renumbered(INVALID_INPUT)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hiprtcGetErrorString(status: Status) -> *const c_char {
    describe(status)
}

/// The real one says 9.0 in releases far apart, so this is no guide to what it compiles.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn hiprtcVersion(major: Out<c_int>, minor: Out<c_int>) -> Status {
    call("hiprtcVersion", |_| give(major, || Ok(9)).and(give(minor, || Ok(0))).map_err(bad_input))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hiprtcCreateProgram(
    program: Out<Handle>,
    source: *const c_char,
    name: *const c_char,
    header_count: c_int,
    _headers: usize,
    _header_names: usize,
) -> Status {
    call("hiprtcCreateProgram", |runtime| {
        require!(header_count == 0, INVALID_INPUT, "the stand-in takes no headers");
        // SAFETY: the caller passes C strings.
        let (source, name) = unsafe { (string(source), string(name).unwrap_or("program".into())) };
        give(program, || Ok(runtime.programs.add(Program { name, source: source?, ..Program::default() })))
            .map_err(bad_input)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hiprtcDestroyProgram(program: Option<&Handle>) -> Status {
    call("hiprtcDestroyProgram", |runtime| {
        runtime.programs.remove(program.copied().unwrap_or(0)).map(drop).map_err(bad_input)
    })
}

/// The target that `options` name, or else the current device's.
fn target(runtime: &Runtime, options: &[String]) -> Result<Chip> {
    let mut chip = runtime.current_device().ok().map(|device| runtime.devices[device].chip.clone());
    for option in options {
        match option.strip_prefix("--offload-arch=") {
            Some(target) => chip = Chip::parse(target),
            None if ["-std=c++17", "-O1", "-O2", "-O3"].contains(&&**option) => {}
            None => refuse!(INVALID_OPTION, "the stand-in lacks the option {option}"),
        }
    }
    let Some(chip) = chip.filter(|chip| known_to(runtime.settings.release).any(|name| name == chip.name))
    else {
        refuse!(
            INVALID_OPTION,
            "this release does not know the target of {options:?}; the real one would crash"
        );
    };
    Ok(chip)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hiprtcCompileProgram(
    program: Handle,
    count: c_int,
    options: *const *const c_char,
) -> Status {
    // SAFETY: the caller passes this many C strings.
    let options = (0..count).map(|index| unsafe { string(*options.add(index as usize)) });
    let job = Library::lock().call("hiprtcCompileProgram", |runtime| {
        let chip = target(runtime, &options.collect::<Result<Vec<_>>>().map_err(bad_input)?)?;
        Ok((runtime.settings.compiler.clone(), chip, find(runtime, program)?.clone()))
    });
    conclude(job.and_then(|(compiler, chip, Program { name, source, .. })| {
        // With the library unlocked, so that threads compile side by side.
        let compiled = compiler::compile(&compiler, &chip, &name, &source);
        let mut library = Library::lock();
        let program = find(library.runtime.as_mut().map_err(|failure| failure.clone())?, program)?;
        (program.code, program.log) = match compiled {
            Ok(code) => (code, Vec::new()),
            Err(log) => (Vec::new(), log.into_bytes()),
        };
        require!(!program.code.is_empty(), COMPILATION, "{name} does not compile");
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hiprtcGetProgramLogSize(program: Handle, bytes: Out<usize>) -> Status {
    call("hiprtcGetProgramLogSize", |runtime| {
        let log = &find(runtime, program)?.log;
        give(bytes, || Ok(log.len())).map_err(bad_input)
    })
}

/// Like the real one, this writes no terminator.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hiprtcGetProgramLog(program: Handle, log: *mut u8) -> Status {
    // SAFETY: the caller has asked for the size.
    call("hiprtcGetProgramLog", |runtime| unsafe {
        give_bytes(log, &find(runtime, program)?.log).map_err(bad_input)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hiprtcGetCodeSize(program: Handle, bytes: Out<usize>) -> Status {
    call("hiprtcGetCodeSize", |runtime| {
        let code = &find(runtime, program)?.code;
        give(bytes, || Ok(code.len())).map_err(bad_input)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hiprtcGetCode(program: Handle, code: *mut u8) -> Status {
    // SAFETY: the caller has asked for the size.
    call("hiprtcGetCode", |runtime| unsafe {
        give_bytes(code, &find(runtime, program)?.code).map_err(bad_input)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn amd_comgr_get_version(major: &mut usize, minor: &mut usize) {
    (*major, *minor) = (3, 0);
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn amd_comgr_get_isa_count(count: Out<usize>) -> Status {
    call("amd_comgr_get_isa_count", |runtime| give(count, || Ok(known_to(runtime.settings.release).count())))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn amd_comgr_get_isa_name(index: usize, name: Out<*const c_char>) -> Status {
    call("amd_comgr_get_isa_name", |runtime| match known_to(runtime.settings.release).nth(index) {
        Some(target) => give(name, || Ok(lasting(format!("amdgcn-amd-amdhsa--{target}")))),
        None => refuse!(COMGR_INVALID_ARGUMENT, "there is no target {index}"),
    })
}
