//! How the threads of `team/stripes.wgsl` share a matrix.

use crate::capabilities::Capabilities;
use crate::dispatch::{STRIPE_THREADS, THREADS, quads_each, team_for};

/// The quads that a thread holds of a narrow row, and of each stripe of one that is too wide.
pub(crate) const HELD: usize = 4;
/// So many neighbours read a whole cache line of 16-bit data.
const NARROW_TEAM: usize = 8;
const MAX_TEAM: usize = 512;
/// Teams up to this size fetch weights before their reductions. Larger ones have no registers to spare.
const EARLY_TEAM: usize = 32;
/// The most that the workgroups' partial results of one reduction take.
pub(crate) const PARTS_BYTES: usize = 12 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Teams {
    pub size: usize,
    /// The quads of a stripe that each member holds.
    pub held: usize,
    /// Whether a row is one stripe.
    pub fits: bool,
}

impl Teams {
    /// Teams that hold a whole row if they can, and grow once a member has `most_held` quads.
    pub fn on_rows(capabilities: &Capabilities, shape @ [_, width]: [usize; 2], most_held: usize) -> Self {
        let (quads, each) = (width.div_ceil(4), |wanted| quads_each(shape, wanted));
        let largest = if capabilities.threads >= MAX_TEAM { MAX_TEAM } else { THREADS };
        let size = team_for(quads, each(most_held), largest).max(team_for(quads, HELD, NARROW_TEAM));
        Self::holding(size, quads, 2 * each(HELD), each(HELD))
    }

    /// For work in which no stripe needs another.
    pub fn on_stripes(shape @ [_, width]: [usize; 2]) -> Self {
        let (quads, held) = (width.div_ceil(4), quads_each(shape, HELD));
        Self::holding(
            team_for(quads, held, STRIPE_THREADS).max(team_for(quads, 1, NARROW_TEAM)),
            quads,
            held,
            held,
        )
    }

    fn holding(size: usize, quads: usize, most: usize, otherwise: usize) -> Self {
        let needed = quads.div_ceil(size);
        // An even number can move in pairs.
        let held = if needed > 1 { needed.next_multiple_of(2) } else { 1 };
        Self { size, held: if needed <= most { held } else { otherwise }, fits: needed <= most }
    }

    /// In elements.
    pub fn stripe(self) -> usize {
        self.size * self.held * 4
    }

    pub fn in_workgroup(self) -> usize {
        (STRIPE_THREADS / self.size).max(1)
    }

    pub fn fetch_early(self) -> bool {
        self.fits && self.size <= EARLY_TEAM
    }

    /// The workgroups of a persistent kernel that sums columns: as many as the registers of an H200 hold at once.
    pub fn resident_workgroups(self) -> usize {
        let threads = match self.held {
            ..=4 => 4 << 14,
            5..=6 => 3 << 14,
            _ => 2 << 14,
        };
        threads / (self.in_workgroup() * self.size)
    }
}
