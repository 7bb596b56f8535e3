//! Allocations, and what guards them.

use std::collections::{BTreeMap, VecDeque};

use libc::{PROT_NONE, PROT_READ, PROT_WRITE};

use crate::pages::Pages;
use crate::status::{ILLEGAL_ADDRESS, INVALID_VALUE, Result, refuse, require};

const ALIGNMENT: usize = 256;
/// How many freed allocations keep their addresses from being used again.
const QUARANTINE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    Device(usize),
    /// Pinned memory, which every device maps.
    Host,
}

struct Allocation {
    pages: Pages,
    owner: Owner,
    /// Whether it has been freed, and lasts only until its stream gets that far.
    is_given_up: bool,
}

#[derive(Default)]
pub(crate) struct Memory {
    /// By address.
    allocations: BTreeMap<usize, Allocation>,
    freed: VecDeque<Pages>,
    /// The one device whose memory can be touched now.
    exposed: usize,
}

impl Memory {
    /// New memory holds garbage.
    pub fn allocate(&mut self, bytes: usize, owner: Owner) -> Result<usize> {
        if let Owner::Device(device) = owner {
            self.expose(device)?;
        }
        let mut pages = Pages::new(bytes, ALIGNMENT)?;
        pages.fill_with_garbage();
        let address = pages.address;
        self.allocations.insert(address, Allocation { pages, owner, is_given_up: false });
        Ok(address)
    }

    /// The first half of freeing, after which the allocation no longer counts. Returns its owner.
    pub fn give_up(&mut self, address: usize, is_allowed: impl FnOnce(Owner) -> bool) -> Result<Owner> {
        let Some(allocation) = self.allocations.get_mut(&address).filter(|found| !found.is_given_up) else {
            refuse!(INVALID_VALUE, "{address:#x} is not a live allocation");
        };
        let owner = allocation.owner;
        require!(is_allowed(owner), INVALID_VALUE, "{address:#x} belongs to {owner:?}");
        allocation.is_given_up = true;
        Ok(owner)
    }

    /// The second half, after which an access faults.
    pub fn release(&mut self, address: usize) -> Result {
        let Some(Allocation { mut pages, .. }) = self.allocations.remove(&address) else { return Ok(()) };
        pages.allow(PROT_READ | PROT_WRITE)?;
        let checked = check_slack(&mut pages);
        pages.retire()?;
        self.freed.push_front(pages);
        self.freed.truncate(QUARANTINE);
        checked
    }

    /// The owners and sizes of the allocations that have not been freed.
    pub fn live(&self) -> impl Iterator<Item = (Owner, usize)> {
        let live = self.allocations.values().filter(|allocation| !allocation.is_given_up);
        live.map(|allocation| (allocation.owner, allocation.pages.bytes))
    }

    /// The owner of the allocation that holds all of these bytes.
    pub fn owner(&self, address: usize, bytes: usize) -> Option<Owner> {
        let (start, allocation) = self.allocations.range(..=address).next_back()?;
        (bytes <= allocation.pages.bytes.checked_sub(address - start)?).then_some(allocation.owner)
    }

    pub fn require_reachable(&self, device: usize, address: usize, bytes: usize) -> Result {
        let is_reachable = self.owner(address, bytes).is_some_and(|owner| owner.is_reachable_by(device));
        require!(
            is_reachable,
            INVALID_VALUE,
            "{bytes} bytes at {address:#x} are not in an allocation of device {device}"
        );
        Ok(())
    }

    /// Hides the memory of every other device.
    pub fn expose(&mut self, device: usize) -> Result {
        if device != std::mem::replace(&mut self.exposed, device) {
            for Allocation { pages, owner, .. } in self.allocations.values() {
                pages.allow(if owner.is_reachable_by(device) {
                    PROT_READ | PROT_WRITE
                } else {
                    PROT_NONE
                })?;
            }
        }
        Ok(())
    }

    /// Finds the writes that missed an allocation by too little to reach its guard pages.
    pub fn check_slacks(&mut self) -> Result {
        let exposed = self.allocations.values_mut().filter(|found| found.owner.is_reachable_by(self.exposed));
        exposed.map(|allocation| &mut allocation.pages).try_for_each(check_slack)
    }
}

impl Owner {
    fn is_reachable_by(self, device: usize) -> bool {
        self == Self::Host || self == Self::Device(device)
    }
}

fn check_slack(pages: &mut Pages) -> Result {
    let Pages { address, bytes, .. } = *pages;
    require!(
        pages.is_slack_intact(),
        ILLEGAL_ADDRESS,
        "something wrote just outside the {bytes} bytes at {address:#x}"
    );
    Ok(())
}
