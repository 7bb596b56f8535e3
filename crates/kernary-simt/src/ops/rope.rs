//! Rotary position embedding.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Operand, Problem, Slot};
use kernary_core::ops::rope::*;

use super::matrix::{starts_aligned, vector_len};
use crate::{Args, Gpu, Launch, Param, Params, Recipe, Source, fields};

const THREADS: usize = 256;
/// Heads for each thread. On an H200, `rope.interleaved.fwd` takes 180 µs with 2, 190 with 4 and 185 with 8.
const RUN_HEADS: usize = 2;
/// Narrow vectors take more heads, to keep so many bytes in flight.
const RUN_BYTES: usize = 32;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let slots = &[Q, Q_OUT, Q_IN_PLACE, K, K_OUT, K_IN_PLACE, COS, SIN, INTERLEAVED, BACKWARD, LANE_TABLES];
    vec![gpu.kernel("rope/vector", &OP, slots, |_, p| choose(p))]
}

/// The queries or the keys, which may be absent.
#[derive(Clone, Copy, Default)]
struct Heads {
    /// These two are of the input and then the output.
    slots: [Option<Slot>; 2],
    strides: [[usize; 3]; 2],
    count: usize,
    copied_units: usize,
}

impl Heads {
    fn param(self, args: &Args<'_>) -> impl Param + use<> {
        let [input, out] = self.slots.map(|slot| args.address(slot));
        let [in_strides, out_strides] =
            self.strides.map(|[batch, head, position]| fields! { batch, head, position });
        fields! { input, out, in_strides, out_strides, count: self.count, copied_units: self.copied_units }
    }
}

/// The strides of the first `N` dimensions, with 0 for one of size 1, which makes a table broadcast.
fn outer_strides<const N: usize>(operand: Operand) -> [usize; N] {
    let layout = operand.layout;
    std::array::from_fn(|dim| if layout.shape()[dim] == 1 { 0 } else { layout.strides()[dim] })
}

fn is_aligned<const N: usize>(operand: Operand, len: usize) -> bool {
    starts_aligned(&operand, len)
        && outer_strides::<N>(operand).iter().all(|stride| stride.is_multiple_of(len))
}

fn choose(p: &Problem) -> Result<Recipe, Refusal> {
    for &slot in OP.slots() {
        let is_spread = |o: &&Operand| {
            !o.layout.is_empty()
                && o.layout.shape().last() > Some(&1)
                && o.layout.strides().last() != Some(&1)
        };
        if let Some(Operand { layout, .. }) = p.operands(slot).iter().find(is_spread) {
            return Err(Refusal::new(format!(
                "needs the last dimension of {slot} to be dense, got {layout}; copy it first"
            )));
        }
    }
    let operand = |slot: Slot| p.operands(slot)[0];
    let tensors = [[Q, Q_OUT, Q_IN_PLACE], [K, K_OUT, K_IN_PLACE]].map(|[input, output, both]| {
        [[input, output], [both, both]].into_iter().find(|[input, _]| p.has(*input))
    });
    let q = operand(tensors[0].expect("the op requires queries")[0]);
    let &[batches, _, positions, dim] = q.layout.shape() else { unreachable!("the op requires this rank") };
    let (pairs, by_lane) = (Arguments(p).pairs(), p.has(LANE_TABLES));

    // A vector of `width` lanes holds as many pairs as lanes, or half as many if they are neighbours.
    let (is_interleaved, passed) = (p.has(INTERLEAVED), dim - 2 * pairs);
    let pairs_in = |width: usize| if is_interleaved { width.div_ceil(2) } else { width };
    let width = vector_len(MAX_ALIGNMENT / q.layout.dtype().size(), |width| {
        let data = tensors.iter().flatten().flatten().all(|&slot| is_aligned::<3>(operand(slot), width));
        let entries = if by_lane { width } else { pairs_in(width) };
        let tables = [COS, SIN].into_iter().all(|slot| is_aligned::<2>(operand(slot), entries));
        data && tables && pairs.is_multiple_of(pairs_in(width)) && passed.is_multiple_of(width)
    });
    let heads = tensors.map(|slots| {
        slots.map_or(Heads::default(), |[input, output]| Heads {
            slots: [input, output].map(Some),
            strides: [input, output].map(|slot| outer_strides(operand(slot))),
            count: p.layout(input).shape()[1],
            copied_units: if input == output { 0 } else { passed / width },
        })
    });

    let run_heads = (RUN_BYTES / (2 * pairs_in(width) * q.layout.dtype().size())).max(RUN_HEADS);
    let [q_runs, k_runs] = heads.map(|heads| heads.count.div_ceil(run_heads));
    let turned_units = pairs / pairs_in(width);
    let units = turned_units + heads[0].copied_units.max(heads[1].copied_units);
    let threads = ((q_runs + k_runs) * units).saturating_mul(batches * positions);
    let tables = [COS, SIN].map(|slot| (slot, outer_strides(operand(slot))));
    let sizes = fields! {
        units,
        turned_units,
        q_runs,
        runs: q_runs + k_runs,
        positions,
        batches,
        pairs,
        unit_step: pairs_in(width) * (1 + usize::from(is_interleaved)),
        partner: if is_interleaved { 1 } else { pairs },
        heads_are_inner: q.layout.strides()[1] < q.layout.strides()[2],
        direction: if p.has(BACKWARD) { -1f32 } else { 1.0 },
    };
    let source = Source::portable("rope.cu")
        .dtype("T", q.layout.dtype())
        .dtype("TABLE_T", p.layout(COS).dtype())
        .number("THREADS", THREADS)
        .number("HEADS", run_heads)
        .number("PAIRS", pairs_in(width))
        .flag("BY_LANE", by_lane)
        .flag("JOINED", is_interleaved && width > 1);
    let operands = Params::of(move |args| {
        let [cos, sin] = tables.map(|(slot, [batch_stride, position_stride])| {
            fields! { data: args.address(slot), batch_stride, position_stride }
        });
        fields! { tensors: heads.map(|heads| heads.param(args)), cos, sin }
    });
    let launch = Launch::new("rope", threads.div_ceil(THREADS), THREADS);
    Ok(Recipe::default().then(source, &[launch], operands.and(move |_| sizes)))
}
