//! Copies, casts and fills.

use kernary_core::ops::{copy, fill};

use super::OpGraph;

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        OpGraph::new("copy/elementary", &copy::OP, &[copy::SRC, copy::DST], |s| {
            let (src, dst) = (s.region(copy::SRC), s.region(copy::DST));
            let value = s.load(&src, &[src.len()]);
            s.put(&dst, if src.elem == dst.elem { value } else { value.float().cast(dst.elem) });
        }),
        OpGraph::new("fill/elementary", &fill::OP, &[fill::DST, fill::VALUE], |s| {
            let dst = s.region(fill::DST);
            s.put(&dst, s.scalar(fill::VALUE).cast(dst.elem).broadcast(&[dst.len()]));
        }),
    ]
}
