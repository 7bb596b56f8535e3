//! The graph compiler's settings.
//!
//! Synapse has one set for the whole process. So a policy's are set for the length of one compilation, during
//! which no other runs, and the earlier values are then put back.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::ffi::{CString, c_char};
use std::sync::{PoisonError, RwLock};

use kernary_core::{Error, Result};

use crate::synapse::{self, Status, Synapse};

/// Synapse lets most of its settings be changed only while this one is on.
const EXPERIMENTAL: &str = "ENABLE_EXPERIMENTAL_FLAGS";

/// Where settings are kept.
pub(crate) trait Store {
    fn get(&self, name: &str) -> Result<String>;
    fn set(&self, name: &str, value: &str) -> Result<()>;
}

/// Names and values.
#[derive(Default)]
pub(crate) struct Configuration(Vec<(String, String)>);

impl Configuration {
    /// The error reads on from "but".
    pub fn add(&mut self, item: &str) -> Result<(), String> {
        let pair = item.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
        let (name, value) = pair.ok_or_else(|| format!("{item:?} must have the form NAME=VALUE"))?;
        if self.0.iter().any(|(known, _)| known == name) {
            return Err(format!("{name} must be set only once"));
        }
        self.0.push((name.into(), value.into()));
        Ok(())
    }

    /// Its part of a recipe's cache key.
    pub fn key(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|(name, value)| [&**name, &**value])
    }

    /// Runs `compile` with these settings in effect.
    pub fn during<T>(&self, store: &impl Store, compile: impl FnOnce() -> Result<T>) -> Result<T> {
        static COMPILING: RwLock<()> = RwLock::new(());
        if self.0.is_empty() {
            let _shared = COMPILING.read().unwrap_or_else(PoisonError::into_inner);
            return compile();
        }
        let _alone = COMPILING.write().unwrap_or_else(PoisonError::into_inner);
        let mut earlier = Vec::new();
        let ours = self.0.iter().map(|(name, value)| (&**name, &**value));
        let applied = [(EXPERIMENTAL, "true")].into_iter().chain(ours).try_for_each(|(name, value)| {
            let before = store.get(name).and_then(|before| store.set(name, value).map(|()| before));
            earlier.push((name, before.map_err(|error| refused(name, value, &error))?));
            Ok(())
        });
        let compiled = applied.and_then(|()| compile());
        let restored = Vec::from_iter(earlier.iter().rev().map(|(name, before)| store.set(name, before)));
        compiled.and_then(|compiled| restored.into_iter().collect::<Result<()>>().map(|()| compiled))
    }
}

fn refused(name: &str, value: &str, error: &Error) -> Error {
    let message = format!(
        "Synapse refuses {name}={value}, which the policy needs: {error}. This release may lack the setting, \
         or an environment variable of that name may fix it"
    );
    Error::invalid("policy", message)
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("a policy's options hold no control character")
}

/// The two functions are looked up on use, since only a policy needs them.
impl Store for Synapse {
    fn get(&self, name: &str) -> Result<String> {
        let (name, mut value) = (c_string(name), [0u8; 4096]);
        // SAFETY: this is the header's declaration, and it writes no more than the size.
        let status = unsafe {
            let get: unsafe extern "C" fn(*const c_char, *mut c_char, u64) -> Status =
                self.library.symbol("synConfigurationGet").map_err(|why| Error::unavailable("hpu", why))?;
            get(name.as_ptr(), value.as_mut_ptr().cast(), value.len() as u64)
        };
        self.check("synConfigurationGet", status).map(|()| synapse::text(&value))
    }

    fn set(&self, name: &str, value: &str) -> Result<()> {
        let (name, value) = (c_string(name), c_string(value));
        // SAFETY: this is the header's declaration, and it copies both strings.
        let status = unsafe {
            let set: unsafe extern "C" fn(*const c_char, *const c_char) -> Status =
                self.library.symbol("synConfigurationSet").map_err(|why| Error::unavailable("hpu", why))?;
            set(name.as_ptr(), value.as_ptr())
        };
        self.check("synConfigurationSet", status)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeMap;

    use super::*;

    /// As Synapse's source has it: any known setting can be read, but a private one is set only with the switch on.
    struct Settings(RefCell<BTreeMap<String, String>>);

    impl Store for Settings {
        fn get(&self, name: &str) -> Result<String> {
            self.0.borrow().get(name).cloned().ok_or_else(|| Error::driver("get", "unknown"))
        }

        fn set(&self, name: &str, value: &str) -> Result<()> {
            if name != EXPERIMENTAL && self.get(EXPERIMENTAL)? != "true" {
                return Err(Error::driver("set", "private"));
            }
            self.0.borrow_mut().insert(name.into(), value.into());
            Ok(())
        }
    }

    #[test]
    fn settings_hold_during_a_compilation_and_are_put_back_whatever_happens() {
        let defaults = BTreeMap::from([(EXPERIMENTAL.into(), "0".into()), ("FUSE".into(), "1".into())]);
        let (store, mut configuration) = (Settings(defaults.clone().into()), Configuration::default());
        configuration.add("FUSE = false").unwrap();
        assert_eq!(configuration.during(&store, || store.get("FUSE")).unwrap(), "false");
        assert_eq!(*store.0.borrow(), defaults);

        assert!(configuration.during(&store, || store.get("a failing compilation")).is_err());
        assert_eq!(*store.0.borrow(), defaults);

        configuration.add("UNKNOWN=1").unwrap();
        let error = configuration.during(&store, || Ok(())).unwrap_err();
        assert!(error.to_string().contains("refuses UNKNOWN=1"), "{error}");
        assert_eq!(*store.0.borrow(), defaults);
    }
}
