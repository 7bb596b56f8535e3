//! The trait, on a Gaudi card.
#![allow(unsafe_code, reason = "the trait is unsafe")]

use std::sync::Arc;

use kernary_core::backend::{Accelerator, Alarm, Allocation, DeviceInfo, DeviceKind, Library, Mark, Mem};
use kernary_core::policy::Overrides;
use kernary_core::{Error, Fault, Result, Target};

use crate::card::Card;
use crate::generation::Generation;
use crate::memory::Block;
use crate::queue::Queue;
use crate::synapse::Attribute;

pub(crate) struct Gaudi {
    info: DeviceInfo,
    target: Target,
    pub queue: Arc<Queue>,
}

impl Gaudi {
    pub fn open(ordinal: usize, overrides: &Overrides) -> Result<Self> {
        let card = Card::acquire(ordinal)?;
        let (synapse, device_type) = (card.synapse, card.attribute(Attribute::DeviceType)?);
        let memory_bytes = card.attribute(Attribute::DramSize)?;
        let generation = Generation::of(device_type).ok_or_else(|| {
            let reason = format!("its device type is {device_type}, but a Gaudi 2 or 3 is needed");
            Error::unavailable(&card.name, reason)
        })?;
        let mut info = DeviceInfo::new(&card.name, generation.model, generation.name);
        info.memory_bytes = Some(memory_bytes);
        info.details
            .push(("synapse".into(), format!("{} at {}", synapse.version, synapse.library.path().display())));
        info.details.push(("kernels".into(), synapse.kernel_path.clone()));
        if synapse.library.is_stand_in() {
            info.kind = DeviceKind::StandIn;
        }
        let queue = Arc::new(Queue::new(card, memory_bytes as usize)?);
        let target = crate::ops::target(&info.name, generation, Some(Arc::clone(&queue)), overrides)?;
        Ok(Self { info, target, queue })
    }
}

struct Memory {
    queue: Arc<Queue>,
    /// `None` for no bytes.
    block: Option<Block>,
}

impl Allocation for Memory {
    fn handle(&self) -> u64 {
        self.block.as_ref().map_or(0, |block| block.address)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.block.take().into_iter().for_each(|block| self.queue.release(block));
    }
}

// SAFETY: all work goes to one stream, and a graph reaches only the sections made from its problem's layouts. The
// gaps of a strided output keep their bits, and every index is checked before a gather.
unsafe impl Accelerator for Gaudi {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        let block = (bytes > 0).then(|| self.queue.allocate(bytes)).transpose()?;
        let memory = Memory { queue: Arc::clone(&self.queue), block };
        if bytes > 0 {
            // SAFETY: the block has this many bytes, and the queue frees it only after a wait.
            unsafe { self.queue.stream.clear(memory.handle(), bytes)? };
        }
        Ok(Box::new(memory))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `dst`.
        unsafe { self.queue.write(dst.address(), src) }
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `src`.
        unsafe { self.queue.read(src.address(), dst) }
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    fn take_fault(&self) -> Option<Fault> {
        self.queue.take_fault()
    }

    fn with_queue(&self, work: &mut dyn FnMut(u64) -> Result<()>) -> Result<()> {
        work(self.queue.stream.handle() as u64)
    }

    fn alarm(&self) -> Result<&Alarm> {
        Ok(&self.queue.stream.alarm)
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        Ok(Box::new(self.queue.stream.mark()?))
    }

    /// Synapse exports HCCL's functions.
    fn collective_library(&self) -> Result<Library> {
        Ok(self.queue.stream.card.synapse.library.clone())
    }
}
