//! The sharded optimizers with two ranks on the stand-ins for RCCL and HCCL, against one process on the CPU.

use kernary::collective::Communicator;
use kernary::optim::{AdamW, AdamWConfig, Builder, Config, Lamb, LambConfig};
use kernary::policy::{self, GradientCollective, Overrides};
use kernary::{Device, Result, Tensor};

use crate::stand_ins::{hccl, on_ranks, rccl};

const RANKS: usize = 2;
/// The first is smaller than the number of ranks, and the second lies in both ranks' shards.
const LENGTHS: [usize; 2] = [1, 301];
const STEPS: usize = 3;
/// At this step, the last rank alone has a NaN.
const SKIPPED: usize = 1;
const COLLECTIVES: [GradientCollective; 2] =
    [GradientCollective::AllReduce, GradientCollective::ReduceScatter];

/// The values grow along a tensor, so that a shard's trust ratio is far from the whole tensor's.
fn params(device: &Device) -> Result<Vec<Tensor>> {
    let param = |len| device.upload(&Vec::from_iter((0..len).map(|at| 0.5 + at as f32 / 64.0)), &[len]);
    LENGTHS.into_iter().map(param).collect()
}

fn gradient(step: usize, rank: usize, at: usize) -> f32 {
    if (step, rank, at) == (SKIPPED, RANKS - 1, 7) {
        return f32::NAN;
    }
    ((at * (rank + 2) + 5 * step + rank) % 13) as f32 / 16.0 - 0.25
}

fn alone<C: Config>(builder: &Builder<C>) -> Result<Vec<f32>> {
    let cpu = kernary::open("cpu")?;
    let mut params = params(&cpu)?;
    let mut optimizer = builder.clone().build(&cpu, params.iter().map(|param| (param, 0)))?;
    optimizer.set_skip_non_finite(true);
    for step in 0..STEPS {
        let mean = |at| (0..RANKS).map(|rank| gradient(step, rank, at)).sum::<f32>() / RANKS as f32;
        let grads = LENGTHS.map(|len| cpu.upload(&Vec::from_iter((0..len).map(mean)), &[len]));
        optimizer.step(&mut params, &grads.into_iter().collect::<Result<Vec<_>>>()?)?;
    }
    Ok(params.iter().map(|param| cpu.download(param)).collect::<Result<Vec<_>>>()?.concat())
}

fn sharded<C: Config>(
    builder: &Builder<C>,
    comm: &Communicator,
    how: GradientCollective,
) -> Result<Vec<f32>> {
    let device = comm.device();
    let mut optimizer =
        builder.clone().build_sharded(comm, params(device)?.iter().map(|param| (param, 0)))?;
    assert_eq!(optimizer.gradient_collective(), how);
    optimizer.set_skip_non_finite(true);
    for step in 0..STEPS {
        for (grad, len) in optimizer.params_and_grads()?.1.into_iter().zip(LENGTHS) {
            device.write(grad, &Vec::from_iter((0..len).map(|at| gradient(step, comm.rank(), at))))?;
        }
        optimizer.step()?;
    }
    assert_eq!(optimizer.step_count()? as usize, STEPS - 1);
    Ok(optimizer
        .params()?
        .into_iter()
        .map(|param| device.download(param))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

fn compare<C: Config + Sync>(builder: Builder<C>, backend: &str, open: fn(usize, &Overrides) -> Device) {
    let expected = alone(&builder).unwrap();
    for collective in COLLECTIVES {
        let overrides = Overrides::new().set(backend, "gradient_collective", collective);
        let found = on_ranks(
            RANKS,
            |rank| open(rank, &overrides),
            |comm| sharded(&builder, comm, collective).unwrap(),
        );
        assert_eq!(found[0], found[1], "the ranks differ under {collective:?}");
        assert_eq!(found[0].len(), expected.len());
        for (at, (found, expected)) in found[0].iter().zip(&expected).enumerate() {
            assert!(
                (found - expected).abs() < 1e-5,
                "element {at} under {collective:?} is {found}, not {expected}"
            );
        }
    }
}

/// The large `eps` makes a step depend on the size of the gradients, and so on their mean and their clipping.
fn both_optimizers(backend: &str, open: fn(usize, &Overrides) -> Device) {
    let (mut lamb, mut adamw) = (LambConfig::apex().lr(0.1), AdamWConfig::default().lr(0.1));
    (lamb.eps, adamw.eps) = (1e-2, 1e-2);
    compare(Lamb::builder(&[lamb]), backend, open);
    compare(AdamW::builder(&[adamw.max_grad_norm(Some(1.0))]), backend, open);
}

#[test]
fn two_ranks_on_rccl_match_one_process() {
    let open = |rank, overrides: &Overrides| policy::open_with(&format!("rocm:{rank}"), overrides).unwrap();
    rccl().run(|| both_optimizers("rocm", open));
}

#[test]
fn two_ranks_on_hccl_match_one_process() {
    hccl().run(|| both_optimizers("hpu", |_, overrides| policy::open_with("hpu", overrides).unwrap()));
}
