//! Casts to and from FP8.

use kernary_core::DType::{self, Bf16, E4m3, E5m2, F16, F32};
use kernary_core::backend::Slot;
use kernary_core::ops::{
    Activation, fp8_dequantize, fp8_quantize, gated_activation_fp8, gated_activation_fp8_backward,
};

use super::gates::activate;
use super::shapes::{PAST_2_POW_31, pick, sweep};
use super::{OpSuite, by_rule};
use crate::Tier::{self, Full, Huge, Quick};
use crate::approx::{Approx, exact};
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::Place::{self, Dense, Padded, Ragged};
use crate::spec::{Fill, Spec, tensor};

pub(super) static QUANTIZE: OpSuite = {
    use fp8_quantize::*;
    let oracle = |args: &Args<'_>| {
        let matrix = |(index, x): (usize, &crate::array::Array)| {
            (x.values().into_iter().map(exact).collect(), [x.shape[0], x.shape[1], args.repeats(X, index)])
        };
        let matrices = Vec::from_iter(args.list(X).iter().enumerate().map(matrix));
        quantized(args, Expected::default(), SCALE, &matrices, |_| [Some(CODES), Some(TRANSPOSED)])
    };
    OpSuite { op: &OP, cases: quantize_cases, oracle }
};
pub(super) static DEQUANTIZE: OpSuite = {
    use fp8_dequantize::*;
    let oracle = |args: &Args<'_>| {
        let scaled =
            |code| if args.has(SCALE) { exact(code) * args.single_or(SCALE, 1.0) } else { exact(code) };
        Expected::default().near(Y, args.values(CODES).into_iter().map(scaled).collect())
    };
    let cases = || {
        let every_code = [(E4m3, F16), (E5m2, Bf16)].map(|(format, dtype)| {
            let codes = tensor(format, &[4, 1024]).fill(Fill::Bits);
            Case::new(&OP).tensor(CODES, codes).tensor(Y, tensor(dtype, &[4, 1024])).named("every-code")
        });
        by_rule::with_huge_case(&OP).into_iter().chain(every_code).collect()
    };
    OpSuite { op: &OP, cases, oracle }
};
pub(super) static GATE: OpSuite = {
    use gated_activation_fp8::*;
    let oracle = |args: &Args<'_>| {
        let y = gate_results(args, [GATE, UP, ACTIVATION], |[value, _], up, _| value * up);
        quantized(args, Expected::default(), Y_SCALE, &[y], |_| [Some(Y), None])
    };
    OpSuite { op: &OP, cases: || gate_cases(false), oracle }
};
pub(super) static GATE_BACKWARD: OpSuite = {
    use gated_activation_fp8_backward::*;
    let oracle = |args: &Args<'_>| {
        let (dy, slots) = (args.values(DY), [GATE, UP, ACTIVATION]);
        let dgate = gate_results(args, slots, |[_, slope], up, at| slope * up * dy[at]);
        let dup = args.has(UP).then(|| gate_results(args, slots, |[value, _], _, at| value * dy[at]));
        let gradients = Vec::from_iter([dgate].into_iter().chain(dup));
        let outputs = |index: usize| [[DGATE, DGATE_TRANSPOSED], [DUP, DUP_TRANSPOSED]][index].map(Some);
        let expected = quantized(args, Expected::default(), GRADIENT_SCALE, &gradients, outputs);
        let y = gate_results(args, slots, |[value, _], up, _| value * up);
        quantized(args, expected, Y_SCALE, &[y], |_| [None, Some(Y_TRANSPOSED)])
    };
    OpSuite { op: &OP, cases: || gate_cases(true), oracle }
};

/// Its values, and its rows, width and repeats.
type Matrix = (Vec<Approx>, [usize; 3]);

/// `result` is given the activation and its slope, `up`, and the element's position.
fn gate_results(
    args: &Args<'_>,
    [gate, up, activation]: [Slot; 3],
    result: impl Fn([Approx; 2], f64, usize) -> Approx,
) -> Matrix {
    let ((rows, width), gates) = (args.rows(gate), args.exact_values(gate));
    let ups = args.values_or(up, 1.0, gates.len());
    let element = |at: usize| {
        result(activate(args.choice(activation), gates[at]), ups[at], at).rounded(args.dtype(gate))
    };
    ((0..gates.len()).map(element).collect(), [rows, width, args.repeats(gate, 0)])
}

