//! What a kernel's choose step decides, and its way to the driver.

use kernary_core::backend::{Choice, Frame, Kernel};
use kernary_core::{Layout, Refusal, Result};

use crate::{Args, Function, Gpu, Launch, Param, Params, Source};

pub(crate) const MAX_BLOCKS: usize = i32::MAX as usize;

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
    params: Params,
}

impl Recipe {
    /// A recipe of one pass, whose parameters are these [`fields!`](crate::fields).
    pub fn of<P: Param>(
        source: Source,
        launches: &[Launch],
        fields: impl Fn(&Args<'_>) -> P + Send + Sync + 'static,
    ) -> Self {
        Self::default().then(source, launches, Params::of(fields))
    }

    /// Adds a pass.
    pub fn then(mut self, source: Source, launches: &[Launch], params: Params) -> Self {
        let launches: Vec<_> = launches.iter().copied().filter(|launch| launch.blocks > 0).collect();
        if !launches.is_empty() {
            self.passes.push(Pass { source, launches, params });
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
        let (bytes, limit) =
            (self.passes.iter().map(|pass| pass.params.bytes()).max().unwrap_or(0), gpu.arch.parameter_bytes);
        if bytes > limit {
            return Err(Refusal::new(format!(
                "needs {bytes} bytes of parameters, but a launch can have {limit}"
            )));
        }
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
        for Pass { source, launches, params } in self.passes {
            let source = params.define(source.number("WAVE", gpu.arch.wave));
            let text = source.text()?;
            let load = |launch| gpu.driver.load(source.name(), &text, launch);
            passes.push((launches.into_iter().map(load).collect::<Result<_>>()?, params));
        }
        Ok(Built { passes, scratch_bytes: self.scratch_bytes, fault: gpu.driver.fault_address() })
    }
}

struct Built {
    passes: Vec<(Vec<Box<dyn Function>>, Params)>,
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
        for (functions, params) in &self.passes {
            params.pack(&args, |bytes| {
                // SAFETY: the parameters have the layout that the source asserts, and name only memory from
                // `frame`, which the caller vouches for.
                functions.iter().try_for_each(|f| unsafe { f.launch(frame.stream(), bytes) })
            })?;
        }
        Ok(())
    }
}
