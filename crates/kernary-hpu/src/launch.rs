//! A program with its recipes, as a kernel.
//!
//! The device's workspace holds the program's buffers, then what Synapse asks for, then spare room. Synapse refuses a
//! launch whose sections overlap even if it only reads them, as in `x · xᵀ`, and a problem does not tell whether they
//! will. So a launch looks, and copies an input that overlaps another to the spare room.
#![allow(unsafe_code, reason = "a launch is unsafe")]

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use kernary_core::backend::{self, Frame, Kernel, Slot};
use kernary_core::{Error, Result};

use crate::graph::{Home, Section};
use crate::memory::ALIGNMENT;
use crate::program::{Program, Scalar};
use crate::queue::Queue;
use crate::recipe::{Recipe, Recipes};
use crate::synapse::{Direction, clean_up};

struct Launch {
    recipe: Arc<Recipe>,
    sections: Vec<Section>,
    /// The sections that are operands, those first that must stay in place or cost most to copy.
    operands: Vec<usize>,
}

impl Launch {
    fn new(recipe: Arc<Recipe>, sections: Vec<Section>) -> Self {
        let is_operand = |&at: &usize| matches!(sections[at].home, Home::Operand(..));
        let mut operands: Vec<_> = (0..sections.len()).filter(is_operand).collect();
        operands.sort_by_key(|&at| Reverse((sections[at].is_written, sections[at].bytes)));
        Self { recipe, sections, operands }
    }

    /// Synapse's workspace, and room for each input that might be copied. The largest overlaps nothing before it,
    /// unless an output lies in its gaps.
    fn workspace_bytes(&self) -> usize {
        let inputs = self.operands.iter().map(|&at| &self.sections[at]).filter(|section| !section.is_written);
        let copied = inputs.enumerate().filter(|(rank, input)| *rank > 0 || input.has_gaps);
        let sizes = copied.map(|(_, input)| input.bytes.next_multiple_of(ALIGNMENT));
        sizes.fold(self.recipe.workspace_bytes, usize::saturating_add)
    }

    /// # Safety
    /// `addresses` must be those of the sections, and `workspace` that of [`Self::workspace_bytes`].
    unsafe fn queue(&self, queue: &Queue, mut addresses: Vec<u64>, workspace: u64) -> Result<()> {
        let (mut ends, mut spare) = (BTreeMap::new(), workspace + self.recipe.workspace_bytes as u64);
        for &at in &self.operands {
            let (start, &Section { bytes, is_written, .. }) = (addresses[at], &self.sections[at]);
            let end = start + bytes as u64;
            if is_written || ends.range(..end).next_back().is_none_or(|(_, &earlier)| earlier <= start) {
                ends.insert(start, end);
                continue;
            }
            // SAFETY: the spare room fits every input that can get here, since core lets no output overlap an
            // input's elements.
            unsafe { queue.stream.copy(start, spare, bytes, Direction::WithinDevice)? };
            addresses[at] = spare;
            spare += bytes.next_multiple_of(ALIGNMENT) as u64;
        }
        // SAFETY: the sections are now apart.
        unsafe { self.recipe.launch(&queue.stream, &addresses, workspace) }
    }
}

pub(crate) struct Loaded {
    name: &'static str,
    launches: Vec<Launch>,
    scalars: Vec<Scalar>,
    buffer_bytes: usize,
    /// `None` on a target with no card.
    queue: Option<Arc<Queue>>,
}

impl Loaded {
    pub fn new(
        name: &'static str,
        program: Program,
        recipes: &Recipes,
        queue: Option<Arc<Queue>>,
    ) -> Result<Self> {
        let Program { graphs, scalars, buffer_bytes } = program;
        let mut loaded = Self { name, launches: Vec::new(), scalars, buffer_bytes, queue };
        for (blueprint, sections) in graphs {
            loaded.launches.push(Launch::new(recipes.get(name, blueprint)?, sections));
        }
        if let Some(queue) = &loaded.queue {
            let most = loaded.launches.iter().map(Launch::workspace_bytes).max().unwrap_or(0);
            queue.reserve_workspace(buffer_bytes.saturating_add(most))?;
        }
        Ok(loaded)
    }

    /// # Safety
    /// As for [`Kernel::launch`], of the tensors at the addresses that `operand` gives.
    pub unsafe fn run(
        &self,
        operand: impl Fn(Slot, usize) -> u64,
        scalar: impl Fn(&Scalar) -> f32,
    ) -> Result<()> {
        let queue = self.queue.as_ref().ok_or_else(|| Error::invalid(self.name, "its target has no card"))?;
        let mut turn = queue.turn();
        let workspace = turn.workspace();
        for number in &self.scalars {
            // SAFETY: the workspace was made large enough in `new`, and never shrinks.
            unsafe { queue.stream.set(workspace + number.offset as u64, scalar(number))? };
        }
        for launch in &self.launches {
            let mut start = |home| match home {
                Home::Operand(slot, index) => operand(slot, index),
                Home::Workspace => workspace,
                Home::FaultRecord => turn.fault_record(),
            };
            let addresses = launch.sections.iter().map(|section| start(section.home) + section.offset as u64);
            // SAFETY: as above for the workspace, and the caller vouches for the operands.
            unsafe { launch.queue(queue, addresses.collect(), workspace + self.buffer_bytes as u64)? };
        }
        Ok(())
    }
}

impl Kernel for Loaded {
    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        if frame.stream() != backend::Stream::Own {
            let message =
                "`stream` is a raw handle, but must be the device's own, which orders its workspace";
            return Err(Error::invalid(self.name, message));
        }
        // SAFETY: the caller vouches for the frame.
        unsafe { self.run(|slot, index| frame.list(slot)[index].address(), |number| (number.value)(frame)) }
    }
}

impl Drop for Loaded {
    /// A recipe may go with this kernel, and must outlive its launches.
    fn drop(&mut self) {
        if let Some(queue) = &self.queue {
            clean_up(queue.stream.wait());
        }
    }
}
