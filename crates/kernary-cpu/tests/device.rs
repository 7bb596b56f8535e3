//! What the CPU promises beyond conformance.

use kernary_core::backend::Stream;
use kernary_core::ops::{
    AdamW, AddRmsNorm, CopyInto, CrossEntropy, EmbeddingBackward, Fill, Fp6Gemm, Fp6Pack, Fp6Quantize,
    Fp6Unpack, Gemm, GradNorm, GroupNorm, GroupNormBackward, Jsd, KlDiv, Lamb, LayerNorm, LayerNormBackward,
    Rope, Softmax, SoftmaxBackward, Swiglu,
};
use kernary_core::{Call, DType, Device, Error, Layout, Result, Tensor};

const SHAPE: [usize; 2] = [1100, 515];

fn with_threads<R: Send>(threads: usize, work: impl FnOnce() -> R + Send) -> R {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

fn zeros(cpu: &Device, dtype: DType, shape: &[usize]) -> Tensor {
    cpu.zeros(Layout::new(dtype, shape).unwrap()).unwrap()
}

/// The bits of every kind of reduction, on tensors large enough to be shared among threads.
fn reductions() -> Result<Vec<Vec<u32>>> {
    let (cpu, [rows, cols]) = (kernary_cpu::open()?, SHAPE);
    let floats = |shape: &[usize]| zeros(&cpu, DType::F32, shape);
    let values: Vec<_> = (0..rows * cols).map(|at| (at as f32).sin()).collect();
    let labels: Vec<_> = (0..rows).map(|row| (row * row % cols) as i32).collect();
    let (x, labels) = (cpu.upload(&values, &SHAPE)?, cpu.upload(&labels, &[rows])?);

    let [mut dlogits, mut dx, mut p, mut m, mut v] = [(); 5].map(|()| floats(&SHAPE));
    let [mut dbias, mut dtable, mut gram] = [&[cols][..], &[cols, cols], &[cols, cols]].map(floats);
    let [mut loss, mut norm, mut scales] = [&[][..], &[], &[rows]].map(floats);
    cpu.run(CrossEntropy::new(&x, &labels, &mut loss).dlogits(&mut dlogits))?;
    cpu.run(LayerNormBackward::new(&x, &dlogits, &mut dx).dbias(&mut dbias))?;
    cpu.run(EmbeddingBackward::new(&dx, &labels, &mut dtable))?;
    cpu.run(Gemm::new(x.view().transpose(0, 1)?, &dx, &mut gram))?;
    cpu.run(GradNorm::new([&x, &dx], &mut norm))?;
    cpu.run(CopyInto::new(&x, &mut p))?;
    cpu.run(Lamb::new([&mut p], [&dx], [&mut m], [&mut v], &mut zeros(&cpu, DType::I64, &[])))?;

    let (mut divergence, mut dchannels) = (floats(&[]), floats(&[cols]));
    cpu.run(Jsd::new(&x, &p, &mut divergence))?;
    cpu.run(GroupNormBackward::new(&x, &p, 5, &mut dx).dbias(&mut dchannels))?;
    let [mut short_p, mut short_m, mut short_v] = [(); 3].map(|()| zeros(&cpu, DType::Bf16, &SHAPE));
    let (mut step, mut noisy) = (zeros(&cpu, DType::I64, &[]), floats(&SHAPE));
    cpu.run(
        AdamW::new([&mut short_p], [&x], [&mut short_m], [&mut short_v], &mut step).stochastic_rounding(7),
    )?;
    cpu.run(CopyInto::new(&short_p, &mut noisy))?;

    let mut codes = zeros(&cpu, DType::E3m2, &SHAPE);
    let mut packed = cpu.zeros(Fp6Pack::layout(cpu.target(), codes.layout())?)?;
    cpu.run(Fp6Quantize::new(&x, &mut codes, &mut scales))?;
    cpu.run(Fp6Pack::new(&codes, &mut packed))?;
    let [mut few, mut many] = [9, 200].map(|batch| floats(&[batch, rows]));
    for y in [&mut few, &mut many] {
        cpu.run(Fp6Gemm::new(x.view().narrow(0, 0, y.shape()[0])?, &packed, &scales, y))?;
    }

    let narrow = cpu.upload(&values, &[rows * cols / 5, 5])?;
    let classes: Vec<_> = (0..narrow.shape()[0]).map(|row| (row % 5) as i32).collect();
    let [mut narrow_dy, mut narrow_dx] = [(); 2].map(|()| floats(narrow.shape()));
    let (classes, mut narrow_loss, mut narrow_dbias) =
        (cpu.upload(&classes, &[classes.len()])?, floats(&[]), floats(&[5]));
    cpu.run(CrossEntropy::new(&narrow, &classes, &mut narrow_loss).dlogits(&mut narrow_dy))?;
    cpu.run(LayerNormBackward::new(&narrow, &narrow_dy, &mut narrow_dx).dbias(&mut narrow_dbias))?;

    let mut by_formula = Vec::new();
    for (x, dy) in [(&x, &dlogits), (&narrow, &narrow_dy)] {
        let [mut dx, mut dbias, mut loss] = [x.shape(), &x.shape()[1..], &[]].map(floats);
        let backward = LayerNormBackward::new(x, dy, &mut dx).dbias(&mut dbias);
        cpu.run(Call::from(backward).using("layer_norm_backward/formula"))?;
        cpu.run(Call::from(Jsd::new(x, &dx, &mut loss)).using("jsd/formula"))?;
        by_formula.extend([dx, dbias, loss]);
    }

    let bits = |tensor: &Tensor| Ok(cpu.download(tensor)?.into_iter().map(f32::to_bits).collect());
    [loss, dbias, dtable, gram, norm, p, divergence, dchannels, noisy, few, many, narrow_loss, narrow_dbias]
        .iter()
        .chain(&by_formula)
        .map(bits)
        .collect()
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let alone = with_threads(1, reductions).unwrap();
    assert!(alone.iter().flatten().all(|&bits| f32::from_bits(bits).is_finite()));
    for threads in [2, 7] {
        assert!(with_threads(threads, reductions).unwrap() == alone, "{threads} threads differ from one");
    }
}

/// Outputs this large go round the caches, from rows that start anywhere in a cache line.
#[test]
fn a_large_norm_agrees_with_its_halves() -> Result<()> {
    let (cpu, [rows, cols]) = (kernary_cpu::open()?, [2048, 2083]);
    let noise = |step: usize| (0..rows * cols).map(|at| (at * step % 1009) as f32).collect::<Vec<_>>();
    let (x, dy) = (cpu.upload(&noise(31), &[rows, cols])?, cpu.upload(&noise(17), &[rows, cols])?);
    let norm = |first: usize, len: usize| -> Result<[Vec<f32>; 3]> {
        let (x, dy) = (x.view().narrow(0, first, len)?, dy.view().narrow(0, first, len)?);
        let [mut y, mut dx, mut dbias] =
            [&[len, cols][..], &[len, cols], &[cols]].map(|shape| zeros(&cpu, DType::F32, shape));
        cpu.run(LayerNorm::new(x, &mut y))?;
        cpu.run(LayerNormBackward::new(x, dy, &mut dx).dbias(&mut dbias))?;
        Ok([cpu.download(&y)?, cpu.download(&dx)?, cpu.download(&dbias)?])
    };
    let (whole, top, bottom) = (norm(0, rows)?, norm(0, rows / 2)?, norm(rows / 2, rows / 2)?);
    for which in 0..2 {
        assert!(whole[which].iter().eq(top[which].iter().chain(&bottom[which])));
    }
    // Sums of small whole numbers are exact.
    assert!((0..cols).all(|col| whole[2][col] == top[2][col] + bottom[2][col]));
    Ok(())
}

#[test]
fn the_lowest_row_of_the_first_faulty_call_is_reported_once() -> Result<()> {
    let cpu = kernary_cpu::open()?;
    let (mut codes, mut scales) = (zeros(&cpu, DType::E2m3, &SHAPE), zeros(&cpu, DType::F32, &SHAPE[..1]));
    for first_bad_row in [300, 5] {
        let mut weight = vec![1.0; SHAPE[0] * SHAPE[1]];
        weight[first_bad_row * SHAPE[1]..].fill(f32::NAN);
        let weight = cpu.upload(&weight, &SHAPE)?;
        with_threads(4, || cpu.run(Fp6Quantize::new(&weight, &mut codes, &mut scales)))?;
    }
    assert!(matches!(cpu.synchronize(), Err(Error::Fault(fault)) if fault.row() == 300));
    cpu.synchronize()
}

#[test]
fn countless_empty_rows_take_no_time() -> Result<()> {
    let (cpu, rows) = (kernary_cpu::open()?, usize::MAX >> 8);
    let [x, mut y] = [(); 2].map(|()| zeros(&cpu, DType::F32, &[rows, 0]));
    cpu.run(Swiglu::new(&x, &x, &mut y))?;
    cpu.run(LayerNormBackward::new(&x, &x, &mut y).dbias(&mut zeros(&cpu, DType::F32, &[0])))?;
    cpu.run(Gemm::new(&x, &zeros(&cpu, DType::F32, &[0, 0]), &mut y))?;
    cpu.run(CopyInto::new(&x, &mut y))?;
    cpu.run(Fill::new(&mut y, 1.0))?;
    cpu.run(AddRmsNorm::new(&x, &x, &mut zeros(&cpu, DType::F32, &[rows, 0]), &mut y))?;
    cpu.run(GroupNorm::new(&x, i64::MAX, &mut y))?;
    cpu.run(GroupNormBackward::new(&x, &x, i64::MAX, &mut y).dbias(&mut zeros(&cpu, DType::F32, &[0])))?;
    cpu.run(Softmax::new(&x, &mut y))?;
    cpu.run(SoftmaxBackward::new(&x, &x, &mut y))?;
    cpu.run(KlDiv::new(&x, &x, &mut zeros(&cpu, DType::F32, &[])).dx(&mut y))?;
    cpu.run(Jsd::new(&x, &x, &mut zeros(&cpu, DType::F32, &[])).dx(&mut y))?;
    let table = zeros(&cpu, DType::F32, &[rows, 1, 0]);
    cpu.run(Rope::in_place(&mut zeros(&cpu, DType::F32, &[rows, 1, 1, 0]), &table, &table))?;

    let mut codes = zeros(&cpu, DType::E3m2, &[rows, 0]);
    let mut packed = cpu.zeros(Fp6Pack::layout(cpu.target(), codes.layout())?)?;
    cpu.run(Fp6Pack::new(&codes, &mut packed))?;
    cpu.run(Fp6Unpack::new(&packed, &mut codes))?;
    cpu.synchronize()
}

#[test]
#[allow(unsafe_code, reason = "only a plan can name a stream")]
fn a_foreign_stream_is_an_error() -> Result<()> {
    let cpu = kernary_cpu::open()?;
    let [x, mut y] = [(); 2].map(|()| zeros(&cpu, DType::F32, &[1]));
    // SAFETY: both tensors are alive and not in use, and the CPU never uses a stream's handle.
    let launched = unsafe { cpu.plan(CopyInto::new(&x, &mut y))?.launch(Stream::Raw(0), None) };
    assert!(launched.unwrap_err().to_string().contains("must be `Stream::Own`"));
    Ok(())
}