/// `outputs` names the slots for the codes of each matrix, as it lies and transposed.
fn quantized(
    args: &Args<'_>,
    mut expected: Expected,
    scale_slot: Slot,
    matrices: &[Matrix],
    outputs: impl Fn(usize) -> [Option<Slot>; 2],
) -> Expected {
    let Some(first) = outputs(0).into_iter().flatten().find(|&slot| args.has(slot)) else { return expected };
    let (largest, headroom) = if args.dtype(first) == E4m3 { (448.0, 4.0) } else { (57344.0, 64.0) };
    let (mut scale, mut is_finite) = (2f64.powi(-60), true);
    for (values, [rows, width, repeats]) in matrices {
        let sampled = Vec::from_iter((255..rows * repeats).step_by(256).take(*rows).map(|row| row % rows));
        for (at, element) in values.iter().enumerate() {
            is_finite &= element.value.is_finite();
            let reach = element.value.abs() * if sampled.contains(&(at / width)) { headroom } else { 1.0 };
            while is_finite && reach > scale * largest {
                scale *= 2.0;
            }
        }
    }
    let scale = if is_finite { scale } else { f64::NAN };
    for (index, (values, [rows, width, _])) in matrices.iter().enumerate() {
        let code = |at: usize| Approx { value: values[at].value / scale, error: values[at].error / scale };
        let ([plain, transposed], padded) = (outputs(index), rows.next_multiple_of(16));
        let turned =
            |at| if at % padded < *rows { code(at % padded * width + at / padded) } else { exact(0.0) };
        if let Some(slot) = plain {
            expected = expected.near(slot, (0..values.len()).map(code).collect());
        }
        if let Some(slot) = transposed {
            expected = expected.near(slot, (0..width * padded).map(turned).collect());
        }
    }
    expected.near(scale_slot, vec![exact(scale)])
}

/// Matrices of `shapes`, each placed by `place`. The bits of `outputs` are for the codes and the transposed ones.
pub(crate) fn quantize_case(
    [dtype, format]: [DType; 2],
    shapes: &[[usize; 2]],
    outputs: usize,
    place: impl Fn(DType, &[usize]) -> Spec,
) -> Case {
    use fp8_quantize::*;
    let each = |dtype, shape: fn([usize; 2]) -> [usize; 2]| {
        Vec::from_iter(shapes.iter().map(|&it| place(dtype, &shape(it))))
    };
    let case = Case::new(&OP).list(X, each(dtype, |shape| shape)).tensor(SCALE, tensor(F32, &[]));
    let case = case.when(outputs & 1 == 1, |case| case.list(CODES, each(format, |shape| shape)));
    case.when(outputs & 2 == 2, |case| case.list(TRANSPOSED, each(format, turned)))
}

fn turned([rows, width]: [usize; 2]) -> [usize; 2] {
    [width, rows.next_multiple_of(16)]
}

fn placed(place: Place) -> impl Fn(DType, &[usize]) -> Spec {
    move |dtype, shape| tensor(dtype, shape).placed(place)
}

fn quantize_cases() -> Vec<Case> {
    use fp8_quantize::*;
    type Shapes = &'static [[usize; 2]];
    let sizes: &[(Tier, (Shapes, Place))] = &[
        (Quick, (&[[261, 24]], Dense)),
        (Quick, (&[[19, 136], [0, 8], [3, 16]], Padded)),
        (Quick, (&[[5, 35]], Ragged)),
        (Full, (&[[1031, 776]], Dense)),
        (Full, (&[[512, 128]; 5], Dense)),
        (Full, (&[[70_000, 8]], Padded)),
    ];
    let sized = sweep(sizes).map(|(turn, dtype, tier, &(shapes, place))| {
        quantize_case([dtype, pick(turn, DType::FP8)], shapes, pick(turn, &[3, 3, 3, 1, 2]), placed(place))
            .tier(tier)
    });
    // Row 255 is sampled, and row 0 is not.
    let special = |name, format, change: &dyn Fn(Spec) -> Spec| {
        quantize_case([F32, format], &[[256, 8]], 3, placed(Dense)).map(X, change).named(name)
    };
    let ties = Vec::from_iter((0..2048).map(|at| f64::from(at % 64 - 32) / 16.0 * 2f64.powi(at / 64 - 20)));
    let special = DType::FP8.iter().flat_map(|&format| {
        [
            special("outlier", format, &|x| x.with([3], -1e4)),
            special("ties", format, &|x| x.values(&ties).with(2040..2048, 0.0)),
            special("largest-code", format, &|x| x.with([3], 7.0 * 4096.0)),
            special("largest-float", format, &|x| x.with([2047], f32::MAX.into())).tier(Full),
            special("tiny", format, &|x| x.normal(0.0, 1e-20)).tier(Full),
            special("not-finite", format, &|x| {
                x.with([9], if format == E4m3 { f64::NAN } else { f64::INFINITY })
            }),
        ]
    });
    let empty = quantize_case([F16, E4m3], &[[0, 8]], 3, placed(Dense)).named("pitfall-empty");
    let huge = quantize_case([Bf16, E4m3], &[[3, 4096]], 1, placed(Dense)).tiled(&[X, CODES], PAST_2_POW_31);
    sized.chain(special).chain([empty, huge.named("pitfall-32-bit-offset").tier(Huge)]).collect()
}

