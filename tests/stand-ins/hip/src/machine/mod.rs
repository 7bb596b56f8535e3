//! Runs a kernel on the calling thread: blocks in turn, and each of a block's threads as a fiber.

mod block;
pub(crate) mod builtins;
mod fiber;
mod matrix;
mod scaled;
mod trap;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use self::block::Block;
use self::builtins::{BLOCK_DIM, BLOCK_INDEX, GRID_DIM};
use self::fiber::Stacks;
use self::trap::Watchdog;
use crate::module::{Image, Kernel, Module};
use crate::status::{Failure, ILLEGAL_ADDRESS, Result, require};

pub(crate) const MAX_THREADS: usize = 1024;

/// Fibers, traps and built-in variables are global, so whoever holds this has the machine alone.
static STACKS: Mutex<Option<Stacks>> = Mutex::new(None);

/// A kernel of a loaded module.
pub(crate) struct Function {
    pub module: Arc<Module>,
    pub device: usize,
    index: usize,
    runs: AtomicUsize,
}

impl Function {
    pub fn new(module: Arc<Module>, index: usize, device: usize) -> Self {
        Self { module, device, index, runs: AtomicUsize::new(0) }
    }

    pub fn kernel(&self) -> &Kernel {
        &self.module.kernels[self.index]
    }
}

/// Extents along x, y and z.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extents(pub [u32; 3]);

impl Extents {
    pub fn count(self) -> usize {
        self.0.iter().fold(1, |count, &extent| count.saturating_mul(extent as usize))
    }

    fn position(self, index: usize) -> [u32; 3] {
        let [x, y, _] = self.0.map(|extent| extent as usize);
        if index < x {
            [index as u32, 0, 0]
        } else {
            [index % x, index / x % y, index / x / y].map(|i| i as u32)
        }
    }
}

pub(crate) struct Launch {
    pub function: Arc<Function>,
    pub grid: Extents,
    pub block: Extents,
    pub dynamic_shared_bytes: usize,
    /// In words that are aligned for any member.
    pub params: Vec<u128>,
}

impl Launch {
    /// Fails if the kernel faults, its threads diverge, or a block takes longer than `timeout`.
    ///
    /// Blocks, waves and lanes each go forwards on one run and backwards on the next, so that a race has a
    /// different winner.
    pub fn run(&self, timeout: Duration) -> Result {
        let mut stacks = STACKS.lock().unwrap_or_else(PoisonError::into_inner);
        let stacks = match &mut *stacks {
            Some(stacks) => stacks,
            none => none.insert(Stacks::new()?),
        };
        let mut image = self.function.module.link(self.function.kernel(), self.dynamic_shared_bytes)?;
        let (watchdog, run) = (Watchdog::start(timeout)?, self.function.runs.fetch_add(1, Ordering::Relaxed));
        GRID_DIM.set(self.grid.0);
        BLOCK_DIM.set(self.block.0);
        for index in in_turn(self.grid.count(), run % 2 == 1) {
            watchdog.reset();
            self.run_block(&mut image, stacks, index, (run + index) % 2 == 1).map_err(|failure| Failure {
                detail: format!("in block {index} of {}, {}", self.function.kernel().name, failure.detail),
                ..failure
            })?;
        }
        Ok(())
    }

    fn run_block(&self, image: &mut Image, stacks: &mut Stacks, index: usize, backwards: bool) -> Result {
        BLOCK_INDEX.set(self.grid.position(index));
        image.shared.iter_mut().for_each(|pages| pages.fill_with_garbage());
        Block::new(self, image, stacks, backwards).run()?;
        let is_intact = image.shared.iter_mut().all(|pages| pages.is_slack_intact());
        require!(is_intact, ILLEGAL_ADDRESS, "a thread wrote outside an array in shared memory");
        Ok(())
    }
}

fn in_turn(count: usize, backwards: bool) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| if backwards { count - 1 - index } else { index })
}
