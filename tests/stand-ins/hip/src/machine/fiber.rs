//! Stacks, and switches between them. A fiber holds only a kernel's frames and those of a builtin, none of
//! which owns anything, so it can be abandoned at any instruction.

use std::arch::naked_asm;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::MAX_THREADS;
use super::block::Meeting;
use crate::pages::{PAGE, Pages};
use crate::status::Result;

/// A stack with its guard.
const STACK_BYTES: usize = 256 << 10;
const GUARD_BYTES: usize = 64 << 10;
const ALL_STACKS_BYTES: usize = MAX_THREADS * STACK_BYTES;

static LOWEST_STACK: AtomicUsize = AtomicUsize::new(0);
/// Where the two sides of the last switches left their registers.
static SCHEDULER: AtomicUsize = AtomicUsize::new(0);
static SUSPENDED: AtomicUsize = AtomicUsize::new(0);

/// What a fiber hands to the scheduler, if not the address of a [`Meeting`].
const FINISHED: usize = 0;
const ABANDONED: usize = 1;

pub(super) struct Stacks {
    pages: Pages,
    /// The last to be freed is the next to be used, so threads that never wait share one warm stack.
    free: Vec<usize>,
}

pub(super) struct Fiber {
    stack: usize,
    registers: usize,
}

/// Why a fiber is no longer running.
pub(super) enum Stop {
    Waits(Meeting),
    Finished,
    Abandoned,
}

impl Stacks {
    pub fn new() -> Result<Self> {
        let pages = Pages::new(ALL_STACKS_BYTES, PAGE)?;
        for stack in 0..MAX_THREADS {
            pages.allow_part(stack * STACK_BYTES, GUARD_BYTES, libc::PROT_NONE)?;
        }
        LOWEST_STACK.store(pages.address, Relaxed);
        Ok(Self { pages, free: (0..MAX_THREADS).collect() })
    }

    /// A fiber that will call the C function at `function` with two arguments.
    pub fn spawn(&mut self, function: usize, [first, second]: [usize; 2]) -> Fiber {
        let stack = self.free.pop().expect("a block has no more threads than there are stacks");
        // Staggered, or the tops of all stacks would compete for the same cache sets.
        let top = self.pages.address + (stack + 1) * STACK_BYTES - stack * 576 % (4 * PAGE);
        // As `land` pops them. A frame pointer of 0 ends the chain of frames.
        let frame = [0, 0, second, first, function, 0, begin as *const () as usize];
        let registers = top - size_of_val(&frame);
        // SAFETY: this is the aligned top of a stack that no fiber has.
        unsafe { (registers as *mut [usize; 7]).write(frame) };
        Fiber { stack, registers }
    }

    pub fn reclaim(&mut self, fiber: Fiber) {
        self.free.push(fiber.stack);
    }
}

impl Fiber {
    /// Runs the fiber on, with `reply` as the result of its [`suspend`].
    ///
    /// # Safety
    /// The caller must hold the machine, and the fiber must be new or waiting.
    pub unsafe fn resume(&mut self, reply: u32) -> Stop {
        // SAFETY: the fiber's registers are where it left them, and a meeting lives until it is resumed.
        unsafe {
            match switch(SCHEDULER.as_ptr(), self.registers, reply as usize) {
                FINISHED => Stop::Finished,
                ABANDONED => Stop::Abandoned,
                meeting => {
                    self.registers = SUSPENDED.load(Relaxed);
                    Stop::Waits(*(meeting as *const Meeting))
                }
            }
        }
    }
}

/// Waits for the scheduler's reply.
///
/// # Safety
/// This must be called on a fiber.
pub(super) unsafe fn suspend(meeting: &Meeting) -> u32 {
    // SAFETY: a fiber runs only while the scheduler waits in `resume`.
    unsafe { switch(SUSPENDED.as_ptr(), SCHEDULER.load(Relaxed), &raw const *meeting as usize) as u32 }
}

/// If a signal interrupted a fiber, makes its handler return to the scheduler instead, and says so.
pub(super) fn abandon(interrupted: &mut libc::ucontext_t) -> bool {
    let registers = &mut interrupted.uc_mcontext.gregs;
    let height = (registers[libc::REG_RSP as usize] as usize).wrapping_sub(LOWEST_STACK.load(Relaxed));
    if height > ALL_STACKS_BYTES {
        return false;
    }
    registers[libc::REG_RSP as usize] = SCHEDULER.load(Relaxed) as i64;
    registers[libc::REG_RAX as usize] = ABANDONED as i64;
    registers[libc::REG_RIP as usize] = land as *const () as i64;
    true
}

/// Saves the registers that a call preserves, and returns `value` from the `switch` that saved those at `to`.
#[unsafe(naked)]
unsafe extern "C" fn switch(saved: *mut usize, to: usize, value: usize) -> usize {
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rdi], rsp; mov rsp, rsi; mov rax, rdx",
        "jmp {land}",
        land = sym land,
    )
}

#[unsafe(naked)]
unsafe extern "C" fn land() {
    naked_asm!("pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp", "ret")
}

#[unsafe(naked)]
unsafe extern "C" fn begin() {
    naked_asm!(
        "mov rdi, r12; mov rsi, r13; call rbx",
        "mov rsp, [rip + {scheduler}]; mov eax, {finished}",
        "jmp {land}",
        scheduler = sym SCHEDULER,
        finished = const FINISHED,
        land = sym land,
    )
}
