use kernary_core::DType::{Bf16, F16, F32};
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::{swiglu as forward, swiglu_backward as backward};
use rayon::prelude::*;

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, Rows, for_floats, strided_gradients};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::exact;
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, tensor};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: forward_cases, oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: backward_cases, oracle: backward_oracle };

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let (gate, up, dtype) = (args.values(GATE), args.values(UP), args.dtype(GATE));
    let y = gate.par_iter().zip(up).map(|(&gate, up)| (exact(gate).sigmoid() * gate).rounded(dtype) * up);
    Expected::default().near(Y, y.collect())
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let inputs = (args.values(GATE), args.values(UP), args.values(DY)).into_par_iter();
    let gradients = inputs.map(|(gate, up, dy)| {
        let sigma = exact(gate).sigmoid();
        (sigma * ((exact(1.0) - sigma) * gate + 1.0) * up * dy, sigma * gate * dy)
    });
    let (dgate, dup) = gradients.unzip();
    Expected::default().near(DGATE, dgate).near(DUP, dup)
}

fn cases(op: &'static OpDef, gate: Slot, others: &[Slot]) -> Vec<Case> {
    let sizes: &[(_, &[usize], _)] = &[
        (Quick, &[1], Dense),
        (Quick, &[3, 275], Dense),
        (Quick, &[2, 3, 128], Padded),
        (Quick, &[5, 7], Ragged),
        (Quick, &[2, 1024], Shifted),
        (Full, &[3, 70001], Padded),
        (Full, &[70000, 3], Ragged),
        (Full, &[130, 14336], Dense),
    ];
    let case = |data| Rows::new(0, data).case(op, gate, others);
    let sized = for_floats(sizes).map(|(_, dtype, &(tier, shape, place))| {
        case(tensor(dtype, shape).placed(place).normal(0.0, 3.0)).tier(tier)
    });
    let saturating = [(F32, 1e30), (F16, 6e4), (Bf16, 1e30)].map(|(dtype, largest)| {
        let gates = tensor(dtype, &[4, 256]).fill(Fill::Magnitudes(1.0 / largest, largest));
        case(gates)
            .map(gate, |gates| gates.with([0], -88.0).with([1], -104.0).with([2], 0.0))
            .named("saturation")
    });
    let misaligned = others.iter().map(|&slot| case(tensor(F16, &[3, 128])).map(slot, |spec| spec.offset(1)));
    let special = [
        case(tensor(F32, &[2, 0])).named("pitfall-empty"),
        case(tensor(Bf16, &[4, 128])).map(gate, |gate| gate.strides(&[256, 1])),
        case(tensor(Bf16, &[3, 4096]).tiled(PAST_2_POW_31)).named("pitfall-32-bit-offset").tier(Huge),
    ];
    let strided = strided_gradients(&case(tensor(F32, &[2, 4])), others[0]);
    sized.chain(saturating).chain(misaligned).chain(special).chain(strided).collect()
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    cases(&OP, GATE, &[UP, Y])
}

fn backward_cases() -> Vec<Case> {
    use backward::*;
    cases(&OP, GATE, &[DY, UP, DGATE, DUP])
}
