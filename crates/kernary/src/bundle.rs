//! Kernels that are compiled ahead, for machines that have a driver but no NVRTC or hipRTC.
//!
//! Run the program once, on any device, with `KERNARY_RECORD` naming a file. [`compile`] or `kernary compile --record`
//! makes a bundle of that record. Then name the bundle in `KERNARY_BUNDLE`, or embed it and call [`load`].

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use kernary_conformance::first_use;
use kernary_core::probation::{Examiner, Flaw};
use kernary_core::{env, notation, record};
use once_cell::sync::OnceCell;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};

use crate::backend::bundled::{self, Modules};
use crate::backend::{KernelDef, OpDef, Problem, digest};
use crate::policy::{self, Overrides};
use crate::tensor_file::{Header, read_header};
use crate::{Error, Result, Target, ops};

const FORMAT: &str = "kernary-bundle";
const VERSION: &str = "1";
const RELEASE: &str = env!("CARGO_PKG_VERSION");
const HEADER_LIMIT: u64 = 64 << 20;
/// The others' compilers come with their drivers.
const BACKENDS: [&str; 2] = ["cuda", "rocm"];
/// What the name of a kernel holds if it calls a vendor's product.
const BLAS: [&str; 2] = ["/cublaslt", "/rocblas"];

static CHECKSUMS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A bundle of the kernels that the calls in the file `record` need on each of `targets`, such as `sm_86/28`.
///
/// `own_ops` are any that the program declares itself. It compiles under the [`policy`] of the process,
/// which must have the compiler flags of the one that loads the bundle.
pub fn compile(record: impl AsRef<Path>, targets: &[&str], own_ops: &[&'static OpDef]) -> Result<Vec<u8>> {
    let (path, ops) = (record.as_ref(), [ops::ALL, own_ops].concat());
    let mut calls = record::read(path)?;
    if calls.is_empty() {
        return Err(Error::file(path, "holds no calls, so there is nothing to compile"));
    }
    if targets.is_empty() {
        return Err(Error::invalid(
            "bundle",
            "`targets` is empty, but must name an architecture such as sm_86",
        ));
    }
    let (overrides, mut subjects) = (policy::installed()?, Vec::new());
    for name in targets {
        let subject = Subject::new(name, overrides)?;
        let without_blas = subject.without_blas(overrides).map(|overrides| Subject::new(name, &overrides));
        subjects.extend([subject].into_iter().chain(without_blas.transpose()?));
    }
    let mut modules = Modules::new();
    // A call that names the vendor's product needs no kernel.
    calls.retain(|(_, line)| !BLAS.iter().any(|kernel| line.contains(kernel)));
    for Subject { target, on_probation } in subjects {
        let compile = |on: &Target, (number, line): &(usize, String)| {
            let compiled = notation::parse(line, &ops, &target).and_then(|call| on.compile(call));
            compiled.map_err(|error| match error {
                Error::Invalid { .. } | Error::Unsupported { .. } => {
                    Error::file(path, format!("line {number}: {error}"))
                }
                error => error,
            })
        };
        let mut parts =
            Vec::from_par_iter(calls.par_iter().map(|call| bundled::collect(|| compile(&target, call))));
        if let Some((watched, checks)) = on_probation {
            // In the program's order, since a variant is checked on the first call that needs it.
            calls.iter().try_for_each(|call| compile(&watched, call))?;
            let checks = std::mem::take(&mut *checks.0.lock().unwrap_or_else(PoisonError::into_inner));
            parts.par_extend(
                checks.par_iter().map(|(problem, kernel)| {
                    bundled::collect(|| first_use::compile(&target, problem, kernel))
                }),
            );
        }
        parts.into_iter().try_for_each(|part| part.map(|part| modules.extend(part)))?;
    }
    encode(&modules)
        .map_err(|error| Error::invalid("bundle", format!("the kernels do not fit a file: {error}")))
}

/// A target that kernels are compiled for.
struct Subject {
    target: Target,
    /// If its devices check kernels on first use: a second instance, which notes those checks.
    on_probation: Option<(Target, Checks)>,
}

impl Subject {
    fn new(name: &str, overrides: &Overrides) -> Result<Self> {
        let target = policy::target_with(name, overrides)?;
        if !BACKENDS.contains(&target.policy().backend()) {
            let message = format!(
                "the target is {name:?}, but must be NVIDIA's or AMD's, since no other needs a bundle"
            );
            return Err(Error::invalid("bundle", message));
        }
        if !target.policy().checks_on_first_use(target.evidence()) {
            return Ok(Self { target, on_probation: None });
        }
        let (watched, checks) = (policy::target_with(name, overrides)?, Checks::default());
        watched.put_on_probation(checks.clone());
        Ok(Self { target, on_probation: Some((watched, checks)) })
    }

    /// A machine with only a driver lacks the vendor's products too, unless the policy relies on them.
    fn without_blas(&self, overrides: &Overrides) -> Option<Overrides> {
        let policy = self.target.policy();
        let list = |key| policy.get(key).and_then(|setting| setting.value().as_list()).unwrap_or_default();
        let names = self.target.kernels().iter().map(KernelDef::name);
        let blas = names.filter(|name| BLAS.iter().any(|part| name.contains(part)));
        let forbidden = Vec::from_iter(list("forbid").iter().cloned().chain(blas.map(String::from)));
        let overrides = overrides.clone().set(policy.backend(), "forbid", forbidden);
        policy::target_with(self.target.name(), &overrides).is_ok().then_some(overrides)
    }
}

/// The checks on first use that a device might make, whose kernels it needs too.
#[derive(Clone, Default)]
struct Checks(Arc<Mutex<Vec<(Problem, &'static str)>>>);

impl Examiner for Checks {
    fn recall(&self, _: &str) -> Option<Flaw> {
        None
    }

    fn examine(&self, problem: &Problem, kernel: &'static str, _: &str) -> Result<Flaw> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push((problem.clone(), kernel));
        Ok(None)
    }
}

/// Makes the kernels in `bundle` available to every device. Call it before opening one.
///
/// A bundle that is damaged, or is from another release of kernary, is an error and changes nothing.
///
/// # Safety
/// The bundle's code will run, so it must come from [`compile`]. Its checksum finds damage, but not forgery.
#[allow(unsafe_code)]
pub unsafe fn load(bundle: &[u8]) -> Result<()> {
    let contents = decode(bundle).map_err(|flaw| Error::invalid("bundle", format!("`bundle` {flaw}")))?;
    // SAFETY: the caller vouches for the code.
    unsafe { install(contents) };
    Ok(())
}

/// # Safety
/// As for [`load`].
#[allow(unsafe_code)]
unsafe fn install(Contents { modules, checksum }: Contents) {
    CHECKSUMS.lock().unwrap_or_else(PoisonError::into_inner).insert(checksum);
    // SAFETY: the caller vouches for the code.
    unsafe { bundled::load(modules) };
}

/// Those of the bundles that are loaded.
pub(crate) fn checksums() -> BTreeSet<String> {
    CHECKSUMS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

#[allow(unsafe_code)]
pub(crate) fn load_from_env() -> Result<()> {
    static LOADED: OnceCell<()> = OnceCell::new();
    let load = |path: &Path| {
        let bytes = read_header(path, HEADER_LIMIT).and_then(|_| fs::read(path));
        let contents = bytes.map_err(|error| error.to_string()).and_then(|bytes| decode(&bytes));
        let contents =
            contents.map_err(|flaw| Error::file(path, format!("{flaw} (it is named in KERNARY_BUNDLE)")))?;
        // SAFETY: whoever sets the environment vouches for it, as for the libraries that it names.
        unsafe { install(contents) };
        Ok(())
    };
    let load_all =
        || env::bundles().iter().filter(|path| !path.as_os_str().is_empty()).try_for_each(|path| load(path));
    LOADED.get_or_try_init(load_all).copied()
}

fn checksum(modules: &Modules) -> String {
    digest(modules.iter().flat_map(|(name, code)| [name.as_bytes(), code]))
}

/// A safetensors file, with a tensor of bytes for each module.
fn encode(modules: &Modules) -> std::io::Result<Vec<u8>> {
    let notes =
        [("format", FORMAT), ("version", VERSION), ("kernary", RELEASE), ("sha256", &checksum(modules))];
    let notes = HashMap::from(notes.map(|(key, value)| (key.into(), value.into())));
    let tensors = modules.iter().map(|(name, code)| (name.clone(), Dtype::U8, vec![code.len()]));
    let mut bytes = Header::new(notes, tensors.collect(), HEADER_LIMIT)?.bytes;
    bytes.extend(modules.values().flatten());
    Ok(bytes)
}

struct Contents {
    modules: Modules,
    checksum: String,
}

/// The error reads on from the bundle's name.
fn decode(bytes: &[u8]) -> Result<Contents, String> {
    let damaged = |error| format!("is damaged, or is not a bundle of kernary's: {error}");
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let note =
        |key: &str| header.metadata().as_ref().and_then(|notes| notes.get(key)).map_or("", String::as_str);
    if note("format") != FORMAT {
        return Err("is not a bundle of kernary's".into());
    }
    if (note("version"), note("kernary")) != (VERSION, RELEASE) {
        return Err(format!(
            "is a bundle of version {:?} from kernary {:?}, but kernary {RELEASE} takes only its own, of version \
             {VERSION}; compile the record again",
            note("version"),
            note("kernary")
        ));
    }
    let tensors = SafeTensors::deserialize(bytes).map_err(damaged)?;
    let modules = Modules::from_iter(tensors.iter().map(|(name, code)| (name.into(), code.data().into())));
    let checksum = checksum(&modules);
    match note("sha256") == checksum {
        true => Ok(Contents { modules, checksum }),
        false => Err("is damaged: its kernels do not match their checksum".into()),
    }
}
