//! A problem made small, with the dtypes, options, alignments and order of strides that picked its variant.

use std::collections::BTreeMap;

use kernary_core::backend::{MAX_ALIGNMENT, Operand, Slot, SlotKind};
use kernary_core::ops::families::Grouped;
use kernary_core::ops::fp6_pack::has_block_scales;
use kernary_core::ops::{
    attention, attention_backward, cross_entropy, fp6_grouped_gemm, grouped_gemm, grouped_outer,
};
use kernary_core::{DType, Layout, Result};

use super::{Examination, Witness};
use crate::case::{Case, Setting, is_written};
use crate::spec::{Fill, Spec};

// Work is counted in elements, and in the time that an oracle takes over one.
pub(super) const LEAST_WORK: f64 = 256.0;
const USUAL_WORK: f64 = 32_768.0;
pub(super) const MOST_WORK: f64 = 262_144.0;
const OPERATIONS_FOR_AN_ELEMENT: f64 = 16.0;

/// A size or stride keeps its remainder by this, on which the width of a kernel's loads depends.
const VECTOR: usize = 16;
const LIST_LEN: usize = 3;
/// A long list may have hundreds of sizes.
const MOST_ATTEMPTS: usize = 100;

/// What stands for each of the problem's sizes. Those that are equal stay so, which keeps most calls valid.
#[derive(Clone)]
struct Scale {
    sizes: BTreeMap<usize, usize>,
    list_len: usize,
}

impl Scale {
    fn with(&self, own: usize, size: usize) -> Self {
        let mut scale = self.clone();
        scale.sizes.insert(own, size);
        scale
    }
}

struct Draft {
    scale: Scale,
    case: Case,
    variant: String,
    work: f64,
}

impl Examination<'_> {
    /// It keeps the problem's variant, unless that takes only large problems.
    pub(super) fn miniature(&self, witness: Witness<'_>) -> Result<Option<Case>> {
        if self.problem.op() != self.suite.op {
            return Ok(None);
        }
        let operands = self.suite.op.slots().iter().flat_map(|&slot| self.problem.operands(slot));
        let sizes = operands.flat_map(|operand| operand.layout.shape()).map(|&size| (size, size)).collect();
        let Some(mut draft) = self.draft(Scale { sizes, list_len: usize::MAX }) else { return Ok(None) };
        witness(&draft.case)?;
        let own = draft.variant.clone();
        draft = self.shrunk(draft, USUAL_WORK, |smaller| Ok(smaller.variant == own))?;
        draft = self.shrunk(draft, MOST_WORK, |smaller| witness(&smaller.case).map(|()| true))?;
        while let Some(larger) = self.grown(&draft) {
            draft = larger;
        }
        Ok((draft.work <= MOST_WORK).then_some(draft.case))
    }

    /// A tiny problem would show few faults, so it gains a vector in any size that leaves its variant as it is.
    fn grown(&self, draft: &Draft) -> Option<Draft> {
        let sizes = draft.scale.sizes.iter().filter(|&(_, &size)| size > 0 && draft.work < LEAST_WORK);
        let mut larger = sizes.filter_map(|(&own, &size)| self.draft(draft.scale.with(own, size + VECTOR)));
        larger.find(|it| it.variant == draft.variant && it.work > draft.work && it.work <= MOST_WORK)
    }

    /// Cuts the lists short, and then halves the largest size for as long as the kernel and `suits` allow.
    fn shrunk(
        &self,
        mut draft: Draft,
        work: f64,
        mut suits: impl FnMut(&Draft) -> Result<bool>,
    ) -> Result<Draft> {
        let mut stuck = Vec::new();
        for attempt in 0..MOST_ATTEMPTS {
            let free = draft.scale.sizes.iter().filter(|&(own, &size)| size > 3 && !stuck.contains(own));
            let largest = free.max_by_key(|&(_, size)| size).filter(|_| draft.work > work);
            let Some((&own, &size)) = largest else { break };
            let with = |size| draft.scale.with(own, size);
            let half =
                if size < 2 * VECTOR { size / 2 + 1 } else { size / (2 * VECTOR) * VECTOR + size % VECTOR };
            let scales = match attempt {
                0 => vec![Scale { list_len: LIST_LEN, ..draft.scale.clone() }],
                _ => vec![with(half), with(size / 2)],
            };
            let mut found = None;
            for smaller in scales.into_iter().filter_map(|scale| self.draft(scale)) {
                if suits(&smaller)? {
                    found = Some(smaller);
                    break;
                }
            }
            match found {
                Some(smaller) => draft = smaller,
                None => stuck.extend((attempt > 0).then_some(own)),
            }
        }
        Ok(draft)
    }

    /// `None` unless it is a valid call that the kernel takes.
    fn draft(&self, scale: Scale) -> Option<Draft> {
        let mut case = Case::new(self.suite.op);
        for &slot in self.suite.op.slots().iter().filter(|slot| self.problem.has(**slot)) {
            case = match slot.kind() {
                SlotKind::Choice(names) => case.choice(slot, names[self.problem.integer(slot) as usize]),
                SlotKind::Integer(_) => case.integer(slot, self.problem.integer(slot)),
                SlotKind::Scalar(default, _) => case.scalar(slot, self.scalar(slot, default)?),
                _ => {
                    let operands = self.problem.operands(slot).iter().take(scale.list_len);
                    case.list(
                        slot,
                        operands
                            .map(|&operand| self.spec(slot, operand, &scale))
                            .collect::<Option<Vec<_>>>()?,
                    )
                }
            };
        }
        let (variant, cost) = (self.variant(&case)?, case.described(self.target).ok()?.problem().cost());
        let elements =
            |spec: &Spec| spec.layout.len().max(spec.layout.span_bytes() / spec.layout.dtype().size()) as f64;
        let work = case.specs().map(|(.., spec)| elements(spec)).sum::<f64>()
            + cost.operations / OPERATIONS_FOR_AN_ELEMENT;
        Some(Draft { scale, case: with_wide_ranges(with_even_groups(case)), variant, work })
    }

    /// A problem does not hold its scalars' values, so they come from a written case, like the data.
    fn scalar(&self, slot: Slot, default: f64) -> Option<f64> {
        self.written.iter().flat_map(|case| &case.settings).find_map(|(set, setting)| match *setting {
            Setting::Scalar(value) if *set == slot && value != default => Some(value),
            _ => None,
        })
    }

    fn spec(&self, slot: Slot, Operand { layout, alignment, .. }: Operand, scale: &Scale) -> Option<Spec> {
        let shape = Vec::from_iter(layout.shape().iter().map(|size| scale.sizes[size]));
        let dtype = layout.dtype();
        let mut written = self.written.iter().filter_map(|case| case.specs_in(slot)?.first());
        let fill = if DType::INDICES.contains(&dtype) && !is_written(slot) {
            let mut logits = [cross_entropy::LOGITS, cross_entropy::LOGITS_IN_PLACE]
                .into_iter()
                .filter(|_| slot == cross_entropy::LABELS);
            let classes =
                logits.find_map(|slot| scale.sizes.get(self.problem.optional(slot)?.shape().last()?));
            // The least size is in range of whatever else they index.
            let end = classes.or(scale.sizes.values().filter(|&&size| size > 1).min());
            Some(Fill::Uniform(0.0, end.map_or(1.0, |&end| end as f64)))
        } else {
            let is_alike =
                |spec: &&Spec| DType::FLOATS.contains(&spec.layout.dtype()) == DType::FLOATS.contains(&dtype);
            let fills = written.clone().filter(is_alike).filter_map(|spec| spec.fill.clone());
            fills.into_iter().find(|fill| !matches!(fill, Fill::Poison))
        };
        let mut spec = match layout.packing() {
            None => Spec::from(Layout::strided(dtype, &shape, &strides(layout, &shape)).ok()?),
            Some(_) => Spec::from(Layout::new(dtype, &shape).ok()?).packed(),
        };
        if has_block_scales(layout) {
            spec = spec.packed_with(written.find_map(|spec| spec.block_scales.clone())?);
        }
        spec.fill = fill;
        Some(spec.offset(alignment % MAX_ALIGNMENT / dtype.size()))
    }
}

