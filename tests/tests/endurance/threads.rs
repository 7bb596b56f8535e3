//! Eight threads train on one device, from nothing built, while they take turns to feed it bad data.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use kernary::DType::F32;
use kernary::ops::Embedding;
use kernary::optim::Config;
use kernary::{Device, Error, FaultKind, Result};

use crate::model::{Model, adamw_groups, lamb_groups, zeros};
use crate::runner::{Fallible, Verdict};
use crate::subject;

const THREADS: u64 = 8;
/// Fewer than the threads, so that some race to build the very same problems.
const SEEDS: u64 = 4;
const INDICES: usize = 7;

/// A device holds one fault, and gives it to whichever thread next waits. So one is planted at a time.
#[derive(Default)]
struct Faults {
    turn: Mutex<()>,
    planted: AtomicU64,
    returned: AtomicU64,
}

impl Faults {
    /// Repeats `waiting` until it returns something other than a fault.
    fn despite<T>(&self, waiting: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            let outcome = waiting();
            let Err(Error::Fault(fault)) = outcome else { return outcome };
            let row = self.returned.load(SeqCst) % INDICES as u64;
            assert_eq!((fault.kind(), fault.row()), (FaultKind::Index, row));
            assert!(self.returned.fetch_add(1, SeqCst) < self.planted.load(SeqCst), "a fault came twice");
        }
    }

    fn plant_and_await(&self, device: &Device) -> Result<()> {
        let _turn = self.turn.lock().expect("no other thread has failed");
        let (number, mut indices) = (self.planted.fetch_add(1, SeqCst), [0; INDICES]);
        indices[number as usize % INDICES] = -1;
        let (table, mut rows) = (zeros(device, F32, &[2, 64])?, zeros(device, F32, &[INDICES, 64])?);
        device.run(Embedding::new(&table, &device.upload(&indices, &[INDICES])?, &mut rows))?;
        self.despite(|| device.synchronize())?;
        // Nobody need wait for the device again, but the thread that has the fault may not have counted it yet.
        let start = Instant::now();
        while self.returned.load(SeqCst) <= number {
            assert!(start.elapsed() < Duration::from_secs(60), "fault {number} was lost");
            thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }
}

fn train<C: Config>(device: &Device, seed: u64, groups: &[C], faults: &Faults) -> Fallible<Vec<u8>> {
    let (mut model, mut results) = (Model::new(device, seed, groups)?, Vec::new());
    for step in 0..steps(device) {
        model.step(5 + (seed as usize + step) % 3)?;
        faults.plant_and_await(device)?;
        results.extend(faults.despite(|| model.quantized_logits())?);
    }
    let folder = tempfile::tempdir()?;
    results.extend(faults.despite(|| model.state(&folder.path().join("state")))?);
    Ok(results)
}

fn steps(device: &Device) -> usize {
    if subject::is_emulated(device) { 4 } else { 100 }
}

fn work(device: &Device, seed: u64, faults: &Faults) -> Fallible<Vec<u8>> {
    match seed % 2 {
        0 => train(device, seed, &lamb_groups(), faults),
        _ => train(device, seed, &adamw_groups(), faults),
    }
}

pub fn eight_threads() -> Fallible<Verdict> {
    let (device, faults, start) = (&subject::open()?, &Faults::default(), &Barrier::new(THREADS as usize));
    let together = thread::scope(|scope| {
        let spawn = |thread| {
            scope.spawn(move || {
                start.wait();
                work(device, thread % SEEDS, faults)
            })
        };
        let threads = Vec::from_iter((0..THREADS).map(spawn));
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no thread fails"))
            .collect::<Fallible<Vec<_>>>()
    })?;
    let returned = faults.returned.load(SeqCst);
    assert_eq!(returned, THREADS * steps(device) as u64);

    let alone = (0..SEEDS).map(|seed| work(device, seed, faults)).collect::<Fallible<Vec<_>>>()?;
    assert!(alone[0] != alone[2], "the results do not depend on the data");
    for (thread, (found, expected)) in together.iter().zip(alone.iter().cycle()).enumerate() {
        assert!(found == expected, "thread {thread} got other bits than it gets alone");
    }
    Ok(Verdict::Held(format!("{} steps each, and {returned} faults returned once each", steps(device))))
}
