//! Device memory, and binding it.
//!
//! Small tensors share large buffers. wgpu puts a barrier between any two dispatches that write one buffer, and a
//! dispatch has few bindings, so this is what lets one dispatch serve hundreds of tensors.

use std::ops::Range;

use foldhash::HashMap;
use kernary_core::backend::Mem;
use kernary_core::{Error, Result};
use range_alloc::RangeAllocator;
use wgpu::{BindGroup, Buffer, BufferUsages};

use super::{Context, Pipeline};
use crate::capabilities::{Capabilities, GRANULE, OFFSET_BITS};

/// Shared buffers double in size within this range.
const SHARED_BYTES: Range<usize> = 16 << 20..256 << 20;
const MAX_CACHED_GROUPS: usize = 4096;
pub(crate) const USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

struct Block {
    buffer: Buffer,
    /// `None` if one allocation has it all.
    shares: Option<RangeAllocator<usize>>,
}

impl Block {
    fn is_empty(&self) -> bool {
        self.shares.as_ref().is_some_and(RangeAllocator::is_empty)
    }
}

/// A handle is a block's number, from 1, above the offset in it.
pub(super) struct Heap {
    capabilities: Capabilities,
    blocks: Vec<Option<Block>>,
    groups: HashMap<Vec<Window>, BindGroup>,
}

/// The part of a buffer that a binding shows: as much as it may from `start` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Window {
    block: usize,
    start: usize,
}

fn handle_of(block: usize, offset: usize) -> u64 {
    (block as u64 + 1) << OFFSET_BITS | offset as u64
}

fn parts_of(address: u64) -> (usize, usize) {
    (((address >> OFFSET_BITS) as usize).wrapping_sub(1), (address & ((1 << OFFSET_BITS) - 1)) as usize)
}

fn padded(bytes: usize) -> usize {
    bytes.max(1).checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX)
}

impl Heap {
    pub fn new(capabilities: Capabilities) -> Self {
        Self { capabilities, blocks: Vec::new(), groups: HashMap::default() }
    }

    /// A handle, and whether its memory is known to be zero.
    pub fn alloc(&mut self, context: &Context, bytes: usize) -> Result<(u64, bool)> {
        let (size, limit) = (padded(bytes), self.capabilities.buffer_bytes);
        if size > limit {
            return Err(Error::out_of_memory(
                format!("{}, whose max_buffer_size is {limit},", context.name),
                bytes,
            ));
        }
        let largest = SHARED_BYTES.end.min(self.capabilities.binding_bytes / GRANULE * GRANULE);
        if size <= largest / 4 {
            if let Some(handle) = self.share(size) {
                return Ok((handle, false));
            }
            let total: usize = self.shared_blocks().map(|block| block.buffer.size() as usize).sum();
            let len = total.max(4 * size).max(SHARED_BYTES.start).min(largest);
            // Where there is no room for a whole block, there may be for this allocation alone.
            if let Ok(buffer) = context.buffer(len, USAGE) {
                self.insert(Block { buffer, shares: Some(RangeAllocator::new(0..len)) });
                return self.alloc(context, bytes);
            }
        }
        Ok((self.alloc_alone(context, size)?, true))
    }

    pub fn alloc_alone(&mut self, context: &Context, size: usize) -> Result<u64> {
        Ok(self.adopt(context.buffer(size, USAGE)?))
    }

    pub fn adopt(&mut self, buffer: Buffer) -> u64 {
        handle_of(self.insert(Block { buffer, shares: None }), 0)
    }

