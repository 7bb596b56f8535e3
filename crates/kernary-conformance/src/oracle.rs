//! What an oracle is given, and what it answers.

use std::collections::{HashMap, HashSet};

use kernary_core::backend::{Slot, SlotKind};
use kernary_core::{DType, Fault};
use rayon::prelude::*;

use crate::approx::{Approx, exact, repeated_sum};
use crate::array::Array;
use crate::case::{Case, Setting};
use crate::spec::Spec;

/// A valid case with its data. Of a tiled tensor it holds one block.
pub(crate) struct Args<'a> {
    pub(crate) case: &'a Case,
    /// What each slot of `case.tensors` holds before the call.
    pub(crate) data: Vec<Vec<Array>>,
}

impl<'a> Args<'a> {
    pub(crate) fn generate(case: &'a Case) -> Self {
        let mut seeds = u64::from(case.seed()) << 32..;
        let mut generate = |spec: &Spec| spec.generate(seeds.next().unwrap_or_default());
        Self {
            case,
            data: case.tensors.iter().map(|(_, specs)| specs.iter().map(&mut generate).collect()).collect(),
        }
    }

    pub(crate) fn has(&self, slot: Slot) -> bool {
        self.case.specs_in(slot).is_some()
    }

    pub(crate) fn list(&self, slot: Slot) -> &[Array] {
        self.case
            .tensors
            .iter()
            .position(|(other, _)| *other == slot)
            .map_or(&[], |position| &self.data[position])
    }

    pub(crate) fn array(&self, slot: Slot) -> &Array {
        &self.list(slot)[0]
    }

    pub(crate) fn values(&self, slot: Slot) -> Vec<f64> {
        self.array(slot).values()
    }

    pub(crate) fn exact_values(&self, slot: Slot) -> Vec<Approx> {
        self.values(slot).into_iter().map(exact).collect()
    }

    pub(crate) fn integers(&self, slot: Slot) -> Vec<i64> {
        let array = self.array(slot);
        (0..array.len()).map(|index| array.integer(index)).collect()
    }

    /// The one value of an optional tensor, or the value that its absence means.
    pub(crate) fn single_or(&self, slot: Slot, absent: f64) -> f64 {
        self.list(slot).first().map_or(absent, |array| array.get(0))
    }

    /// The values of an optional tensor, or `len` times the value that its absence means.
    pub(crate) fn values_or(&self, slot: Slot, absent: f64, len: usize) -> Vec<f64> {
        self.list(slot).first().map_or_else(|| vec![absent; len], Array::values)
    }

    pub(crate) fn dtype(&self, slot: Slot) -> DType {
        self.array(slot).dtype
    }

    /// The number of rows and their width.
    pub(crate) fn rows(&self, slot: Slot) -> (usize, usize) {
        let (width, leading) = self.array(slot).shape.split_last().unwrap_or((&1, &[]));
        (leading.iter().product(), *width)
    }

    /// How many copies of its block the `index`th tensor in `slot` is made of.
    pub(crate) fn repeats(&self, slot: Slot, index: usize) -> usize {
        self.case.specs_in(slot).map_or(1, |specs| specs[index].repeats)
    }

    fn setting(&self, slot: Slot) -> Option<&Setting> {
        self.case.settings.iter().find(|(other, _)| *other == slot).map(|(_, setting)| setting)
    }

    pub(crate) fn scalar(&self, slot: Slot) -> Approx {
        match (self.setting(slot), slot.kind()) {
            (Some(&Setting::Scalar(value)), _) | (_, SlotKind::Scalar(value, _)) => Approx::constant(value),
            _ => panic!("{slot} is not a scalar"),
        }
    }

    pub(crate) fn integer(&self, slot: Slot) -> i64 {
        match (self.setting(slot), slot.kind()) {
            (Some(&Setting::Integer(value)), _) | (_, SlotKind::Integer(value)) => value,
            _ => panic!("{slot} is not an integer"),
        }
    }

