//! A small problem for each kernel, with what this backend assumes of it. Later ones use the kernels of earlier ones.

use std::f64::consts::{E, SQRT_2};

use kernary_core::DType::{self, Bf16, F16, F32, I32, U8};
use kernary_core::Layout;

use super::{Data, Probe};
use crate::graph::{Elem, Float, Int, Mask, Raw, fused};

const X: [f64; 6] = [1.0, -2.0, 0.5, 3.0, 0.25, -1.0];
const DY: [f64; 6] = [0.5, 1.0, -1.0, 2.0, -0.5, 0.25];
const EPS: f32 = 0.25;
const INFINITY: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

pub(super) fn all() -> Vec<Probe> {
    [moves(), casts(), integers(), masks(), floats(), layers()].into_iter().flatten().collect()
}

fn data(dtype: DType, shape: &[usize], values: &[f64]) -> Data {
    Data { layout: Layout::new(dtype, shape).unwrap(), values: values.into() }
}

fn vector(dtype: DType, values: &[f64]) -> Data {
    data(dtype, &[values.len()], values)
}

fn ints(values: &[i32]) -> Data {
    vector(I32, &Vec::from_iter(values.iter().map(|&value| value.into())))
}

fn matrix(dtype: DType, values: [f64; 6]) -> Data {
    data(dtype, &[2, 3], &values)
}

fn exact<const N: usize>(
    guid: impl Into<String>,
    inputs: [Data; N],
    formula: impl for<'g> Fn([Raw<'g>; N]) -> Raw<'g> + 'static,
    expected: Data,
) -> Probe {
    let formula: super::Formula = Box::new(move |inputs| formula(std::array::from_fn(|at| inputs[at])));
    Probe { guid: guid.into(), inputs: inputs.into(), formula, expected, tolerance: 0.0 }
}

/// A probe in f32, whose results may be off by a few roundings.
fn near<const N: usize>(
    guid: &str,
    inputs: [Data; N],
    formula: impl for<'g> Fn([Float<'g>; N]) -> Float<'g> + 'static,
    expected: &[f64],
) -> Probe {
    let probe =
        exact(guid, inputs, move |inputs| formula(inputs.map(Raw::float)).raw(), vector(F32, expected));
    Probe { tolerance: 2e-6, ..probe }
}

fn moves() -> Vec<Probe> {
    let mut probes = Vec::new();
    for dtype in [F32, I32, Bf16, F16, U8] {
        let (x, of) = (|| matrix(dtype, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), |values| vector(dtype, values));
        let corners =
            |values| Data { layout: Layout::strided(dtype, &[2, 2], &[3, 2]).unwrap(), ..of(values) };
        probes.extend([
            exact("identity", [x()], |[x]| x, x()),
            exact("reshape", [x()], |[x]| x.reshape(&[3, 2]), x()),
            exact("broadcast", [of(&[7.0])], |[x]| x.broadcast(&[2]), of(&[7.0, 7.0])),
            exact("slice_axis", [x()], |[x]| x.slice(1, 1..3), of(&[2.0, 3.0, 5.0, 6.0])),
            exact(
                "strided_view",
                [corners(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])],
                |[x]| x,
                of(&[1.0, 3.0, 4.0, 6.0]),
            ),
            exact(
                "strided_insert",
                [of(&[1.0, 3.0, 4.0, 6.0])],
                |[x]| x,
                corners(&[1.0, 0.0, 3.0, 4.0, 0.0, 6.0]),
            ),
        ]);
        if dtype != U8 {
            let (guid, rows) = (format!("gather_fwd_{dtype}"), of(&[4.0, 5.0, 6.0, 1.0, 2.0, 3.0]));
            probes.push(exact(guid, [x(), ints(&[1, 0])], |[x, at]| x.gather(at.int()), rows));
        }
    }
    let pairs = [ints(&[1, 2]), ints(&[3, 4])];
    probes.extend([
        exact("concat", pairs, |[a, b]| Raw::concat(1, &[a.column(), b.column()]), ints(&[1, 3, 2, 4])),
        exact(
            "constant_i32",
            [ints(&[0])],
            |[x]| x.graph().constant(i32::MIN + 1).raw(),
            ints(&[i32::MIN + 1]),
        ),
        near("constant_f32", [vector(F32, &[0.0])], |[x]| x.graph().filled(f32::NAN, &[2]), &[NAN; 2]),
        exact("range_i32", [ints(&[0])], |[x]| x.graph().range(3).raw(), ints(&[0, 1, 2])),
        exact("reinterpret_cast", [vector(F32, &[-0.0])], |[x]| x.float().to_bits().raw(), ints(&[i32::MIN])),
    ]);
    probes
}