/// The bits of `wanted` are for `up`, the transposed gradients and the transposed result.
pub(crate) fn gate_case(
    is_backward: bool,
    [dtype, format]: [DType; 2],
    shape: [usize; 2],
    wanted: usize,
    place: impl Fn(DType, &[usize]) -> Spec,
) -> Case {
    let (data, codes, transposed) = ((dtype, &shape[..]), (format, &shape[..]), (format, &turned(shape)[..]));
    let (single, result) = ((F32, &[][..]), (E4m3, transposed.1));
    let (op, tensors) = if is_backward {
        use gated_activation_fp8_backward::*;
        let always = [(GATE, 0, data), (DY, 0, data), (DGATE, 0, codes), (GRADIENT_SCALE, 0, single)];
        let turned =
            [(DGATE_TRANSPOSED, 2, transposed), (DUP_TRANSPOSED, 3, transposed), (Y_TRANSPOSED, 4, result)];
        (&OP, [&always[..], &[(UP, 1, data), (DUP, 1, codes), (Y_SCALE, 4, single)], &turned].concat())
    } else {
        use gated_activation_fp8::*;
        (&OP, vec![(GATE, 0, data), (Y, 0, codes), (Y_SCALE, 0, single), (UP, 1, data)])
    };
    let set = tensors.into_iter().filter(|&(_, bits, _)| wanted & bits == bits);
    set.fold(Case::new(op), |case, (slot, _, (dtype, shape))| case.tensor(slot, place(dtype, shape)))
}

pub(crate) fn activation_slot(is_backward: bool) -> Slot {
    if is_backward { gated_activation_fp8_backward::ACTIVATION } else { gated_activation_fp8::ACTIVATION }
}

fn gate_cases(is_backward: bool) -> Vec<Case> {
    let sizes = [
        (Quick, ([261, 24], Dense)),
        (Quick, ([19, 136], Padded)),
        (Quick, ([5, 35], Ragged)),
        (Full, ([1031, 776], Padded)),
    ];
    let sized = sweep(&sizes).map(|(turn, dtype, tier, &(shape, place))| {
        let (format, wanted) =
            (pick(turn + usize::from(is_backward), DType::FP8), pick(turn, &[7, 6, 7, 1, 3]));
        let case = gate_case(is_backward, [dtype, format], shape, wanted, placed(place));
        case.choice(activation_slot(is_backward), pick(turn, Activation::NAMES)).tier(tier)
    });
    let usual = |shape, wanted| gate_case(is_backward, [Bf16, E5m2], shape, wanted, placed(Dense));
    let outlier = usual([256, 8], 7);
    let gate = outlier.op.slots()[0];
    let huge = usual([3, 4096], 0);
    let matrices = Vec::from_iter(huge.specs().filter(|it| it.2.layout.len() > 1).map(|it| it.0));
    let special = [
        outlier.map(gate, |gate| gate.with([3], 3e4)).named("outlier"),
        usual([0, 8], 7).named("pitfall-empty"),
        huge.tiled(&matrices, PAST_2_POW_31).named("pitfall-32-bit-offset").tier(Huge),
    ];
    sized.chain(special).collect()
}