    pub(crate) fn choice(&self, slot: Slot) -> &str {
        match (self.setting(slot), slot.kind()) {
            (Some(Setting::Choice(name)), _) => name,
            (_, SlotKind::Choice(names)) => names[0],
            _ => panic!("{slot} is not a choice"),
        }
    }

    pub(crate) fn flag(&self, slot: Slot) -> bool {
        self.choice(slot) == "true"
    }
}

/// What one tensor must hold after the call.
pub(crate) enum Want {
    /// Each element, before it is rounded to the tensor's dtype.
    Near(Vec<Approx>),
    Bits(Array),
    NonFinite,
}

/// An oracle's answer. A tensor that it does not mention must stay as it was.
#[derive(Default)]
pub(crate) struct Expected {
    wants: Vec<(Slot, Vec<Want>)>,
    /// For an op with one output, which is tiled: the blocks of it that differ from the rest, by number.
    pub(crate) odd_blocks: HashMap<usize, Want>,
    /// The device must report one of these, if there are any.
    pub(crate) faults: Vec<Fault>,
    /// Positions along the first dimension at which every output may hold anything.
    pub(crate) unspecified_rows: HashSet<usize>,
    /// The most scratch that a plan may ask for, in bytes.
    pub(crate) scratch_budget: Option<usize>,
}

impl Expected {
    /// Adds what the next tensor of `slot` must hold. It does no harm if the case leaves the slot unset.
    pub(crate) fn want(mut self, slot: Slot, want: Want) -> Self {
        match self.wants.iter_mut().find(|(other, _)| *other == slot) {
            Some((_, wants)) => wants.push(want),
            None => self.wants.push((slot, vec![want])),
        }
        self
    }

    pub(crate) fn near(self, slot: Slot, values: Vec<Approx>) -> Self {
        self.want(slot, Want::Near(values))
    }

    pub(crate) fn faults(self, faults: impl IntoIterator<Item = Fault>) -> Self {
        Self { faults: faults.into_iter().collect(), ..self }
    }

    pub(crate) fn of(&self, slot: Slot, index: usize) -> Option<&Want> {
        self.wants.iter().find(|(other, _)| *other == slot).and_then(|(_, wants)| wants.get(index))
    }

    /// Whether the data is good, and every result is a number with a bound.
    pub(crate) fn is_ordinary(&self) -> bool {
        let is_plain = |want: &Want| match want {
            Want::Near(values) => values.iter().all(|each| each.value.is_finite() && each.error.is_finite()),
            Want::Bits(_) => true,
            Want::NonFinite => false,
        };
        self.faults.is_empty() && self.wants.iter().flat_map(|(_, wants)| wants).all(is_plain)
    }

    pub(crate) fn specifies(&self, output: &Array, element: usize) -> bool {
        !self.unspecified_rows.contains(&(element / output.shape.iter().skip(1).product::<usize>()))
    }
}

/// Computes rows in parallel. Each gives a piece of `N` results, and the pieces are joined in order.
pub(crate) fn by_row<const N: usize>(
    rows: usize,
    row: impl Fn(usize) -> [Vec<Approx>; N] + Sync + Send,
) -> [Vec<Approx>; N] {
    let pieces: Vec<_> = (0..rows).into_par_iter().map(row).collect();
    std::array::from_fn(|result| pieces.iter().flat_map(|piece| &piece[result]).copied().collect())
}

/// The columns of a row-major matrix, one after another.
pub(crate) fn transposed<T: Copy>(matrix: &[T], rows: usize, columns: usize) -> Vec<T> {
    (0..rows * columns).map(|at| matrix[at % rows * columns + at / rows]).collect()
}

pub(crate) fn column_sums(terms: &[Approx], width: usize, repeats: usize) -> Vec<Approx> {
    let column = |column| repeated_sum(terms.iter().skip(column).step_by(width).copied(), repeats);
    (0..width).into_par_iter().map(column).collect()
}
