//! What a kernel's choose step decides, and its way to the driver.

use bytemuck::Pod;
use kernary_core::backend::{Choice, Frame, Kernel, Slot};
use kernary_core::{Layout, Refusal, Result};

use crate::{Function, Gpu, Launch, Source};

pub(crate) const MAX_BLOCKS: usize = i32::MAX as usize;

/// Packs a pass's parameters and hands their bytes on.
type Pack = Box<dyn Fn(&Args<'_>, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> + Send + Sync>;

/// The launches that serve one problem, in order. The default does nothing, which serves an empty problem.
#[derive(Default)]
pub struct Recipe {
    passes: Vec<Pass>,
    scratch_bytes: usize,
    packed_layout: Option<Layout>,
}

/// Launches from one source that take the same parameters.
struct Pass {
    source: Source,
    launches: Vec<Launch>,
    pack: Pack,
}

impl Recipe {
    /// A recipe of one pass.
    pub fn of<P: Pod>(
        source: Source,
        launches: &[Launch],
        params: impl Fn(&Args<'_>) -> P + Send + Sync + 'static,
    ) -> Self {
        Self::default().then(source, launches, params)
    }

    /// [`of`](Self::of), for parameters that take a call of the driver to make.
    pub fn try_of<P: Pod>(
        source: Source,
        launches: &[Launch],
        params: impl Fn(&Args<'_>) -> Result<P> + Send + Sync + 'static,
    ) -> Self {
        let pack: Pack = Box::new(move |args, launch| launch(bytemuck::bytes_of(&params(args)?)));
        Self::default().push(source, launches, size_of::<P>(), pack)
    }

    /// Adds a pass. `P` mirrors the source's `Params`, and a difference in size is a compile error.
    pub fn then<P: Pod>(
        self,
        source: Source,
        launches: &[Launch],
        params: impl Fn(&Args<'_>) -> P + Send + Sync + 'static,
    ) -> Self {
        let pack: Pack = Box::new(move |args, launch| launch(bytemuck::bytes_of(&params(args))));
        self.push(source, launches, size_of::<P>(), pack)
    }

    /// Adds a pass whose `Params` ends in a table of `capacity` entries, of which `entries` gives the first.
    pub(crate) fn then_with_table<H: Pod, E: Pod>(
        self,
        source: Source,
        launches: &[Launch],
        capacity: usize,
        head: impl Fn(&Args<'_>) -> H + Send + Sync + 'static,
        entries: impl Fn(&Args<'_>) -> Vec<E> + Send + Sync + 'static,
    ) -> Self {
        let size = size_of::<H>() + capacity * size_of::<E>();
        let pack: Pack = Box::new(move |args, launch| {
            let mut bytes = Vec::with_capacity(size);
            bytes.extend_from_slice(bytemuck::bytes_of(&head(args)));
            bytes.extend_from_slice(bytemuck::cast_slice(&entries(args)));
            bytes.resize(size, 0);
            launch(&bytes)
        });
        self.push(source.number("CAPACITY", capacity), launches, size, pack)
    }

    fn push(mut self, source: Source, launches: &[Launch], params_bytes: usize, pack: Pack) -> Self {
        let launches: Vec<_> = launches.iter().copied().filter(|launch| launch.blocks > 0).collect();
        if !launches.is_empty() {
            self.passes.push(Pass { source: source.number("PARAMS_BYTES", params_bytes), launches, pack });
        }
        self
    }

    /// Asks for scratch memory.
    pub fn scratch(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    pub(crate) fn packs_into(self, layout: Layout) -> Self {
        Self { packed_layout: Some(layout), ..self }
    }

    pub(crate) fn into_choice(self, gpu: &Gpu) -> Result<Choice, Refusal> {
        for &launch in self.passes.iter().flat_map(|pass| &pass.launches) {
            let Launch { blocks, threads, is_cooperative, .. } = launch;
            if is_cooperative && !gpu.arch.has_cooperative_launch {
                return Err(Refusal::new("needs a device with cooperative launches"));
            }
            let limit = (gpu.arch.grid_threads / threads as u64).min(MAX_BLOCKS as u64);
            if blocks as u64 > limit {
                return Err(Refusal::new(format!("needs {blocks} blocks, but a launch can have {limit}")));
            }
        }
        let (gpu, packed_layout) = (gpu.clone(), self.packed_layout);
        let choice = Choice::new(move || self.build(&gpu));
        Ok(match packed_layout {
            Some(layout) => choice.with_packed_layout(layout),
            None => choice,
        })
    }

    fn build(self, gpu: &Gpu) -> Result<Built> {
        let mut passes = Vec::new();
        for Pass { source, launches, pack } in self.passes {
            let source = source.number("WAVE", gpu.arch.wave);
            let text = source.text();
            let load = |launch| gpu.driver.load(source.name(), &text, launch);
            passes.push((launches.into_iter().map(load).collect::<Result<_>>()?, pack));
        }
        Ok(Built { passes, scratch_bytes: self.scratch_bytes, fault: gpu.driver.fault_address() })
    }
}

struct Built {
    passes: Vec<(Vec<Box<dyn Function>>, Pack)>,
    scratch_bytes: usize,
    fault: u64,
}

#[allow(unsafe_code)]
impl Kernel for Built {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let args = Args { frame, fault: self.fault };
        for (functions, pack) in &self.passes {
            pack(&args, &mut |params| {
                // SAFETY: the parameters have the size that the source asserts, and name only memory from
                // `frame`, which the caller vouches for.
                functions.iter().try_for_each(|f| unsafe { f.launch(frame.stream(), params) })
            })?;
        }
        Ok(())
    }
}

/// A launch's values, in the forms that kernels take.
pub struct Args<'a> {
    pub(crate) frame: &'a Frame<'a>,
    pub(crate) fault: u64,
}

/// The prelude's `Rows`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, bytemuck::Zeroable)]
pub(crate) struct RowsParam {
    pub data: u64,
    stride: u64,
}

impl Args<'_> {
    /// The address in `slot`, or 0 if it is unset or the op has none.
    pub(crate) fn address(&self, slot: impl Into<Option<Slot>>) -> u64 {
        slot.into().map_or(0, |slot| self.frame.mem(slot).address())
    }

    pub(crate) fn rows(&self, matrix: impl Into<Option<crate::ops::Matrix>>) -> RowsParam {
        let param =
            |m: crate::ops::Matrix| RowsParam { data: self.address(m.slot), stride: m.rows.stride as u64 };
        matrix.into().map_or_else(RowsParam::default, param)
    }

    pub(crate) fn scalar(&self, slot: Slot) -> f32 {
        self.frame.scalar(slot) as f32
    }

    pub(crate) fn scratch(&self, offset: usize) -> u64 {
        self.frame.scratch().advance(offset).address()
    }
}
