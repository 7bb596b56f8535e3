//! The card's memory, and the host memory that the card can reach.
#![allow(unsafe_code, reason = "host memory is the caller's, known by its address")]

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;

use crate::abi::{Handle, Status};
use crate::handles;
use crate::refusal::{Result, require};

/// Not a canonical address, so the host faults on it.
const DRAM_BASE: u64 = 0x1001_6000_0000_0000;
/// NaN in every float format, and -1 as an index.
pub const POISON: u8 = 0xff;

pub struct DeviceMemory {
    pub buffers: BTreeMap<u64, Vec<u8>>,
    pub free_bytes: u64,
    alignment: u64,
    next: u64,
}

impl DeviceMemory {
    pub fn new(bytes: u64, alignment: u64) -> Self {
        Self { buffers: BTreeMap::new(), free_bytes: bytes, alignment, next: DRAM_BASE }
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<u64> {
        require!(bytes > 0, InvalidArgument, "an allocation of no bytes");
        let exhausted = || Status::OutOfDeviceMemory.mishap(format!("{bytes} bytes are not free"));
        self.free_bytes = self.free_bytes.checked_sub(bytes).ok_or_else(exhausted)?;
        // An odd multiple of the alignment, after a gap: the caller can count on nothing more.
        let address = self.next.next_multiple_of(2 * self.alignment) + self.alignment;
        self.next = address + bytes;
        self.buffers.insert(address, vec![POISON; bytes as usize]);
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result {
        let unknown = || Status::InvalidArgument.misuse(format!("{address:#x} starts no live allocation"));
        self.free_bytes += self.buffers.remove(&address).ok_or_else(unknown)?.len() as u64;
        Ok(())
    }

    pub fn get(&self, address: u64, bytes: usize) -> Result<&[u8]> {
        let (start, range) = self.locate(address, bytes)?;
        Ok(&self.buffers[&start][range])
    }

    pub fn get_mut(&mut self, address: u64, bytes: usize) -> Result<&mut [u8]> {
        let (start, range) = self.locate(address, bytes)?;
        Ok(&mut self.buffers.get_mut(&start).expect("it was just found")[range])
    }

    fn locate(&self, address: u64, bytes: usize) -> Result<(u64, Range<usize>)> {
        let within = self.buffers.range(..=address).next_back().and_then(|(&start, buffer)| {
            let offset = (address - start) as usize;
            (offset.checked_add(bytes)? <= buffer.len()).then_some((start, offset..offset + bytes))
        });
        let reason = || format!("{bytes} bytes at {address:#x} are not within a live device allocation");
        within.ok_or_else(|| Status::InvalidArgument.misuse(reason()))
    }
}

struct Region {
    bytes: usize,
    /// Tells this region from a later one at the same address.
    id: Handle,
    /// From `synHostMalloc`, not `synHostMap`.
    is_own: bool,
}

/// Bytes that were mapped when a copy was queued.
#[derive(Clone, Copy)]
pub struct HostRange {
    address: usize,
    pub bytes: usize,
    region: Handle,
}

#[derive(Default)]
pub struct HostMemory(BTreeMap<usize, Region>);

fn pages(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes, 4096).map_err(|error| Status::OutOfHostMemory.mishap(error.to_string()))
}

impl HostMemory {
    pub fn allocate(&mut self, bytes: usize) -> Result<usize> {
        require!(bytes > 0, InvalidArgument, "an allocation of no bytes");
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc(pages(bytes)?) };
        if start.is_null() {
            return Err(Status::OutOfHostMemory.mishap(format!("{bytes} bytes are not free")));
        }
        // SAFETY: these bytes were just allocated.
        unsafe { start.write_bytes(POISON, bytes) };
        self.0.insert(start.expose_provenance(), Region { bytes, id: handles::unique(), is_own: true });
        Ok(start.addr())
    }

    pub fn free(&mut self, address: usize) -> Result {
        let layout = pages(self.remove(address, true)?)?;
        // SAFETY: `allocate` made this region with this layout, and it was still listed.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(address), layout) };
        Ok(())
    }

    /// # Safety
    /// The bytes must stay valid until they are unmapped.
    pub unsafe fn map(&mut self, address: usize, bytes: usize) -> Result {
        require!(address != 0 && bytes > 0, InvalidArgument, "a mapping of {bytes} bytes at {address:#x}");
        let previous = self.0.range(..address + bytes).next_back();
        let is_apart = previous.is_none_or(|(start, region)| start + region.bytes <= address);
        require!(is_apart, "some of the {bytes} bytes at {address:#x} are already mapped");
        self.0.insert(address, Region { bytes, id: handles::unique(), is_own: false });
        Ok(())
    }

    pub fn unmap(&mut self, address: usize) -> Result {
        self.remove(address, false).map(drop)
    }

    fn remove(&mut self, address: usize, is_own: bool) -> Result<usize> {
        let maker = if is_own { "synHostMalloc" } else { "synHostMap" };
        let is_known = self.0.get(&address).is_some_and(|region| region.is_own == is_own);
        require!(is_known, InvalidArgument, "{address:#x} starts no live region of {maker}");
        Ok(self.0.remove(&address).expect("it was just found").bytes)
    }

    pub fn count(&self, is_own: bool) -> usize {
        self.0.values().filter(|region| region.is_own == is_own).count()
    }

    pub fn range(&self, address: usize, bytes: usize) -> Result<HostRange> {
        match self.0.range(..=address).next_back() {
            Some((start, region)) if (address - start).saturating_add(bytes) <= region.bytes => {
                Ok(HostRange { address, bytes, region: region.id })
            }
            _ => {
                Err(Status::MappingNotFound
                    .misuse(format!("{bytes} host bytes at {address:#x} are not mapped")))
            }
        }
    }

    pub fn get_mut(&mut self, range: HostRange) -> Result<&mut [u8]> {
        let HostRange { address, bytes, region } = range;
        let is_mapped = self.range(address, bytes).is_ok_and(|now| now.region == region);
        require!(is_mapped, "the host memory at {address:#x} was freed or unmapped before its copy ran");
        // SAFETY: the region is still mapped, and a queued copy has it to itself until a wait returns.
        Ok(unsafe { std::slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), bytes) })
    }
}
