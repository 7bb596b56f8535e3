//! The compiled kernels of the bundles that the process has loaded.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use super::digest;
use crate::Result;

/// Code by its [`name`].
pub type Modules = BTreeMap<String, Vec<u8>>;

static LOADED: RwLock<Modules> = RwLock::new(BTreeMap::new());

thread_local!(static COLLECTED: RefCell<Option<Modules>> = const { RefCell::new(None) });

fn loaded() -> RwLockReadGuard<'static, Modules> {
    LOADED.read().unwrap_or_else(PoisonError::into_inner)
}

/// What the code for `source` is called, whichever compiler made it.
pub fn name(architecture: &str, flags: &[String], source: &str) -> String {
    format!("{architecture}/{}", digest(flags.iter().map(String::as_str).chain([source])))
}

/// Adds to the loaded code.
///
/// # Safety
/// Each must be what the vendor's compiler made of the source that it is named for.
#[allow(unsafe_code, reason = "the code will run")]
pub unsafe fn load(modules: Modules) {
    LOADED.write().unwrap_or_else(PoisonError::into_inner).extend(modules);
}

pub fn has(name: &str) -> bool {
    loaded().contains_key(name)
}

pub fn is_empty() -> bool {
    loaded().is_empty()
}

/// Whether some code is loaded for `architecture`.
pub fn serves(architecture: &str) -> bool {
    loaded().keys().any(|name| name.split_once('/').is_some_and(|(start, _)| start == architecture))
}

pub fn get_or_compile(name: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let found = loaded().get(name).cloned();
    let code = found.map_or_else(compile, Ok)?;
    COLLECTED
        .with_borrow_mut(|collected| collected.as_mut().map(|all| all.insert(name.into(), code.clone())));
    Ok(code)
}

/// The code that `work` asks for on this thread.
pub fn collect(work: impl FnOnce() -> Result<()>) -> Result<Modules> {
    let outer = COLLECTED.replace(Some(Modules::new()));
    let outcome = work();
    let collected = COLLECTED.replace(outer);
    outcome.map(|()| collected.unwrap_or_default())
}
