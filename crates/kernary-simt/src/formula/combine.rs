//! The host side of `combine.cu`.

use kernary_core::DType;
use kernary_core::formula::lowering::Reduction;

use super::Place;
use crate::params::type_code;
use crate::{Launch, Params, Recipe, Source, fields};

const THREADS: usize = 1024;
/// The jobs in a launch.
const CAPACITY: usize = 8;
/// The terms for each thread, where there are threads enough.
const THREAD_TERMS: usize = 8;
/// The results in a sector of 32 bytes.
const LEAST_ACROSS: usize = 8;

/// Makes `count` results, each from `terms` f32 among the `parts`.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub reduction: Reduction,
    pub parts: Place,
    pub results: Place,
    pub dtype: DType,
    pub count: usize,
    pub terms: usize,
    pub result_stride: usize,
    pub term_stride: usize,
}

impl Job {
    /// The results of a block.
    fn across(&self) -> usize {
        let threads_each = self.terms.div_ceil(THREAD_TERMS).min(THREADS).next_power_of_two();
        (THREADS / threads_each).max(self.count.min(LEAST_ACROSS).next_power_of_two())
    }

    fn blocks(&self) -> usize {
        self.count.div_ceil(self.across())
    }
}

pub(super) fn append_to(recipe: Recipe, jobs: &[Job]) -> Recipe {
    let source = Source::portable("combine.cu").number("THREADS", THREADS).number("CAPACITY", CAPACITY);
    jobs.chunks(CAPACITY).fold(recipe, |recipe, jobs| {
        let params = Params::default().array("jobs", CAPACITY, jobs.to_vec(), |args, job| {
            fields! {
                parts: job.parts.address(args),
                results: job.results.address(args),
                count: job.count,
                terms: job.terms,
                result_stride: job.result_stride,
                term_stride: job.term_stride,
                blocks: job.blocks() as u32,
                across: job.across() as u32,
                dtype: type_code(job.dtype),
                is_max: u8::from(job.reduction == Reduction::Max),
            }
        });
        let blocks = jobs.iter().map(Job::blocks).fold(0, usize::saturating_add);
        recipe.then(source.clone(), &[Launch::new("combine", blocks, THREADS)], params)
    })
}
