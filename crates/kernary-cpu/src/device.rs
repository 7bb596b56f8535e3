//! The CPU as an accelerator. Its queue is the calling thread: work has finished when a launch returns.
#![allow(unsafe_code, reason = "the backend's traits are unsafe to implement")]

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use kernary_core::backend::{
    Accelerator, Allocation, Choice, DeviceInfo, Frame, Kernel, KernelDef, Mem, OpDef, Problem, Stream,
};
use kernary_core::policy::Policy;
use kernary_core::{Error, Fault, Result, Target};

use crate::kernels::{self, CpuKernel};
use crate::operands::Operands;
use crate::simd::Isa;
use crate::threads::Threads;
use crate::{NAME, formula, memory, policy};

type FirstFault = Arc<Mutex<Option<Fault>>>;

pub(crate) struct Cpu {
    info: DeviceInfo,
    target: Target,
    isa: Isa,
    threads: Threads,
    fault: FirstFault,
}

impl Drop for Cpu {
    fn drop(&mut self) {
        memory::release_idle();
    }
}

impl Cpu {
    pub(crate) fn new(policy: Policy) -> Result<Self> {
        let (isa, threads) = (policy::isa(&policy)?, policy::threads(&policy)?);
        let model = format!("{} processor, {} threads", std::env::consts::ARCH, threads.count());
        let mut info = DeviceInfo::new(NAME, model, isa.name());
        info.memory_bytes = memory::usable_bytes();
        info.details.push(("threads".into(), threads.count().to_string()));
        let fault = FirstFault::default();
        Ok(Self {
            info,
            target: Target::with_policy(NAME, kernels(isa, threads, &fault), policy)?
                .with_profile(crate::profile()),
            isa,
            threads,
            fault,
        })
    }
}

pub(crate) fn kernels(isa: Isa, threads: Threads, fault: &FirstFault) -> Vec<KernelDef> {
    let define = |&kernel: &&'static CpuKernel| {
        let fault = Arc::clone(fault);
        KernelDef::new(kernel.name, kernel.op, kernel.slots(), move |problem| {
            let needs = (kernel.accept)(problem)?;
            let (problem, fault) = (problem.clone(), Arc::clone(&fault));
            let built = Built { kernel, problem, scratch_bytes: needs.scratch_bytes, isa, threads, fault };
            let choice = Choice::new(|| Ok(built));
            Ok(needs.packed_layout.into_iter().fold(choice, Choice::with_packed_layout))
        })
    };
    kernels::ALL.iter().map(define).chain(formula::kernels(isa, threads)).collect()
}

pub(crate) fn require_own_stream(op: &OpDef, frame: &Frame<'_>) -> Result<()> {
    if frame.stream() == Stream::Own {
        return Ok(());
    }
    let message = format!("`stream` is {:?}, but must be `Stream::Own` on the CPU", frame.stream());
    Err(Error::invalid(op.name(), message))
}

struct Built {
    kernel: &'static CpuKernel,
    problem: Problem,
    scratch_bytes: usize,
    isa: Isa,
    threads: Threads,
    fault: FirstFault,
}

impl Kernel for Built {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        require_own_stream(self.kernel.op, frame)?;
        // SAFETY: our caller vouches that the frame matches this problem and has this much scratch.
        let operands = unsafe { Operands::new(&self.problem, frame, self.scratch_bytes) };
        match self.threads.enter(|| (self.kernel.run)(self.isa, &operands)) {
            Err(Error::Fault(fault)) => {
                self.fault.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(fault);
                Ok(())
            }
            result => result,
        }
    }
}

// SAFETY: work finishes before the call that queues it returns, so it is in order. Kernels are safe code and
// reach memory only through `Operands`, which keeps them to their layouts and to the slots they may write.
unsafe impl Accelerator for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(self.threads.enter(|| memory::Buffer::zeroed(self.isa, bytes))?))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        // SAFETY: the caller borrows `dst` exclusively for this many bytes, so it is not part of `src`.
        unsafe { ptr::copy_nonoverlapping(src.as_ptr(), memory::pointer(dst), src.len()) };
        Ok(())
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        // SAFETY: `src` is live for this many bytes, and `dst` is exclusive.
        unsafe { ptr::copy_nonoverlapping(memory::pointer(src), dst.as_mut_ptr(), dst.len()) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn works_in_host_memory(&self) -> bool {
        true
    }

    fn take_fault(&self) -> Option<Fault> {
        self.fault.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}
