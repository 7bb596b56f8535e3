//! The norm of a list: a sum of squares for each batch, and then the root of their sum.

use kernary_core::ops::grad_norm::*;

use super::OpGraph;
use super::tensor_list::batches;
use crate::graph::{Elem, Float};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 1] {
    [OpGraph::new("grad_norm/elementary", &OP, &[GRADS, NORM], grad_norm)]
}

fn grad_norm(s: &Step<'_>) {
    let batches = batches(s.p, &[GRADS]);
    let sums = s.buffer(Elem::F32, batches.len());
    for (position, batch) in batches.iter().enumerate() {
        s.earlier(|s| {
            let grads = batch.iter().map(|&index| s.member(GRADS, index));
            let squares: Vec<_> =
                grads.map(|grad| s.load(&grad, &[grad.len()]).float().square().total()).collect();
            s.put(&sums.element(position), Float::concat(0, &squares).total().raw());
        });
    }
    s.write(NORM, s.load(&sums, &[batches.len()]).float().total().sqrt());
}
