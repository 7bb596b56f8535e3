//! The kernel of every op that has a formula: generated source on `formula.h`, and then `combine.cu`.

mod code;
mod combine;
mod expression;
mod tiling;

use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem};
use kernary_core::formula::lowering::{Extent, Formula, Home, Id, Operation, Reduction, Sweep, Tensor};
use kernary_core::{DType, Refusal};

use self::combine::Job;
pub(crate) use self::expression::element_function;
use self::tiling::Tiling;
use crate::{Arch, Args, Gpu, Launch, Params, Recipe, Source, fields};

pub(crate) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let gpu = gpu.clone();
    KernelDef::formulas("formula", move |_, p, formula| gpu.choice(|arch| choose(arch, p, &formula)))
}

fn choose(arch: &Arch, p: &Problem, formula: &Formula) -> Result<Recipe, Refusal> {
    let passes = formula.passes(p)?;
    let (mut recipe, mut scratch_bytes) = (Recipe::default(), passes.scratch_bytes);
    for formula in &passes.passes {
        let pass = Pass::new(formula);
        let tiling = Tiling::new(arch, &pass);
        // The passes run one after another, so they share the room for their parts.
        let parts = Parts::new(&pass, &tiling, passes.scratch_bytes);
        scratch_bytes = scratch_bytes.max(parts.end);
        recipe = pass.append_to(recipe, tiling, parts);
    }
    Ok(recipe.scratch(scratch_bytes))
}

/// A formula that one kernel computes.
struct Pass<'f> {
    formula: &'f Formula,
    sweeps: Vec<Sweep>,
    /// Its reductions to one value, to one for each column and to one for each row. A position here is the
    /// reduction's number in the scratch, and those of a sweep that combine alike are neighbours.
    totals: Vec<Id>,
    column_reductions: Vec<Id>,
    row_reductions: Vec<Id>,
}

impl<'f> Pass<'f> {
    fn new(formula: &'f Formula) -> Self {
        let mut sweeps = formula.sweeps();
        for sweep in &mut sweeps {
            sweep.reductions.sort_by_key(|&id| reduction(formula, id).0 == Reduction::Max);
        }
        let [totals, column_reductions, row_reductions] = [Extent::One, Extent::PerColumn, Extent::PerRow]
            .map(|extent| {
                let all = sweeps.iter().flat_map(|sweep| sweep.reductions.iter().copied());
                all.filter(|&id| formula.nodes[id].extent == extent).collect()
            });
        Self { formula, sweeps, totals, column_reductions, row_reductions }
    }

    /// The tensors of `extent` that it reads, with their numbers.
    fn inputs(&self, extent: Extent) -> impl Iterator<Item = (usize, &Tensor)> {
        let tensors = self.formula.tensors.iter().enumerate();
        tensors.filter(move |&(index, tensor)| tensor.extent == extent && !self.formula.is_written(index))
    }

    /// Whether a thread loads what it needs of each column once, for all its rows. One that reduces a single row
    /// has better use for the registers.
    fn keeps_columns(&self) -> bool {
        self.row_reductions.is_empty() || !self.column_reductions.is_empty()
    }

    /// The number in the scratch of the reduction `id`.
    fn number(&self, id: Id) -> usize {
        let lists = [&self.totals, &self.column_reductions, &self.row_reductions];
        lists
            .iter()
            .find_map(|list| list.iter().position(|&other| other == id))
            .expect("the node is a reduction")
    }

    fn append_to(&self, mut recipe: Recipe, tiling: Tiling, parts: Parts) -> Recipe {
        let Formula { tensors, uniforms, .. } = self.formula;
        // C++ has no empty arrays.
        let uniform_count = uniforms.len().max(1);
        let source = tiling.define(Source::generated("formula.cu", code::generate(self)));
        let source = source.number("TENSORS", tensors.len()).number("UNIFORMS", uniform_count);
        let launch =
            Launch { cluster: tiling.cluster, ..Launch::new("formula", tiling.blocks(), tiling.threads) };
        let sweeps_of_launch = if tiling.is_split { 1 } else { self.sweeps.len() };
        for (sweep, sweeps) in self.sweeps.chunks(sweeps_of_launch).enumerate() {
            let params = Params::of(move |args| {
                fields! {
                    rows: tiling.rows,
                    width: tiling.width,
                    row_step: tiling.row_step(),
                    segments: tiling.segments as u32,
                    segment_vectors: tiling.segment_vectors as u32,
                    group_log2: tiling.group.ilog2(),
                    row_phase: tiling.row_phase as u32,
                    sweep: sweep as u32,
                    total_parts: args.scratch(parts.totals),
                    column_parts: args.scratch(parts.columns),
                    row_parts: args.scratch(parts.rows),
                    row_results: args.scratch(parts.row_results),
                }
            });
            let places = tensors.iter().map(|tensor| (Place::of(tensor), row_stride(tensor))).collect();
            let params = params
                .array(
                    "tensors",
                    tensors.len(),
                    places,
                    |args, &(place, stride)| fields! { data: place.address(args), stride },
                )
                .array("uniforms", uniform_count, uniforms.clone(), |args, uniform| {
                    uniform.value(args.frame)
                });
            let reductions = sweeps.iter().flat_map(|sweep| &sweep.reductions);
            let jobs = Vec::from_iter(reductions.filter_map(|&id| self.job(id, &tiling, parts)));
            recipe = combine::append_to(recipe.then(source.clone(), &[launch], params), &jobs);
        }
        recipe
    }

