//! Kernels that treat each element alone.

use super::{Kernel, Node, expect, expect_repeats_to, single};
use crate::abi::Status;
use crate::array::{Array, Form, from_floats, from_integers};
use crate::dtype::DType::{self, *};
use crate::refusal::{Result, require};

pub fn find(stem: &str, dtype: DType, node: Node<'_>) -> Option<Result<Kernel>> {
    if let Some(from) = stem.strip_prefix("cast_").and_then(|rest| rest.strip_suffix("_to")) {
        return DType::from_suffix(from).filter(|&from| from != dtype).map(|from| cast(node, from, dtype));
    }
    let plain = |kernel| node.no_params().and(kernel);
    Some(match (stem, dtype) {
        ("abs_fwd", F32) => plain(unary(node, f64::abs)),
        ("sqrt_fwd", F32) => plain(unary(node, |x| interpolated(x.sqrt()))),
        ("rsqrt_fwd", F32) => plain(unary(node, |x| interpolated(x.sqrt().recip()))),
        ("exp_fwd", F32) => plain(unary(node, f64::exp)),
        ("expm1_fwd", F32) => plain(unary(node, f64::exp_m1)),
        ("log_fwd", F32) => plain(unary(node, f64::ln)),
        ("tanh_fwd", F32) => plain(unary(node, f64::tanh)),
        ("silu_fwd", F32) => plain(unary(node, |x| x * sigmoid(x))),
        ("silu_bwd", F32) => plain(floats(node, F32, F32, |dy, x| dy * sigmoid(x) * (1.0 + x * sigmoid(-x)))),

        ("add_fwd", F32) => plain(floats(node, F32, F32, |a, b| a + b)),
        ("sub_fwd", F32) => plain(floats(node, F32, F32, |a, b| a - b)),
        ("mult_fwd", F32) => plain(floats(node, F32, F32, |a, b| a * b)),
        ("div_fwd", F32) => plain(floats(node, F32, F32, |a, b| a * reciprocal(b))),
        ("div_precise", F32) => plain(floats(node, F32, F32, |a, b| a / b)),
        ("equal_fwd", F32 | I32) => plain(floats(node, dtype, I8, |a, b| (a == b).into())),
        ("less_fwd", F32 | I32) => plain(floats(node, dtype, I8, |a, b| (a < b).into())),
        ("less_equal_fwd", F32 | I32) => plain(floats(node, dtype, I8, |a, b| (a <= b).into())),

        ("add_fwd", I32) => plain(integers(node, dtype, |a, b| Some(a + b))),
        ("sub_fwd", I32) => plain(integers(node, dtype, |a, b| Some(a - b))),
        ("mult_fwd", I32) => plain(integers(node, dtype, |a, b| Some(a * b))),
        ("bitwise_and_fwd", I32 | I8) => plain(integers(node, dtype, |a, b| Some(a & b))),
        ("bitwise_or_fwd", I32 | I8) => plain(integers(node, dtype, |a, b| Some(a | b))),
        ("bitwise_xor_fwd", I32 | I8) => plain(integers(node, dtype, |a, b| Some(a ^ b))),
        ("bitshift_fwd", I32) => shift(node),

        ("where_fwd", F32 | BF16 | F16 | I32) => plain(select(node, dtype)),
        ("constant", F32 | I32) => constant(node, dtype),
        ("range", I32) => range(node),
        _ => return None,
    })
}

pub fn saturating_add(node: Node<'_>) -> Result<Kernel> {
    integers(node, I32, |a, b| Some((a + b).clamp(i16::MIN.into(), i16::MAX.into())))
}

fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

/// `tpc-special.h` takes reciprocals and roots from tables that are not published. Their error is imitated by
/// rounding toward zero.
fn interpolated(exact: f64) -> f64 {
    f64::from_bits(exact.to_bits() & (!0 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS)))
}

/// As in `tpc-special.h`, it has no subnormal argument or result on any card.
fn reciprocal(x: f64) -> f64 {
    let flushed = |x: f64| if x.abs() < f32::MIN_POSITIVE.into() { 0_f64.copysign(x) } else { x };
    flushed(interpolated(flushed(x).recip()))
}

fn unary(node: Node<'_>, f: fn(f64) -> f64) -> Result<Kernel> {
    let ([x], [y]) = node.operands()?;
    expect("input", x, &Form::new(F32, &y.sizes))?;
    expect("output", y, x)?;
    single(move |inputs| from_floats(F32, inputs[0].floats().into_iter().map(f)))
}

/// Checks inputs of `dtypes` that broadcast to one output of `result`, and returns its sizes.
fn broadcast<const N: usize>(node: Node<'_>, dtypes: [DType; N], result: DType) -> Result<Vec<usize>> {
    let (inputs, [output]) = node.operands::<N, 1>()?;
    let mut sizes = vec![1; output.sizes.len()];
    for (input, dtype) in inputs.into_iter().zip(dtypes) {
        expect("input", input, &Form::new(dtype, &input.sizes))?;
        expect_repeats_to(input, output)?;
        sizes.iter_mut().zip(&input.sizes).for_each(|(size, &own)| *size = own.max(*size));
    }
    expect("output", output, &Form::new(result, &sizes))?;
    Ok(sizes)
}

