//! Which threads a launch runs on.

use std::cell::Cell;
use std::sync::{Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// Those of the current rayon pool.
    Callers,
    /// This many, counting the calling thread.
    Own(usize),
}

thread_local! {
    /// Those of the launch that this thread is making. A pool's own threads keep the default, which is that pool.
    static CURRENT: Cell<Threads> = const { Cell::new(Threads::Callers) };
}

impl Threads {
    /// Starts them now, so that a launch need not.
    pub(crate) fn own(count: usize) -> Result<Self, ThreadPoolBuildError> {
        if count > 1 {
            pool(count - 1)?;
        }
        Ok(Self::Own(count))
    }

    pub(crate) fn current() -> Self {
        CURRENT.get()
    }

    /// Makes them current for the length of `work`, which stays on this thread.
    pub(crate) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(self);
        let result = work();
        CURRENT.set(outer);
        result
    }

    pub(crate) fn count(self) -> usize {
        match self {
            Self::Callers => rayon::current_num_threads(),
            Self::Own(count) => count,
        }
    }

    /// Runs `work` on `copies` of them at once. Not generic, so that rayon's machinery is compiled once.
    pub(crate) fn run(self, copies: usize, work: &(dyn Fn() + Sync)) {
        if copies <= 1 {
            return work();
        }
        match self {
            Self::Callers => rayon::in_place_scope(|scope| share(scope, copies, work)),
            Self::Own(count) => match pool(count - 1) {
                Ok(pool) => pool.in_place_scope(|scope| share(scope, copies, work)),
                // Only in a forked child that may start no threads.
                Err(_) => work(),
            },
        }
    }
}

fn share<'a>(scope: &rayon::Scope<'a>, copies: usize, work: &'a (dyn Fn() + Sync)) {
    (1..copies).for_each(|_| scope.spawn(move |_| work()));
    work();
}

/// The process's one pool of this size, which every device with that policy shares.
fn pool(threads: usize) -> Result<&'static ThreadPool, ThreadPoolBuildError> {
    /// Each with the process that made it, since a forked child has the pools but none of their threads.
    static POOLS: Mutex<Vec<(u32, &ThreadPool)>> = Mutex::new(Vec::new());

    let (process, mut pools) = (std::process::id(), POOLS.lock().unwrap_or_else(PoisonError::into_inner));
    let fits =
        |(owner, pool): &&(u32, &ThreadPool)| *owner == process && pool.current_num_threads() == threads;
    if let Some(&(_, pool)) = pools.iter().find(fits) {
        return Ok(pool);
    }
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|n| format!("kernary-cpu-{n}"));
    let pool: &ThreadPool = Box::leak(Box::new(builder.build()?));
    pools.push((process, pool));
    Ok(pool)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::parallel;

    #[test]
    fn work_runs_on_exactly_the_threads_asked_for() {
        for count in [1, 2, 5] {
            let (seen, all_at_once) = (Mutex::new(HashSet::new()), Barrier::new(count));
            Threads::own(count).unwrap().enter(|| {
                parallel::for_each(usize::MAX, 0..20 * count, |_| {
                    seen.lock().unwrap().insert(thread::current().id());
                    all_at_once.wait();
                })
            });
            assert_eq!(seen.into_inner().unwrap().len(), count);
        }
    }
}