    /// What is left to do of the reduction `id` once its sweep has run.
    fn job(&self, id: Id, tiling: &Tiling, parts: Parts) -> Option<Job> {
        let (extent, number) = (self.formula.nodes[id].extent, self.number(id));
        let (start, count, terms) = match extent {
            Extent::One => (parts.totals, 1, tiling.blocks()),
            Extent::PerColumn => (parts.columns, tiling.width, tiling.column_terms()),
            Extent::PerRow | Extent::PerElement if !tiling.is_split => return None,
            Extent::PerRow | Extent::PerElement => (parts.rows, tiling.rows, tiling.segments),
        };
        let stored = self.formula.stores.iter().find(|store| store.value == id && extent != Extent::PerRow);
        let (results, dtype) = match stored.map(|store| &self.formula.tensors[store.tensor]) {
            Some(tensor) => (Place::of(tensor), tensor.operand.layout.dtype()),
            None => (Place::in_scratch(parts.row_results, [number, count]), DType::F32),
        };
        let [result_stride, term_stride] = if extent == Extent::PerColumn { [1, count] } else { [terms, 1] };
        let (parts, reduction) =
            (Place::in_scratch(start, [number, count, terms]), reduction(self.formula, id).0);
        Some(Job { reduction, parts, results, dtype, count, terms, result_stride, term_stride })
    }
}

/// How the node `id` combines, and its terms.
fn reduction(formula: &Formula, id: Id) -> (Reduction, Id) {
    let Operation::Reduce(reduction, terms) = formula.nodes[id].operation else {
        unreachable!("a sweep's reductions are reductions")
    };
    (reduction, terms)
}

fn row_stride(tensor: &Tensor) -> usize {
    tensor.operand.layout.strides()[0]
}

/// The bytes of so many f32. A size that saturates is more than any device has.
fn f32_bytes<const N: usize>(factors: [usize; N]) -> usize {
    factors.into_iter().fold(size_of::<f32>(), usize::saturating_mul)
}

/// Where a launch finds some memory.
#[derive(Clone, Copy)]
struct Place {
    home: Home,
    offset: usize,
}

impl Place {
    fn of(tensor: &Tensor) -> Self {
        Self { home: tensor.home, offset: tensor.offset }
    }

    /// As many f32 after `start` as the product of `factors`.
    fn in_scratch<const N: usize>(start: usize, factors: [usize; N]) -> Self {
        Self { home: Home::Scratch, offset: start.saturating_add(f32_bytes(factors)) }
    }

    fn address(self, args: &Args<'_>) -> u64 {
        match self.home {
            Home::Slot(slot) => args.frame.mem(slot).advance(self.offset).address(),
            Home::Scratch => args.scratch(self.offset),
        }
    }
}

/// Where in the scratch a pass keeps what `combine.cu` finishes.
#[derive(Clone, Copy)]
struct Parts {
    totals: usize,
    columns: usize,
    rows: usize,
    row_results: usize,
    end: usize,
}

impl Parts {
    fn new(pass: &Pass<'_>, tiling: &Tiling, start: usize) -> Self {
        let after = |start: usize, bytes: usize| {
            start.saturating_add(bytes.div_ceil(MAX_ALIGNMENT).saturating_mul(MAX_ALIGNMENT))
        };
        let split_reductions = if tiling.is_split { pass.row_reductions.len() } else { 0 };
        let columns = after(start, f32_bytes([pass.totals.len(), tiling.blocks()]));
        let rows =
            after(columns, f32_bytes([pass.column_reductions.len(), tiling.column_terms(), tiling.width]));
        let row_results = after(rows, f32_bytes([split_reductions, tiling.rows, tiling.segments]));
        Self {
            totals: start,
            columns,
            rows,
            row_results,
            end: after(row_results, f32_bytes([split_reductions, tiling.rows])),
        }
    }
}
