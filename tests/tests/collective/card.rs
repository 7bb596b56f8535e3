//! NCCL with one rank. It needs a GPU.

use std::io::Write;
use std::time::Instant;

use kernary::collective::{Communicator, UniqueId};
use kernary::ops::Fill;
use kernary::{DType, Error, Layout};

use crate::checks;

#[test]
fn nccl_serves_one_rank_in_the_order_of_the_queue() {
    let device = match kernary::open("cuda") {
        Err(error @ Error::Unavailable { .. }) => {
            return writeln!(std::io::stderr(), "skipped NCCL: {error}").unwrap();
        }
        other => other.unwrap(),
    };
    let id = UniqueId::new(&device).unwrap().to_string().parse().unwrap();
    let comm = Communicator::new(&device, &id, 0, 1).unwrap();
    writeln!(std::io::stderr(), "{comm:?}").unwrap();
    // A new thread has no context current.
    std::thread::scope(|scope| scope.spawn(|| checks::all(&comm)).join().unwrap());
    a_collective_follows_slow_work_without_a_wait(&comm);
}

fn a_collective_follows_slow_work_without_a_wait(comm: &Communicator) {
    const LEN: usize = 1 << 27;
    let (device, layout) = (comm.device(), Layout::new(DType::F32, &[LEN]).unwrap());
    let (mut input, mut output) = (device.zeros(layout).unwrap(), device.zeros(layout).unwrap());
    // The first large copy may have a cost of its own.
    comm.all_gather(&input, &mut output).and_then(|()| device.synchronize()).unwrap();
    for round in 1..=300 {
        device.run(Fill::new(&mut input, round.into())).unwrap();
    }
    let start = Instant::now();
    comm.all_gather(&input, &mut output).unwrap();
    let queued = start.elapsed();
    device.run(Fill::new(&mut input, -1.0)).unwrap();
    let last = device.download::<f32>(output.view().narrow(0, LEN - 1, 1).unwrap()).unwrap();
    let finished = start.elapsed();
    assert_eq!(last, [300.0]);
    assert!(queued < finished / 2, "the call took {queued:?} of the {finished:?} that the queue took");
}