fn casts() -> Vec<Probe> {
    let cast = |from, given: &[f64], to, expected: &[f64]| {
        let guid = format!("cast_{from}_to_{to}");
        exact(guid, [vector(from, given)], move |[x]| x.cast(Elem::of(to)), vector(to, expected))
    };
    let mut probes = vec![
        cast(F32, &[257.0, 259.0, NAN], Bf16, &[256.0, 260.0, NAN]),
        cast(F32, &[2049.0, 2051.0, 65520.0], F16, &[2048.0, 2052.0, INFINITY]),
        cast(F32, &[0.5, 1.5, 2.75], I32, &[0.0, 2.0, 3.0]),
        // The compiler must not take a cast and its inverse for nothing.
        near("cast_bf16_to_f32", [vector(F32, &[257.0])], |[x]| x.rounded(Elem::Bf16), &[256.0]),
    ];
    let subnormal = [(Bf16, 0.5f64.powi(133)), (F16, 0.5f64.powi(24))];
    let subnormal =
        subnormal.into_iter().flat_map(|(dtype, least)| [(dtype, F32, least), (F32, dtype, least)]);
    let kept = [(Bf16, F32, -1.5), (I32, F32, -3.0), (U8, I32, 255.0), (I32, U8, 255.0)]
        .into_iter()
        .chain(subnormal);
    probes.extend(kept.map(|(from, to, value)| cast(from, &[value], to, &[value])));
    probes
}

fn integers() -> Vec<Probe> {
    // Nothing overflows, but an f32 would not hold the results.
    const LEFT: [i32; 3] = [0x3ff_ffff, 0x123_4567, -7];
    const RIGHT: [i32; 3] = [3, 5, 1];
    type Formula = for<'g> fn(Int<'g>, Int<'g>) -> Int<'g>;
    let binary = |name, formula: Formula, on_host: fn(i32, i32) -> i32| {
        let expected = ints(&Vec::from_iter(LEFT.iter().flat_map(|&a| RIGHT.map(|b| on_host(a, b)))));
        let (guid, inputs) = (format!("{name}_fwd_i32"), [ints(&LEFT), ints(&RIGHT)]);
        exact(guid, inputs, move |[a, b]| formula(a.int().column(), b.int()).raw(), expected)
    };
    let odd = || data(I32, &[2, 2], &[16_777_217.0, 2.0, -5.0, -3.0]);
    vec![
        binary("add", |a, b| a + b, |a, b| a + b),
        binary("sub", |a, b| a - b, |a, b| a - b),
        binary("mult", |a, b| a * b, |a, b| a * b),
        binary("bitwise_and", |a, b| a & b, |a, b| a & b),
        binary("bitwise_or", |a, b| a | b, |a, b| a | b),
        binary("bitwise_xor", |a, b| a ^ b, |a, b| a ^ b),
        binary("bitshift", |a, b| a << b, |a, b| a << b),
        // Fields go to the top of a word as signed numbers, and come back from it.
        exact("bitshift_fwd_i32", [ints(&[-8, 7])], |[x]| (x.int() << 28).raw(), ints(&[i32::MIN, 7 << 28])),
        exact("bitshift_fwd_i32", [ints(&[i32::MIN, -1])], |[x]| x.int().field(28, 4).raw(), ints(&[8, 15])),
        exact(
            "mult_fwd_i32",
            [ints(&[0xffff]), ints(&[-0x8000, 0x7fff])],
            |[a, b]| (a.int() * b.int()).raw(),
            ints(&[0xffff * -0x8000, 0xffff * 0x7fff]),
        ),
        binary("bitshift", |a, b| (a >> b) & 15, |a, b| (a >> b) & 15),
        exact(
            "reduce_sum_multi_dim_fwd_i32",
            [odd()],
            |[x]| x.int().sum(&[1]).raw(),
            ints(&[16_777_219, -8]),
        ),
        exact(
            "reduce_max_multi_dim_fwd_i32",
            [odd()],
            |[x]| x.int().max(&[1]).raw(),
            ints(&[16_777_217, -3]),
        ),
    ]
}