    fn shared_blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().flatten().filter(|block| block.shares.is_some())
    }

    fn share(&mut self, size: usize) -> Option<u64> {
        self.blocks.iter_mut().enumerate().find_map(|(number, block)| {
            Some(handle_of(number, block.as_mut()?.shares.as_mut()?.allocate_range(size).ok()?.start))
        })
    }

    fn insert(&mut self, block: Block) -> usize {
        let number = self.blocks.iter().position(Option::is_none).unwrap_or_else(|| {
            self.blocks.push(None);
            self.blocks.len() - 1
        });
        self.blocks[number] = Some(block);
        number
    }

    pub fn free(&mut self, handle: u64, bytes: usize) {
        let (number, offset) = parts_of(handle);
        if let Some(Block { shares: Some(shares), .. }) = &mut self.blocks[number] {
            shares.free_range(offset..offset + padded(bytes));
            // One empty block stays, so that a loop which allocates and frees makes no buffers.
            if !shares.is_empty() || self.shared_blocks().filter(|block| block.is_empty()).count() == 1 {
                return;
            }
        }
        self.release(number);
    }

    pub fn release_empty_blocks(&mut self) {
        for number in 0..self.blocks.len() {
            if self.blocks[number].as_ref().is_some_and(Block::is_empty) {
                self.release(number);
            }
        }
    }

    fn release(&mut self, number: usize) {
        self.blocks[number] = None;
        self.groups.retain(|windows, _| windows.iter().all(|window| window.block != number));
    }

    fn buffer(&self, block: usize) -> Result<&Buffer> {
        let found = self.blocks.get(block).and_then(Option::as_ref).map(|block| &block.buffer);
        found.ok_or_else(|| {
            Error::invalid("wgpu", "a tensor is freed or foreign, but must be this device's own")
        })
    }

    pub fn locate(&self, mem: Mem) -> Result<(Buffer, u64)> {
        let (block, offset) = parts_of(mem.address());
        Ok((self.buffer(block)?.clone(), offset as u64))
    }
}

/// What a launch needs of the heap.
pub(crate) struct Windows<'a> {
    context: &'a Context,
    heap: &'a mut Heap,
    /// The record that `fault.wgsl` writes.
    pub fault: Mem,
}

impl<'a> Windows<'a> {
    pub(super) fn new(context: &'a Context, heap: &'a mut Heap, fault: Mem) -> Self {
        Self { context, heap, fault }
    }

    /// A window that shows `bytes` at `mem`, and their offset in it. Windows lie on a coarse grid where they can, so
    /// that tensors share them; anything up to half a binding does.
    pub fn around(&self, mem: Mem, bytes: usize) -> Result<(Window, usize)> {
        let (block, offset) = parts_of(mem.address());
        let len = self.len();
        let step = len / 2 / GRANULE * GRANULE;
        let start = match offset / step * step {
            _ if self.heap.buffer(block)?.size() <= len as u64 => 0,
            start if offset + bytes <= start + len => start,
            _ => offset / GRANULE * GRANULE,
        };
        Ok((Window { block, start }, offset - start))
    }

    fn len(&self) -> usize {
        self.heap.capabilities.span_bytes() + GRANULE
    }

    /// The storage bindings of `pipeline`, one for each window.
    pub fn bind(&mut self, pipeline: &Pipeline, windows: &[Window]) -> Result<BindGroup> {
        if let Some(group) = self.heap.groups.get(windows) {
            return Ok(group.clone());
        }
        let entry = |(binding, window): (u32, &Window)| {
            let (buffer, offset) = (self.heap.buffer(window.block)?, window.start as u64);
            let size = wgpu::BufferSize::new(buffer.size().saturating_sub(offset).min(self.len() as u64));
            let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
            Ok(wgpu::BindGroupEntry { binding, resource })
        };
        let entries = (0..).zip(windows).map(entry).collect::<Result<Vec<_>>>()?;
        let request =
            wgpu::BindGroupDescriptor { label: None, layout: &pipeline.storage_layout, entries: &entries };
        let group =
            self.context.checked("create_bind_group", || self.context.device.create_bind_group(&request))?;
        if self.heap.groups.len() >= MAX_CACHED_GROUPS {
            self.heap.groups.clear();
        }
        self.heap.groups.insert(windows.into(), group.clone());
        Ok(group)
    }
}
