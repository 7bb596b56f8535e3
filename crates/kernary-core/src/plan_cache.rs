//! The built kernels that a target keeps. Compiled modules outlive them, so an eviction costs no compile.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;

use crate::problem::{Problem, Spec};
use crate::target::Built;

/// A problem and its kernel take memory for each tensor, so the bound counts those.
const MOST_TENSORS: usize = 1 << 18;
/// What any problem counts as, which leaves room for 4096.
const LEAST_WEIGHT: usize = MOST_TENSORS / 4096;
/// However long its lists, one problem does not push out all the others.
const MOST_WEIGHT: usize = MOST_TENSORS / 8;

pub(crate) struct PlanCache(Mutex<Entries>);

struct Entries {
    by_problem: LruCache<Problem, Arc<Built>, foldhash::fast::RandomState>,
    weight: usize,
}

fn weight(problem: &Problem) -> usize {
    let listed = problem.specs.iter().map(|spec| if let Spec::List(list) = spec { list.len() } else { 0 });
    listed.sum::<usize>().clamp(LEAST_WEIGHT, MOST_WEIGHT)
}

impl PlanCache {
    pub fn new() -> Self {
        Self(Mutex::new(Entries {
            by_problem: LruCache::unbounded_with_hasher(Default::default()),
            weight: 0,
        }))
    }

    pub fn get(&self, problem: &Problem) -> Option<Arc<Built>> {
        self.entries().by_problem.get(problem).cloned()
    }

    pub fn put(&self, problem: Problem, built: Arc<Built>) {
        // Dropped after the lock is released, since a kernel's destructor may wait for its device.
        let mut evicted = Vec::new();
        let mut entries = self.entries();
        let added = weight(&problem);
        match entries.by_problem.put(problem, built) {
            Some(built_by_another_thread) => evicted.push(built_by_another_thread),
            None => entries.weight += added,
        }
        while entries.weight > MOST_TENSORS
            && let Some((oldest, built)) = entries.by_problem.pop_lru()
        {
            entries.weight -= weight(&oldest);
            evicted.push(built);
        }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
