//! A linear layer that multiplies in FP8.

use candle_core::{DType, Result, Tensor};

use crate::bridge::{Backend, Launch, invalid, record};

/// The codes exist only within a call, so candle needs no dtype for them.
mod product {
    use kernary::ops::fp8::transposed_shape;
    use kernary::ops::{Fp8Quantize, Linear};
    use kernary::{DType, Program, Result, Variable};

    /// `y = a·bᵀ`, where either factor may be turned first.
    #[kernary::op("fp8_linear", program)]
    pub(crate) struct Fp8Product {
        #[slot(floats, rank(2))]
        a: Input,
        #[slot(dtype_of(a), rank(2))]
        b: Input,
        #[slot(dtype_of(a), rank(2))]
        y: Output,
        turns_a: bool,
        turns_b: bool,
    }

    fn program(p: &mut Program<'_>) -> Result<()> {
        let ([a, b, y], options) = (p.tensors([A, B, Y])?, Arguments(p.problem()));
        // Only the backward pass turns a factor, and there `a` is a gradient.
        let format = if options.turns_b() { DType::E5m2 } else { DType::E4m3 };
        let [a, a_scale] = quantized(p, a, format, options.turns_a(), options.turns_b())?;
        let [b, b_scale] = quantized(p, b, DType::E4m3, options.turns_b(), options.turns_a())?;
        let product = Linear::new(a, b, y).x_scale(a_scale).weight_scale(b_scale);
        p.step(product.fast_accumulation(!options.turns_b()));
        Ok(())
    }

    /// Transposed codes keep their padding only if the other factor's are padded too.
    fn quantized(
        p: &mut Program<'_>,
        x: Variable,
        format: DType,
        turns: bool,
        pads: bool,
    ) -> Result<[Variable; 2]> {
        let (shape, scale) = ([x.shape()[0], x.shape()[1]], p.temporary("scale", DType::F32, &[])?);
        let codes = p.temporary("codes", format, &if turns { transposed_shape(shape) } else { shape })?;
        let cast = Fp8Quantize::new([x], scale);
        p.step(if turns { cast.transposed([codes]) } else { cast.codes([codes]) });
        Ok([if turns && !pads { codes.narrow(1, 0, shape[0])? } else { codes }, scale])
    }
}

/// `x·weightᵀ` for `x`, `[.., K]`, and `weight`, `[N, K]` of the same float dtype, with both scaled and rounded to E4M3.
///
/// The backward pass rounds the result's gradient to E5M2. Nothing saturates; see [`kernary::ops::Fp8Quantize`]. On
/// CUDA from sm_89 on, tensor cores multiply the codes if `K` and `N` are multiples of 16.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let (x, weight) = (Tensor::new(&[[1.0f32, 3.1]], &Device::Cpu)?, Tensor::new(&[[1.0f32, 2.0]], &Device::Cpu)?);
/// assert_eq!(kernary_candle::fp8_linear(&x, &weight)?.to_vec2::<f32>()?, [[7.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn fp8_linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let op = product::OP.name();
    let (leading, &[count, width]) = (&x.dims()[..x.rank().saturating_sub(1)], weight.dims()) else {
        return Err(invalid(
            op,
            format!("`weight` has shape {:?}, but must have 2 dimensions", weight.dims()),
        ));
    };
    if x.dims().last() != Some(&width) || x.dtype() != weight.dtype() {
        let found = format!("`x` is {:?} of {:?}", x.dims(), x.dtype());
        return Err(invalid(
            op,
            format!("{found}, but needs rows of {width} {:?}, like `weight`", weight.dtype()),
        ));
    }
    let (backend, tokens) = (Backend::of(op, x.device())?, leading.iter().product());
    let (rows, saved) = (x.reshape((tokens, width))?, weight.clone());
    let y = multiply(&backend, [&rows, weight], [false; 2], [tokens, count], x.dtype())?;
    let y = record(backend, y, (&rows.clone(), Some(weight), None), move |backend, _, dy| {
        let dx = rows
            .track_op()
            .then(|| multiply(backend, [dy, &saved], [false, true], [tokens, width], dy.dtype()));
        let dweight =
            saved.track_op().then(|| multiply(backend, [dy, &rows], [true; 2], [count, width], dy.dtype()));
        Ok([dx.transpose()?, dweight.transpose()?, None])
    })?;
    y.reshape([leading, &[count]].concat())
}

fn multiply(
    backend: &Backend,
    [a, b]: [&Tensor; 2],
    turns: [bool; 2],
    shape: [usize; 2],
    dtype: DType,
) -> Result<Tensor> {
    use product::{A, B, OP, TURNS_A, TURNS_B, Y};
    let y = backend.output(shape.to_vec(), dtype)?;
    let launch = Launch::new(&OP).input(A, a).input(B, b).output(Y, &y);
    launch.flag(TURNS_A, turns[0]).flag(TURNS_B, turns[1]).run(backend)?;
    Ok(y)
}
