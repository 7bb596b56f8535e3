//! What this crate needs of a vendor's driver.

use std::sync::Arc;

use kernary_core::backend::{Choice, KernelDef, OpDef, Problem, Slot, Stream};
use kernary_core::{Refusal, Result};

use crate::{Arch, Recipe};

/// One entry point and the shape of its launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// The kernel's name in its source.
    pub entry: &'static str,
    /// Blocks in the grid. A launch of none is left out.
    pub blocks: usize,
    /// Threads in a block.
    pub threads: usize,
    /// Dynamic shared memory for each block, in bytes.
    pub shared_bytes: usize,
    /// Blocks in a cluster.
    pub cluster: usize,
    /// Whether all blocks must run at once, so that they can wait for each other. Only as many are launched as
    /// can, so the kernel must work with any number.
    pub is_cooperative: bool,
}

impl Launch {
    /// A launch with no dynamic shared memory or clusters.
    pub fn new(entry: &'static str, blocks: usize, threads: usize) -> Self {
        Self { entry, blocks, threads, shared_bytes: 0, cluster: 1, is_cooperative: false }
    }
}

/// A compiler and loader for one architecture.
pub trait Driver: Send + Sync + 'static {
    /// Why some of the `sources` cannot be had as code, if that is so.
    fn refusal(&self, arch: &Arch, sources: &dyn Fn() -> Vec<String>) -> Option<Refusal> {
        let _ = (arch, sources);
        None
    }

    /// Compiles `text`, or finds it compiled, and prepares `launch` of it. `name` is for messages.
    fn load(&self, name: &str, text: &str, launch: Launch) -> Result<Box<dyn Function>>;

    /// Where kernels find the device's [`FaultRecord`](crate::FaultRecord).
    fn fault_address(&self) -> u64;
}

/// A [`Launch`] that is ready to go.
#[allow(unsafe_code)]
pub trait Function: Send + Sync {
    /// Queues it.
    ///
    /// # Safety
    /// `params` must be the bytes of the source's `Params`, and the memory that they name must be as the
    /// kernel needs it until the work has finished.
    unsafe fn launch(&self, stream: Stream, params: &[u8]) -> Result<()>;
}

/// An architecture with its driver.
#[derive(Clone)]
pub struct Gpu {
    /// The limits that choose reads.
    pub arch: Arc<Arch>,
    /// What builds and launches.
    pub driver: Arc<dyn Driver>,
}

impl Gpu {
    /// Lists a kernel whose choose step returns a [`Recipe`].
    pub fn kernel(
        &self,
        name: &'static str,
        op: &'static OpDef,
        slots: &'static [Slot],
        choose: impl Fn(&Arch, &Problem) -> Result<Recipe, Refusal> + Send + Sync + 'static,
    ) -> KernelDef {
        let gpu = self.clone();
        KernelDef::new(name, op, slots, move |problem| gpu.choice(|arch| choose(arch, problem)))
    }

    pub(crate) fn choice(
        &self,
        choose: impl FnOnce(&Arch) -> Result<Recipe, Refusal>,
    ) -> Result<Choice, Refusal> {
        let recipe = choose(&self.arch)?;
        self.driver.refusal(&self.arch, &|| recipe.sources(&self.arch)).map_or(Ok(()), Err)?;
        recipe.into_choice(self)
    }
}
