//! Ranks whose kernels get different verdicts on first use.

use kernary::backend::Problem;
use kernary::collective::Communicator;
use kernary::optim::{Lamb, LambConfig};
use kernary::policy::{self, Overrides};
use kernary::{Device, Result};
use kernary_core::probation::{Examiner, Flaw};

use crate::stand_ins::{on_ranks, rccl};

/// Finds fault with the kernels whose names start so.
struct Against(&'static str);

impl Examiner for Against {
    fn recall(&self, _: &str) -> Option<Flaw> {
        None
    }

    fn examine(&self, _: &Problem, kernel: &'static str, _: &str) -> Result<Flaw> {
        Ok(kernel.starts_with(self.0).then(|| "it was planted".into()))
    }
}

fn open(rank: usize) -> Device {
    let overrides = Overrides::new().set("rocm", "first_use_check", "never");
    let device = policy::open_with(&format!("rocm:{rank}"), &overrides).unwrap();
    if rank == 1 {
        device.target().put_on_probation(Against("lamb/"));
    }
    device
}

/// Why the first step failed, and the parameter after it.
fn failed_step(comm: &Communicator) -> (String, Vec<f32>) {
    let device = comm.device();
    let param = device.upload(&[1.0f32; 64], &[64]).unwrap();
    let mut optimizer = Lamb::builder(&[LambConfig::apex()]).build_sharded(comm, [(&param, 0)]).unwrap();
    let error = optimizer.step().unwrap_err().to_string();
    (error, device.download(optimizer.params().unwrap().remove(0)).unwrap())
}

#[test]
fn all_ranks_fail_together_if_one_has_no_kernel_left() {
    rccl().run(|| {
        let found = on_ranks(2, open, failed_step);
        assert!(found[0].0.contains("rank 1") && found[1].0.contains("steps aside"), "{found:?}");
        assert!(found.iter().all(|(_, param)| *param == [1.0; 64]), "{found:?}");
    });
}
