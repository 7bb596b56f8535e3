//! What a kernel's choose step decides, and its way to the driver.

use kernary_core::backend::{Choice, Frame, Kernel};
use kernary_core::{Grade, Layout, Refusal, Result};

use crate::{Arch, Args, Function, Gpu, Launch, Param, Params, Source};

pub(crate) const MAX_BLOCKS: usize = i32::MAX as usize;

/// The launches that serve one problem, in order. The default does nothing, which serves an empty problem.
#[derive(Default)]
pub struct Recipe {
    passes: Vec<Pass>,
    /// Each with the number of passes before it.
    libraries: Vec<(usize, BuildLibrary)>,
    library_version: Option<usize>,
    scratch_bytes: usize,
    packed_layout: Option<Layout>,
    grade: Option<(Grade, Option<&'static str>)>,
    behind: Option<&'static str>,
}

type BuildLibrary = Box<dyn FnOnce() -> Result<Box<dyn Kernel>>>;

/// Launches from one source that take the same parameters.
struct Pass {
    source: Source,
    launches: Vec<Launch>,
    params: Params,
}

impl Pass {
    fn text(&self, arch: &Arch) -> Result<String> {
        self.params.define(self.source.clone().number("WAVE", arch.wave)).text()
    }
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

    /// Adds a call of a vendor's library, which gets the same frame and the same scratch.
    pub fn then_library<K: Kernel>(mut self, build: impl FnOnce() -> Result<K> + 'static) -> Self {
        self.libraries.push((self.passes.len(), Box::new(|| Ok(Box::new(build()?)))));
        self
    }

    /// See [`Choice::of_library`].
    pub fn of_library(self, library_version: Option<usize>) -> Self {
        Self { library_version, ..self }
    }

    /// Asks for scratch memory.
    pub fn scratch(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    /// See [`Choice::graded`].
    pub fn graded(self, grade: Grade, advice: Option<&'static str>) -> Self {
        Self { grade: Some((grade, advice)), ..self }
    }

    /// See [`Choice::behind`].
    pub fn behind(self, kernel: Option<&'static str>) -> Self {
        Self { behind: kernel, ..self }
    }

    /// For a product that is the same on every GPU.
    pub(crate) fn without_matrix_units(self) -> Self {
        self.graded(Grade::LastResort, Some("uses no tensor or matrix cores"))
    }

    /// One that does not resolve is left for the build to report.
    pub(crate) fn sources(&self, arch: &Arch) -> Vec<String> {
        self.passes.iter().filter_map(|pass| pass.text(arch).ok()).collect()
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
        let Self { packed_layout, grade, behind, .. } = self;
        // A library's build may fail for one shape alone, whether or not it tells its version.
        let library_version = self.library_version.or((!self.libraries.is_empty()).then_some(0));
        let choice = Choice::of_recipe(
            (self, gpu.clone()),
            |(recipe, gpu)| recipe.sources(&gpu.arch),
            |(recipe, gpu)| recipe.build(&gpu),
        );
        let choice = grade.into_iter().fold(choice, |choice, (grade, advice)| choice.graded(grade, advice));
        let choice = library_version.into_iter().fold(choice, Choice::of_library);
        let choice = behind.into_iter().fold(choice, Choice::behind);
        Ok(packed_layout.into_iter().fold(choice, Choice::with_packed_layout))
    }

    fn build(self, gpu: &Gpu) -> Result<Built> {
        let (mut steps, mut scratch_bytes) = (Vec::new(), self.scratch_bytes);
        for pass in self.passes {
            let text = pass.text(&gpu.arch)?;
            let load = |launch| gpu.driver.load(pass.source.name(), &text, launch);
            steps.push(Step::Launches(
                pass.launches.into_iter().map(load).collect::<Result<_>>()?,
                pass.params,
            ));
        }
        for (position, build) in self.libraries.into_iter().rev() {
            let kernel = build()?;
            scratch_bytes = scratch_bytes.max(kernel.scratch_bytes());
            steps.insert(position, Step::Library(kernel));
        }
        Ok(Built { steps, scratch_bytes, fault: gpu.driver.fault_address() })
    }
}

enum Step {
    Launches(Vec<Box<dyn Function>>, Params),
    Library(Box<dyn Kernel>),
}

struct Built {
    steps: Vec<Step>,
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
        for step in &self.steps {
            match step {
                Step::Launches(functions, params) => params.pack(&args, |bytes| {
                    // SAFETY: the parameters have the layout that the source asserts, and name only memory from
                    // `frame`, which the caller vouches for.
                    functions.iter().try_for_each(|f| unsafe { f.launch(frame.stream(), bytes) })
                })?,
                // SAFETY: it was built for the same problem, and scratch is at least what it asks for.
                Step::Library(kernel) => unsafe { kernel.launch(frame) }?,
            }
        }
        Ok(())
    }
}