fn masks() -> Vec<Probe> {
    let mask = |guid, given: Data, formula: for<'g> fn(Raw<'g>) -> Mask<'g>, expected: [i32; 3]| {
        exact(guid, [given], move |[x]| formula(x).int().raw(), ints(&expected))
    };
    let (whole, real) = (|| ints(&[-1, 0, 1]), || vector(F32, &[-INFINITY, -0.0, NAN]));
    let mut probes = vec![
        mask("cast_i8_to_i32", whole(), |x| !x.int().equals(0), [1, 0, 1]),
        mask("equal_fwd_i32", whole(), |x| x.int().equals(0), [0, 1, 0]),
        mask("less_fwd_i32", whole(), |x| x.int().less(0), [1, 0, 0]),
        mask("less_equal_fwd_i32", whole(), |x| x.int().less_or_equal(0), [1, 1, 0]),
        mask("equal_fwd_f32", real(), |x| x.float().equals(0.0), [0, 1, 0]),
        mask("less_equal_fwd_f32", real(), |x| x.float().less_or_equal(0.0), [1, 1, 0]),
        mask("less_fwd_f32", real(), |x| x.float().less(0.0), [1, 0, 0]),
        mask("bitwise_and_fwd_i8", whole(), |x| x.int().less(1) & x.int().greater(-1), [0, 1, 0]),
        mask("bitwise_or_fwd_i8", whole(), |x| x.int().less(0) | x.int().greater(0), [1, 0, 1]),
    ];
    probes.extend([F32, I32, Bf16, F16].map(|dtype| {
        let inputs = [
            ints(&[0, 1]),
            vector(dtype, &[2.0, 3.0]),
            vector(dtype, &[if dtype == I32 { 9.0 } else { NAN }]),
        ];
        let expected = vector(dtype, &[2.0, 3.0, inputs[2].values[0], inputs[2].values[0]]);
        exact(
            format!("where_fwd_{dtype}"),
            inputs,
            |[at, a, b]| at.int().column().equals(0).select(a, b),
            expected,
        )
    }));
    probes
}