fn floats(
    node: Node<'_>,
    dtype: DType,
    result: DType,
    f: impl Fn(f64, f64) -> f64 + Send + Sync + 'static,
) -> Result<Kernel> {
    let sizes = broadcast(node, [dtype; 2], result)?;
    single(move |inputs| {
        let [a, b] = [0, 1].map(|i| inputs[i].spread(&sizes, Array::floats));
        from_floats(result, a.into_iter().zip(b).map(|(a, b)| f(a, b)))
    })
}

/// The card's answer is not known where `f` gives `None`, nor where it overflows: the instructions can wrap or
/// saturate, and no source says which the kernels for i32 choose.
fn integers(
    node: Node<'_>,
    dtype: DType,
    f: impl Fn(i64, i64) -> Option<i64> + Send + Sync + 'static,
) -> Result<Kernel> {
    let sizes = broadcast(node, [dtype; 2], dtype)?;
    Ok(Box::new(move |inputs| {
        let [mut a, b] = [0, 1].map(|i| inputs[i].spread(&sizes, Array::integers));
        for (a, b) in a.iter_mut().zip(b) {
            *a = f(*a, b)
                .filter(|&result| i32::try_from(result).is_ok())
                .ok_or_else(|| Status::Fail.misuse(format!("no result is defined for {a} and {b}")))?;
        }
        Ok(vec![from_integers(dtype, a)])
    }))
}

/// `ns_BitShiftKernel::Params`, or `ParamsV2` with a mode.
fn shift(node: Node<'_>) -> Result<Kernel> {
    let params = node.params(&[4, 8])?;
    let shift: fn(i64, i64) -> i64 = match (params.i32(0), params.i32(4)) {
        (0, 0 | 1) => |value, by| value << by,
        (1, 0) => |value, by| value >> by,
        (1, 1) => |value, by| (((value as u32) >> by) as i32).into(),
        other => return Err(Status::Fail.misuse(format!("its direction and mode are {other:?}"))),
    };
    integers(node, I32, move |value, by| (0..32).contains(&by).then(|| shift(value, by)))
}

/// The mask comes first. The chosen element keeps its bits.
fn select(node: Node<'_>, dtype: DType) -> Result<Kernel> {
    let sizes = broadcast(node, [I8, dtype, dtype], dtype)?;
    single(move |inputs| {
        let [mask, chosen, mut result] =
            [0, 1, 2].map(|i| inputs[i].walk(0, &sizes, &inputs[i].form.repeating_strides(sizes.len())));
        match dtype.bytes() {
            2 => overlay::<2>(&mask, &chosen, &mut result),
            _ => overlay::<4>(&mask, &chosen, &mut result),
        }
        result
    })
}

fn overlay<const N: usize>(mask: &[u8], chosen: &[u8], result: &mut [u8]) {
    for ((result, chosen), mask) in
        result.as_chunks_mut::<N>().0.iter_mut().zip(chosen.as_chunks().0).zip(mask)
    {
        *result = if *mask == 0 { *result } else { *chosen };
    }
}

/// `ns_CastKernel::Params`, if any. Integers saturate.
fn cast(node: Node<'_>, from: DType, to: DType) -> Result<Kernel> {
    let ([x], [y]) = node.operands()?;
    expect("input", x, &Form::new(from, &x.sizes))?;
    expect("output", y, &Form::new(to, &x.sizes))?;
    require!(node.params(&[0, 4])?.i32(0) == 0, "only rounding to nearest is modelled");
    single(move |inputs| {
        let mut values = inputs[0].floats();
        if from.is_float() && !to.is_float() {
            values.iter_mut().for_each(|value| *value = value.round_ties_even());
        }
        from_floats(to, values)
    })
}

/// `ns_ConstantKernel::Params`: a union of a float and an integer.
fn constant(node: Node<'_>, dtype: DType) -> Result<Kernel> {
    let ([], [y]) = node.operands()?;
    expect("output", y, &Form::new(dtype, &y.sizes))?;
    let (value, len) = (node.params(&[4])?.field::<4>(0), y.len());
    single(move |_| value.repeat(len))
}

/// `ns_RangeKernel::Params`.
fn range(node: Node<'_>) -> Result<Kernel> {
    let (([], [y]), params) = (node.operands()?, node.params(&[12])?);
    let [start, limit, delta] = [0, 4, 8].map(|offset| i64::from(params.i32(offset)));
    require!((limit - start).signum() * delta > 0, "steps of {delta} do not lead from {start} to {limit}");
    let len = limit.abs_diff(start).div_ceil(delta.unsigned_abs());
    expect("output", y, &Form::new(I32, &[len as usize]))?;
    single(move |_| from_integers(I32, (0..len as i64).map(|i| start + i * delta).collect()))
}
