//! What the stand-ins have in common. It shares nothing with any backend.
//!
//! The ranks of a collective are threads of one process. A call returns once every rank has made it, which the
//! vendors' headers allow, and moves no data. That happens in two steps on each rank's stream, when something waits
//! for one: [`Seat::give`] takes a copy of the input, and [`Seat::result`] combines the copies.
//!
//! Where a real library would hang or corrupt memory, because the ranks' calls differ or one never comes, this
//! returns a reason. After a rank has [left](Member::leave), the others' calls succeed and their streams are
//! [stuck](Seat::is_stuck).

mod call;
mod group;
mod half;
mod seat;

pub use call::{Call, Collective, Element, Reduction};
pub use group::{Member, new_group};
pub use half::{Binary16, Brain16, Half};
pub use seat::Seat;