fn floats() -> Vec<Probe> {
    let unary = |name, formula: for<'g> fn(Float<'g>) -> Float<'g>, on_host: fn(f64) -> f64| {
        let given = [0.25, 3.0, 0.0, -1.0, -INFINITY];
        near(&format!("{name}_fwd_f32"), [vector(F32, &given)], move |[x]| formula(x), &given.map(on_host))
    };
    let (x, both) = (|| [matrix(F32, X)], || [matrix(F32, X), matrix(F32, DY)]);
    let paired =
        |on_host: fn(f64, f64) -> f64| Vec::from_iter(X.into_iter().zip(DY).map(|(a, b)| on_host(a, b)));
    let mut probes = vec![
        near("add_fwd_f32", both(), |[a, b]| a + b, &paired(|a, b| a + b)),
        near("sub_fwd_f32", both(), |[a, b]| a - b, &paired(|a, b| a - b)),
        near("mult_fwd_f32", both(), |[a, b]| a * b, &paired(|a, b| a * b)),
        near("div_fwd_f32", both(), |[a, b]| a / b, &paired(|a, b| a / b)),
        rounds_correctly("div_precise_f32", |a, b| a.div_precise(b)),
        unary("abs", |x| x.abs(), f64::abs),
        unary("sqrt", |x| x.sqrt(), f64::sqrt),
        unary("rsqrt", |x| x.rsqrt(), |x| x.sqrt().recip()),
        unary("exp", |x| x.exp(), f64::exp),
        unary("expm1", |x| x.expm1(), f64::exp_m1),
        // Bias corrections need the digits that `exp(x) − 1` would lose.
        near("expm1_fwd_f32", [vector(F32, &[-1e-6, -1e-3])], |[x]| x.expm1() / x, &[0.9999995, 0.9995002]),
        unary("log", |x| x.log(), f64::ln),
        unary("tanh", |x| x.tanh(), f64::tanh),
        near("reduce_sum_multi_dim_fwd_f32", x(), |[x]| x.sum(&[0]), &[4.0, -1.75, -0.5]),
        near("reduce_max_multi_dim_fwd_f32", x(), |[x]| x.max(&[1]), &[1.0, 3.0]),
    ];
    for dtype in DType::FLOATS.iter().copied() {
        // Only an f32 holds the first sum.
        let inputs =
            || [data(dtype, &[2, 2], &[4096.0, 1.0, 2.0, 3.0]), data(dtype, &[2, 2], &[4.0, 0.0, 1.0, 2.0])];
        let product = |transposed, expected| {
            exact(
                "gemm",
                inputs(),
                move |[a, b]| Float::product(a, b, transposed).raw(),
                vector(F32, expected),
            )
        };
        probes.push(product([false, false], &[16385.0, 2.0, 11.0, 6.0]));
        probes.push(product([true, false], &[16386.0, 4.0, 7.0, 6.0]));
        probes.push(product([false, true], &[16384.0, 4098.0, 8.0, 8.0]));
    }
    probes
}

/// FP6 codes are specified by the correctly rounded quotient of two significands. A product with the reciprocal, even
/// the nearest, misses about a quarter of these.
pub(super) fn rounds_correctly(guid: &str, divide: for<'g> fn(Float<'g>, Float<'g>) -> Float<'g>) -> Probe {
    let spread = |step: f64| (0..16).map(move |at| 1.0 + (f64::from(at) * step).fract() as f32);
    let (above, below) = (spread(SQRT_2), spread(E).chain([28.0, 7.5]));
    let quotients = above.clone().flat_map(|a| below.clone().map(move |b| f64::from(a / b)));
    let expected = vector(F32, &Vec::from_iter(quotients));
    let inputs =
        [above.map(f64::from).collect(), below.map(f64::from).collect()].map(|x: Vec<_>| vector(F32, &x));
    exact(guid, inputs, move |[a, b]| divide(a.float().column(), b.float()).raw(), expected)
}

/// Every axis has its own length, and every token its own angles, so that no other layout gives this answer.
fn rotation(tables: usize) -> Probe {
    const SHAPE: [usize; 4] = [2, 3, 4, 6];
    let [_, heads, seq, width] = SHAPE;
    let (pairs, x) =
        (width / 2, Vec::from_iter((0..SHAPE.iter().product()).map(|at| at as f64 / 64.0 - 1.0)));
    let table = |f: fn(f64) -> f64| Vec::from_iter((0..tables * seq * pairs).map(|at| f(at as f64)));
    let (cos, sin) = (table(f64::cos), table(f64::sin));
    let turned = |at: usize| {
        let (token, lane) = (at / width, at % width);
        let angle = (token / (heads * seq) % tables * seq + token % seq) * pairs + lane % pairs;
        x[at] * cos[angle] + sin[angle] * if lane < pairs { -x[at + pairs] } else { x[at - pairs] }
    };
    let angles = |table| data(F32, &[tables, 1, seq, pairs], table);
    near(
        "rotary_pos_embedding_fwd_f32",
        [data(F32, &SHAPE, &x), angles(&cos), angles(&sin)],
        |[x, cos, sin]| fused::rotate_halves(x, cos, sin),
        &Vec::from_iter((0..x.len()).map(turned)),
    )
}

