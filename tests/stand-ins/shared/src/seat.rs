//! One rank's part in one collective.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::{Call, Collective, Member};

/// What the other ranks see of it.
pub(crate) struct Offer {
    call: Call,
    input: OnceLock<Vec<u8>>,
}

/// A call on its way through a stream.
pub struct Seat {
    member: Member,
    own: Arc<Offer>,
    all: OnceLock<Vec<Arc<Offer>>>,
    /// Whether a rank has left without making the call.
    is_deserted: AtomicBool,
}

impl Seat {
    /// Checks what one rank can check alone, except that the memory exists.
    pub fn new(member: &Member, call: Call) -> Result<Arc<Self>, String> {
        let own = Arc::new(Offer { call, input: OnceLock::new() });
        let seat =
            Self { member: member.clone(), own, all: OnceLock::new(), is_deserted: AtomicBool::new(false) };
        let ((from, from_bytes), (to, to_bytes)) = (seat.input(), seat.output());
        let own_part = (member.rank * seat.part_bytes()) as u64;
        let is_in_place = match call.collective {
            Collective::Broadcast { root } if root >= member.ranks => {
                return Err(format!("{root} is no rank"));
            }
            Collective::ReduceScatter(_) => to == from + own_part,
            Collective::AllGather => from == to + own_part,
            _ => from == to,
        };
        if !is_in_place && from < to + to_bytes as u64 && to < from + from_bytes as u64 {
            return Err("the buffers overlap, but not in place".into());
        }
        if !(from | to).is_multiple_of(call.element.bytes() as u64) {
            return Err(format!("{from:#x} or {to:#x} is not aligned for {:?}", call.element));
        }
        Ok(Arc::new(seat))
    }

    fn part_bytes(&self) -> usize {
        self.own.call.count * self.own.call.element.bytes()
    }

    /// The address and size of the input.
    pub fn input(&self) -> (u64, usize) {
        let scatters = matches!(self.own.call.collective, Collective::ReduceScatter(_));
        (self.own.call.from, self.part_bytes() * if scatters { self.member.ranks } else { 1 })
    }

    /// The address and size of the output.
    pub fn output(&self) -> (u64, usize) {
        let gathers = self.own.call.collective == Collective::AllGather;
        (self.own.call.to, self.part_bytes() * if gathers { self.member.ranks } else { 1 })
    }

    /// Waits for the other ranks' calls. The caller has queued both steps, and holds no lock.
    pub fn meet(&self) -> Result<(), String> {
        let Some(all) = self.member.meet(Arc::clone(&self.own))? else {
            self.is_deserted.store(true, Ordering::Relaxed);
            return Ok(());
        };
        let terms = |offer: &Offer| (offer.call.collective, offer.call.element, offer.call.count);
        if let Some(other) = all.iter().find(|other| terms(other) != terms(&self.own)) {
            return Err(format!("this rank calls {:?}, and another {:?}", terms(&self.own), terms(other)));
        }
        self.all.get_or_init(|| all);
        Ok(())
    }

    /// Whether the second step waits for a rank that has left. It does so until this one leaves too, by an abort.
    pub fn is_stuck(&self) -> bool {
        self.is_deserted.load(Ordering::Relaxed) && !self.member.has_left()
    }

    /// The first step.
    pub fn give(&self, input: &[u8]) {
        self.own.input.get_or_init(|| input.to_vec());
    }

    /// Each rank's stream, and a test of whether that has taken the first step.
    pub fn streams(&self) -> impl Iterator<Item = (usize, impl Fn() -> bool)> {
        self.all.get().into_iter().flatten().map(|offer| (offer.call.stream, || offer.input.get().is_some()))
    }

    /// The second step: what the output is to hold.
    pub fn result(&self) -> Result<Vec<u8>, String> {
        if self.is_stuck() {
            return Err("this would wait for ever, for a rank that has left".into());
        }
        // An aborted collective ends with garbage and no error.
        if self.is_deserted.load(Ordering::Relaxed) {
            return Ok(vec![0xff; self.output().1]);
        }
        let all = self.all.get().ok_or("the ranks did not agree on a collective")?;
        let inputs = all.iter().map(|offer| offer.input.get().map(Vec::as_slice)).collect::<Option<Vec<_>>>();
        let inputs = inputs.ok_or("another rank failed before a collective")?;
        let (Call { collective, element, .. }, part) = (self.own.call, self.part_bytes());
        Ok(match collective {
            Collective::AllReduce(reduction) => element.reduce(reduction, &inputs),
            Collective::ReduceScatter(reduction) => {
                element.reduce(reduction, &inputs)[self.member.rank * part..][..part].to_vec()
            }
            Collective::AllGather => inputs.concat(),
            Collective::Broadcast { root } => inputs[root].to_vec(),
        })
    }
}
