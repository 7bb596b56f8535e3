//! The one card that Synapse lets a process hold.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::sync::{Mutex, MutexGuard, PoisonError};

use kernary_core::{Error, Result};

use crate::synapse::{self, Attribute, Synapse, call, clean_up};

/// The variable by which Intel's tools limit a process to some cards, as a list of module ids.
const VISIBLE_MODULES: &str = "HABANA_VISIBLE_MODULES";
/// The variable by which a launcher gives each of its processes one module.
const OWN_MODULE: &str = "HLS_MODULE_ID";
const PCI_VENDOR: &str = "0x1da3";

struct Held {
    ordinal: usize,
    id: u32,
    shares: usize,
}

fn held() -> MutexGuard<'static, Option<Held>> {
    static HELD: Mutex<Option<Held>> = Mutex::new(None);
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A share of the card. The last one gives it back, for another process to take.
pub(crate) struct Card {
    pub synapse: &'static Synapse,
    pub id: u32,
    pub name: String,
}

impl Card {
    pub fn acquire(ordinal: usize) -> Result<Self> {
        let (synapse, name, mut held) = (synapse::get()?, format!("hpu:{ordinal}"), held());
        let held = match &mut *held {
            Some(held) => held,
            free => free.insert(Held { ordinal, id: acquire(synapse, ordinal, &name)?, shares: 0 }),
        };
        if held.ordinal != ordinal {
            let reason =
                format!("this process holds hpu:{}, and Synapse allows it one card at a time", held.ordinal);
            return Err(Error::unavailable(name, reason));
        }
        held.shares += 1;
        Ok(Self { synapse, id: held.id, name })
    }

    pub fn attribute(&self, which: Attribute) -> Result<u64> {
        let mut value = 0;
        // SAFETY: the card is held, and one integer is written for the one attribute.
        unsafe { call!(self.synapse, synDeviceGetAttribute(&mut value, &which, 1, self.id)) }.map(|()| value)
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let mut held = held();
        let is_last = |held: &mut Held| {
            held.shares -= 1;
            held.shares == 0
        };
        if held.take_if(is_last).is_some() {
            // SAFETY: whatever was made on the card held a share of it, and so is gone.
            clean_up(unsafe { call!(self.synapse, synDeviceRelease(self.id)) });
        }
    }
}

fn acquire(synapse: &Synapse, ordinal: usize, name: &str) -> Result<u32> {
    let modules = modules(synapse)?;
    let Some(&module) = modules.get(ordinal) else {
        return Err(Error::unavailable(name, format!("the last card is hpu:{}", modules.len() - 1)));
    };
    let mut id = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(synapse, synDeviceAcquireByModuleId(&mut id, module)) }.map_err(|error| {
        Error::unavailable(name, format!("{error}. Another process may hold module {module}"))
    })?;
    Ok(id)
}

/// The module id of each card that may be used, in the order of their ordinals. There is at least one.
pub(crate) fn modules(synapse: &Synapse) -> Result<Vec<u32>> {
    let unavailable = |reason: String| Error::unavailable("hpu", reason);
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(synapse, synDeviceGetCount(&mut count))? };
    if count == 0 {
        return Err(unavailable("Synapse finds no card".into()));
    }
    let mut present = vec![0; count as usize];
    // SAFETY: it writes at most `count` ids, and then their number.
    unsafe { call!(synapse, synDeviceGetModuleIDs(present.as_mut_ptr(), &mut count))? };
    present.truncate(count as usize);
    present.sort_unstable();
    if present.is_empty() {
        return Err(unavailable("Synapse names no card".into()));
    }
    let visible = chosen(VISIBLE_MODULES, present, usize::MAX, "list modules").map_err(unavailable)?;
    chosen(OWN_MODULE, visible, 1, "name one module").map_err(unavailable)
}

/// Those of `modules` that `variable` lists, in its order, or all if it is unset. `rule` words the limit of `most`.
fn chosen(variable: &str, modules: Vec<u32>, most: usize, rule: &str) -> Result<Vec<u32>, String> {
    let Some(list) = std::env::var_os(variable).filter(|list| !list.is_empty()) else { return Ok(modules) };
    let mut listed = Vec::new();
    for word in list.to_string_lossy().split(',') {
        match word.trim().parse() {
            Ok(module) if listed.contains(&module) => {
                return Err(format!("{variable} is {list:?}, but must not repeat module {module}"));
            }
            Ok(module) if modules.contains(&module) && listed.len() < most => listed.push(module),
            _ => return Err(format!("{variable} is {list:?}, but must {rule} among {modules:?}")),
        }
    }
    Ok(listed)
}

/// Linux lists a card even if it has no driver.
pub(crate) fn hardware_present() -> bool {
    let devices = std::fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    let mut vendors = devices.filter_map(|device| std::fs::read_to_string(device.path().join("vendor")).ok());
    vendors.any(|vendor| vendor.trim() == PCI_VENDOR)
}