fn joined<const N: usize>(results: [Float<'_>; N]) -> Float<'_> {
    Float::concat(0, &results.map(Float::flat))
}

/// The answers are the ops' formulas, evaluated in f64.
fn layers() -> Vec<Probe> {
    let (x, dy) = (|| matrix(F32, X), || matrix(F32, DY));
    let (weight, per_row) = (|| vector(F32, &[2.0, -1.0, 0.5]), |values| data(F32, &[2, 1], values));
    vec![
        near(
            "rms_norm_ex_fwd_f32",
            [x(), weight()],
            |[x, gain]| fused::rms_norm(x, gain, EPS),
            &[SQRT_2, SQRT_2, 0.1767767, 3.160449, -0.1316854, -0.2633708],
        ),
        near(
            "rms_norm_ex_bwd_f32",
            [x(), dy(), weight(), per_row(&[0.5f64.sqrt(), 0.5267415])],
            |[x, dy, gain, rho]| joined(fused::rms_norm_backward(x, dy, gain, rho)),
            &[
                0.3830162,
                -0.05892557,
                -0.5155987,
                0.3531909,
                0.1172228,
                0.6504345,
                3.514003,
                -1.480056,
                -0.4852388,
            ],
        ),
        near(
            "layer_norm_fwd_f32",
            [x(), weight(), vector(F32, &[0.25, 0.5, -3.0])],
            |[x, weight, bias]| fused::layer_norm(x, weight, bias, EPS),
            &[1.911494, 1.80546, -2.762644, 2.83022, 0.7866911, -3.501709],
        ),
        near(
            "layer_norm_bwd_f32",
            [x(), dy(), weight(), per_row(&[-0.1666667, 0.75]), per_row(&[0.712069, 0.5733822])],
            |[x, dy, weight, mean, rho]| joined(fused::layer_norm_backward(x, dy, weight, [mean, rho])),
            &[
                0.4563259,
                -0.00501457,
                -0.4513113,
                0.2034001,
                -0.3292366,
                0.1258364,
                2.995593,
                -1.162114,
                -0.7255674,
                2.5,
                0.5,
                -0.75,
            ],
        ),
        near(
            "softmax_fwd_f32",
            [x()],
            |[x]| fused::softmax(x, false),
            &[0.6037489, 0.03005889, 0.3661922, 0.9240065, 0.05906976, 0.01692377],
        ),
        near(
            "logsoftmax_fwd_f32",
            [x()],
            |[x]| fused::softmax(x, true),
            &[-0.5045969, -3.504597, -1.004597, -0.0790362, -2.829036, -4.079036],
        ),
        near(
            "softmax_bwd_f32",
            [x(), dy()],
            |[y, dy]| fused::softmax_backward(y, dy, false),
            &[2.5, -6.0, 0.5, -10.875, -1.53125, 5.375],
        ),
        near(
            "logsoftmax_bwd_data_f32",
            [x(), dy()],
            |[y, dy]| fused::softmax_backward(y, dy, true),
            &[-0.8591409, 0.9323324, -1.824361, -33.14969, -2.747044, -0.393789],
        ),
        near(
            "silu_fwd_f32",
            [x()],
            |[x]| fused::silu(x),
            &[0.7310586, -0.2384058, 0.3112297, 2.857722, 0.1405441, -0.2689414],
        ),
        near("silu_fwd_f32", [vector(F32, &[-30.0])], |[x]| fused::silu(x) * 30f32.exp(), &[-30.0]),
        near(
            "silu_bwd_f32",
            [x(), dy()],
            |[x, dy]| fused::silu_backward(x, dy),
            &[0.4638353, -0.09078425, -0.7399612, 2.176208, -0.311855, 0.01808237],
        ),
        rotation(1),
        rotation(2),
    ]
}
