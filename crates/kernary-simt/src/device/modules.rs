//! Compiling each variant of a kernel once, and loading it.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use kernary_core::backend::{Frame, Kernel, Stream, bundled};
use kernary_core::{Error, Refusal, Result};
use once_cell::sync::OnceCell;

use super::{Context, Handle, Object, Runtime};
use crate::{Arch, Driver, Function, Launch};

/// A vendor's compiler for one architecture, and the way to launch what it makes.
///
/// # Safety
/// `compile` must give code that the runtime can load.
pub unsafe trait Toolchain: Send + Sync + 'static {
    /// What runs the code.
    type Runtime: Runtime;

    /// Fails, saying what to install, unless kernels can be compiled.
    fn require_support(&self) -> Result<()>;

    /// The architecture's name, with no features.
    fn architecture(&self) -> String;

    /// The options that the policy adds.
    fn flags(&self) -> &[String];

    /// The code for `text`. `name` is for messages.
    fn compile(&self, name: &str, text: &str) -> Result<Vec<u8>>;

    /// Prepares `launch` of a function in `module`. Gives `None` if a lazy loader finds no memory for its code.
    ///
    /// # Safety
    /// `module` must be loaded in `context`, which must be entered.
    unsafe fn prepare(
        &self,
        context: &Arc<Context<Self::Runtime>>,
        module: Object,
        launch: Launch,
    ) -> Result<Option<Box<dyn Function>>>;
}

/// The [`Driver`] of a toolchain. Each variant is its own module, so one's failure touches no other.
pub struct Modules<T: Toolchain> {
    toolchain: T,
    /// `None` for a target with no card, whose kernels compile but do not load.
    context: Option<Arc<Context<T::Runtime>>>,
    loaded: Arc<Loaded>,
}

/// Modules and the bytes of their code, by their source text.
type Loaded = Mutex<HashMap<String, Arc<OnceCell<(Handle<Object>, usize)>>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Modules are never unloaded, since a framework's graphs point into them. So that opening a device again leaks
/// none, its instances share them.
fn loaded_on(device: &str, flags: &[String]) -> Arc<Loaded> {
    type DeviceAndFlags = (String, Vec<String>);
    static ALL: Mutex<BTreeMap<DeviceAndFlags, Arc<Loaded>>> = Mutex::new(BTreeMap::new());
    Arc::clone(lock(&ALL).entry((device.into(), flags.into())).or_default())
}

impl<T: Toolchain> Modules<T> {
    /// For a device, or with `None` for a named target.
    pub fn new(toolchain: T, context: Option<Arc<Context<T::Runtime>>>) -> Self {
        let loaded = context.as_ref().map_or_else(Arc::default, |on| loaded_on(&on.name, toolchain.flags()));
        Self { toolchain, context, loaded }
    }

    fn name_in_bundle(&self, text: &str) -> String {
        bundled::name(&self.toolchain.architecture(), self.toolchain.flags(), text)
    }

    fn module(&self, name: &str, text: &str) -> Result<(Object, usize)> {
        let cell = Arc::clone(lock(&self.loaded).entry(text.into()).or_default());
        let load = || {
            let code =
                bundled::get_or_compile(&self.name_in_bundle(text), || self.toolchain.compile(name, text))?;
            let (bytes, mut module) = (code.len(), ptr::null_mut());
            if let Some(context) = &self.context {
                let _entered = context.enter()?;
                // SAFETY: the code is the compiler's, whole by the checksum of the cache or bundle.
                let loaded = unsafe { context.runtime().load_module(code)? };
                module = loaded.ok_or_else(|| Error::out_of_memory(&context.name, bytes))?;
            }
            Ok::<_, Error>((Handle(module), bytes))
        };
        cell.get_or_try_init(load).map(|(module, bytes)| (module.0, *bytes))
    }
}

impl<T: Toolchain> Driver for Modules<T> {
    fn refusal(&self, arch: &Arch, sources: &dyn Fn() -> Vec<String>) -> Option<Refusal> {
        self.context.as_ref()?;
        let error = self.toolchain.require_support().err()?;
        if bundled::is_empty() {
            return Some(Refusal::new(format!("cannot be compiled: {error}")));
        }
        let is_missing = |text: &String| !bundled::has(&self.name_in_bundle(text));
        sources().iter().any(is_missing).then(|| {
            Refusal::new(format!(
                "is in no bundle that is loaded, so record this call and compile it for {}; it cannot be compiled \
                 here: {error}",
                arch.target_name()
            ))
        })
    }

    fn load(&self, name: &str, text: &str, launch: Launch) -> Result<Box<dyn Function>> {
        let (module, bytes) = self.module(name, text)?;
        let Some(context) = &self.context else { return Ok(Box::new(NoDevice)) };
        let _entered = context.enter()?;
        // SAFETY: the module was loaded on this device.
        let prepared = unsafe { self.toolchain.prepare(context, module, launch)? };
        prepared.ok_or_else(|| Error::out_of_memory(&context.name, bytes))
    }

    fn fault_address(&self) -> u64 {
        self.context.as_ref().map_or(0, |context| context.fault_address)
    }
}

/// What a named target builds: it cannot be launched.
pub struct NoDevice;

impl NoDevice {
    fn error() -> Error {
        Error::unavailable("a launch", "a named target has no device")
    }
}

impl Function for NoDevice {
    unsafe fn launch(&self, _: Stream, _: &[u8]) -> Result<()> {
        Err(Self::error())
    }
}

impl Kernel for NoDevice {
    unsafe fn launch(&self, _: &Frame<'_>) -> Result<()> {
        Err(Self::error())
    }
}
