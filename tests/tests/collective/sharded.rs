//! Sharded LAMB over RCCL and HCCL, on their stand-ins. The example `sharded` checks the rest, over MPI.

#[path = "../../examples/sharded/pair.rs"]
mod pair;

use kernary::collective::Communicator;
use kernary::optim::{Lamb, LambConfig};
use kernary::{DType, Device, Result};
use pair::Pair;
use stand_in_setup::hip;

use crate::stand_ins::{amd_device, gaudi_device, hccl, on_ranks, rccl};

fn pair(ranks: &Communicator, dtypes: &[DType]) -> Result<Pair<LambConfig>> {
    Pair::new(ranks, &Lamb::builder(&[LambConfig::apex().lr(0.1); 2]), dtypes)
}

fn train_and_resume(open: fn(usize) -> Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let outcomes = on_ranks(2, open, |ranks| {
        let dtypes = [DType::F32, DType::Bf16];
        let (mut first, mut resumed) = (pair(ranks, &dtypes)?, pair(ranks, &dtypes)?);
        first.step(0, false)?;
        first.assert_same("the first step")?;
        first.sharded.save(&path)?;
        resumed.take_params(&first)?;
        resumed.sharded.load(&path)?;
        resumed.alone = first.alone;
        resumed.step(1, false)?;
        resumed.assert_same("a resumed step")
    });
    outcomes.into_iter().for_each(Result::unwrap);
}

#[test]
fn two_ranks_match_one_device() {
    rccl().run(|| train_and_resume(amd_device));
    hccl().run(|| train_and_resume(gaudi_device));
}

#[test]
fn a_later_step_issues_its_collectives_and_never_waits() {
    rccl().run(|| {
        on_ranks(1, amd_device, |ranks| {
            let mut lamb = pair(ranks, &[DType::F32]).unwrap().sharded;
            lamb.step().unwrap();
            let names = ["ncclReduceScatter", "ncclAllReduce", "ncclAllGather", "hipStreamSynchronize"];
            let before = names.map(hip::calls);
            lamb.configs_mut()[0].lr = 0.2;
            lamb.step().unwrap();
            let during = std::array::from_fn(|index| hip::calls(names[index]) - before[index]);
            assert_eq!(during, [1, 1, 2, 0]);
        });
    });
}
