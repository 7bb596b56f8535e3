//! A model's life with too little memory. Each stage is tried with a little more until it succeeds.

mod ballast;
mod rationed;

use std::path::PathBuf;

use kernary::backend::DeviceKind;
use kernary::optim::{AdamW, AdamWConfig, Config};
use kernary::{DType, Device, Error, Result};
use tempfile::TempDir;

use crate::flat_memory::kibibytes_in;
use crate::model::{Model, adamw_groups, lamb_groups, zeros};
use crate::runner::{Fallible, Verdict};
use crate::subject;
use ballast::Ballast;
use rationed::Ration;

trait Shortage {
    /// Leaves no memory.
    fn begin(&mut self) -> Fallible<()>;
    /// Leaves a little more than for the last attempt.
    fn ease(&mut self);
}

struct Plenty;

impl Shortage for Plenty {
    fn begin(&mut self) -> Fallible<()> {
        Ok(())
    }

    fn ease(&mut self) {
        panic!("memory ran out with no shortage");
    }
}

struct Life<'a> {
    device: &'a Device,
    shortage: &'a mut dyn Shortage,
    folder: TempDir,
    failures: usize,
}

impl<'a> Life<'a> {
    fn new(device: &'a Device, shortage: &'a mut dyn Shortage) -> Fallible<Self> {
        Ok(Self { device, shortage, folder: tempfile::tempdir()?, failures: 0 })
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Every state and result on the way.
    fn live<C: Config>(&mut self, groups: &[C]) -> Fallible<Vec<Vec<u8>>> {
        let (device, checkpoint, file) = (self.device, self.file("checkpoint"), self.file("state"));
        let mut model = self.persist(&mut (), |()| Ok(Vec::new()), |()| Model::new(device, 1, groups))?;
        let (state, mut history) = (|model: &Model<C>| model.state(&file), Vec::new());
        history.push(state(&model)?);
        self.persist(&mut model, state, |model| model.step(5))?;
        history.push(model.state(&checkpoint)?);
        // With more tokens, scratch must grow.
        self.persist(&mut model, state, |model| model.step(7))?;
        history.push(state(&model)?);
        self.persist(&mut model, state, |model| model.optimizer.load(&checkpoint))?;
        history.push(state(&model)?);
        history.push(self.persist(&mut model, state, |model| model.quantized_logits())?);
        assert!(history.windows(2).all(|pair| pair[0] != pair[1]), "a stage changed nothing");
        Ok(history)
    }

    /// Each failure of `stage` must say what was needed, and leave `state` as it was.
    fn persist<M, T>(
        &mut self,
        model: &mut M,
        state: impl Fn(&M) -> Result<Vec<u8>>,
        stage: impl Fn(&mut M) -> Result<T>,
    ) -> Fallible<T> {
        let before = state(model)?;
        self.shortage.begin()?;
        loop {
            match stage(model) {
                Err(ref error @ Error::OutOfMemory { bytes, .. }) => {
                    let (message, needed) = (error.to_string(), format!("{bytes} bytes"));
                    assert!(message.contains(self.device.name()) && message.contains(&needed), "{message}");
                    assert!(state(model)? == before, "the state changed, although {error}");
                }
                outcome => return Ok(outcome?),
            }
            self.failures += 1;
            self.shortage.ease();
        }
    }

    /// Gives the bits that `undisturbed` gives, with either optimizer.
    fn matches(mut self, undisturbed: &Device) -> Fallible<Verdict> {
        let mut plenty = Plenty;
        let mut easy = Life::new(undisturbed, &mut plenty)?;
        let expected = [easy.live(&lamb_groups())?, easy.live(&adamw_groups())?];
        let found = [self.live(&lamb_groups())?, self.live(&adamw_groups())?];
        assert!(found == expected, "the retries gave other bits than an undisturbed run");
        assert!(self.failures > 0, "memory never ran out");
        Ok(Verdict::Held(format!(
            "{} failures changed nothing, and the retries gave the same bits",
            self.failures
        )))
    }
}

pub fn each_allocation() -> Fallible<Verdict> {
    let (device, mut ration) = (subject::open()?, Ration::default());
    Life::new(&ration.apply_to(device.clone()), &mut ration)?.matches(&device)
}

/// The backend's own allocator fails, and with it whatever the backend allocates for itself.
pub fn full_device() -> Fallible<Verdict> {
    let device = subject::open()?;
    let (kind, is_wgpu) = (device.info().kind, subject::is_of("wgpu"));
    if subject::is_of("cpu") || kind == DeviceKind::Software {
        return full_address_space(&device);
    }
    if is_wgpu {
        return Ok(Verdict::Skipped("an adapter's driver may spill into the host's memory".into()));
    }
    // A stand-in builds its kernels in the shortage too. A vendor's BLAS cannot start there, and has its own error.
    let short = if kind == DeviceKind::StandIn { subject::open()? } else { device.clone() };
    Life::new(&short, &mut Ballast::new(&short))?.matches(&device)
}

/// Where the device's memory is the host's, only large requests are refused: Rust aborts if a small one is.
fn full_address_space(device: &Device) -> Fallible<Verdict> {
    const LEN: usize = 48 << 20;
    let mut plenty = Plenty;
    let mut life = Life::new(device, &mut plenty)?;
    let (expected, param) = (life.live(&lamb_groups())?, [zeros(device, DType::F32, &[LEN])?]);
    let optimizer = || AdamW::new(device, &param, AdamWConfig::default());
    device.synchronize()?;

    limit_address_space(Some((kibibytes_in("/proc/self/status", "VmSize:")? << 10) + 2 * LEN as u64))?;
    let refused = optimizer().map(drop);
    let found = life.live(&lamb_groups());
    limit_address_space(None)?;
    assert!(matches!(refused, Err(Error::OutOfMemory { bytes, .. }) if bytes == 4 * LEN), "{refused:?}");
    assert!(found? == expected, "training gave other bits after the failure");
    assert_eq!(optimizer()?.step_count()?, 0);
    Ok(Verdict::Held("state too large for a limited address space was refused, and training went on".into()))
}

/// `None` lifts the limit as far as this process may.
fn limit_address_space(bytes: Option<u64>) -> Fallible<()> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call is given one live limit.
    let is_set = unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &mut limit);
        limit.rlim_cur = bytes.unwrap_or(limit.rlim_max);
        libc::setrlimit(libc::RLIMIT_AS, &limit) == 0
    };
    if is_set { Ok(()) } else { Err(std::io::Error::last_os_error().into()) }
}