/// Strides for `shape` in the order of `layout`'s, with a gap wherever that has one.
fn strides(layout: Layout, shape: &[usize]) -> Vec<usize> {
    let mut axes = Vec::from_iter((0..shape.len()).rev());
    axes.sort_by_key(|&axis| layout.strides()[axis]);
    let (mut strides, mut old_span, mut span) = (vec![0; shape.len()], 1, 1);
    for axis in axes.into_iter().filter(|&axis| layout.strides()[axis] > 0) {
        let (old, size) = (layout.strides()[axis], layout.shape()[axis]);
        let gap = VECTOR - (span + VECTOR - old % VECTOR) % VECTOR;
        strides[axis] = if old > old_span { span + gap } else { span };
        if size > 1 {
            (old_span, span) = (old.saturating_mul(size), strides[axis].saturating_mul(shape[axis]));
        }
    }
    strides
}

/// Random ends would leave most rows of a grouped product in no group.
fn with_even_groups(case: Case) -> Case {
    let rows_of =
        |slots: &[Slot]| slots.iter().find_map(|&slot| Some(case.specs_in(slot)?[0].layout.shape()[0]));
    let rows = match case.op {
        op if *op == grouped_gemm::OP => rows_of(&[grouped_gemm::C]),
        op if *op == fp6_grouped_gemm::OP => rows_of(&[fp6_grouped_gemm::C]),
        op if *op == grouped_outer::OP => rows_of(&[grouped_outer::A_ROWS, grouped_outer::A]),
        _ => None,
    };
    let Some(rows) = rows else { return case };
    let ends = Grouped::of(case.op).ends;
    case.map(ends, |spec| {
        let groups = spec.layout.len().max(1);
        spec.values(&Vec::from_iter(
            (1..=groups.min(MOST_WORK as usize))
                .map(|group| (rows as f64 * group as f64 / groups as f64).floor()),
        ))
    })
}

/// Random ranges would hide nearly every key.
fn with_wide_ranges(case: Case) -> Case {
    let slots = [attention::KEY_RANGES, attention_backward::KEY_RANGES];
    slots.into_iter().fold(case, |case, slot| case.map(slot, |spec| spec.values(&[1.0, i32::MAX.into()])))
}
