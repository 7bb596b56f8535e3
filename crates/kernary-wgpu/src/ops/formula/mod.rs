//! Any formula. Each of its passes becomes a generated shader in which a team holds a stripe of a row.
//!
//! A team that cannot finish a reduction leaves its part in scratch, for the kernels of [`super::sums`].

mod body;
mod expression;
mod pass;
mod tiling;

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::formula::lowering::{Formula, Store};

use self::pass::Pass;
use self::tiling::Stage;
use crate::recipe::{Gpu, Recipe};

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let gpu = gpu.clone();
    KernelDef::formulas("formula", move |_, p, formula| gpu.choose(p, |recipe| choose(p, recipe, &formula)))
}

fn choose(p: &Problem, recipe: &mut Recipe, formula: &Formula) -> Result<(), Refusal> {
    let passes = formula.passes(p)?;
    // Tensors between passes count their offsets from the start of the scratch.
    recipe.scratch(1, passes.scratch_bytes / size_of::<f32>());
    passes.passes.iter().try_for_each(|pass| push_stores(recipe, pass, &pass.stores))
}

/// Stores that together need too many bindings are made one after the other.
fn push_stores(recipe: &mut Recipe, formula: &Formula, stores: &[Store]) -> Result<(), Refusal> {
    let pass = Pass::new(formula, stores, &recipe.capabilities)?;
    let stages = Vec::from_iter(pass.stages().map(|sweeps| Stage::new(&pass, sweeps)));
    if stores.len() > 1 && stages.iter().any(|stage| stage.bindings() > recipe.capabilities.storage_buffers) {
        return stores
            .chunks(stores.len().div_ceil(2))
            .try_for_each(|half| push_stores(recipe, formula, half));
    }
    let reduced = recipe.scratch(pass.formula.rows, pass.staged_reductions.len());
    stages.iter().try_for_each(|stage| stage.push(recipe, reduced))
}
