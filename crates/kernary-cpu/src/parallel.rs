//! Sharing tasks among threads.
//!
//! How work is cut into tasks depends on the shapes alone, and partial sums are added in the order of their
//! tasks, so results do not depend on the number of threads or on which thread takes which task.

use std::sync::{Mutex, PoisonError};

use kernary_core::{Error, Result};

use crate::threads::Threads;

/// Elements in a task: enough to dwarf the cost of taking it from the queue.
pub(crate) const GRAIN: usize = 1 << 15;

/// Work on fewer elements ends in about the time that a sleeping thread takes to wake.
pub(crate) const WORTH_THREADS: usize = 1 << 18;

/// The most partial sums that one reduction keeps.
pub(crate) const MAX_PARTS: usize = 64;

/// How many rows of `width` elements make a task.
pub(crate) fn rows_per_task(width: usize) -> usize {
    // A row costs about 32 elements however short it is.
    (GRAIN / width.max(32)).max(1)
}

/// The items in each part when a reduction over `len` is cut into parts of `least` or more.
pub(crate) fn part_len(len: usize, least: usize) -> usize {
    len.div_ceil(MAX_PARTS).next_multiple_of(least).max(least)
}

/// The items of an optional iterator, to be zipped with others: `None` for ever if it is absent.
pub(crate) fn or_none<I: Iterator>(mut items: Option<I>) -> impl Iterator<Item = Option<I::Item>> {
    std::iter::repeat_with(move || items.as_mut()?.next())
}

/// Runs every task, on the calling thread alone unless they add up to many `elements`.
pub(crate) fn for_each<T>(elements: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
    let threads = if elements < WORTH_THREADS { 1 } else { Threads::current().count() };
    let threads = threads.min(tasks.size_hint().1.unwrap_or(usize::MAX)).min(elements / GRAIN);
    let queue = Mutex::new(tasks);
    let take = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    Threads::current().run(threads, &|| {
        while let Some(task) = take() {
            run(task);
        }
    });
}

/// As [`for_each`]. Every task runs even if some fail, and the error is that of the earliest.
pub(crate) fn try_for_each<T>(
    elements: usize,
    tasks: impl Iterator<Item = T> + Send,
    run: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let earliest = Mutex::new(None::<(usize, Error)>);
    for_each(elements, tasks.enumerate(), |(position, task)| {
        if let Err(error) = run(task) {
            let mut earliest = earliest.lock().unwrap_or_else(PoisonError::into_inner);
            if earliest.as_ref().is_none_or(|(other, _)| position < *other) {
                *earliest = Some((position, error));
            }
        }
    });
    earliest.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), |(_, error)| Err(error))
}

/// The sums of what up to [`MAX_PARTS`] tasks return.
pub(crate) fn sum<T, const N: usize>(
    elements: usize,
    mut tasks: impl Iterator<Item = T> + Send,
    run: impl Fn(T) -> [f64; N] + Sync,
) -> [f64; N] {
    let mut parts = [[0.0; N]; MAX_PARTS];
    for_each(elements, parts.iter_mut().zip(&mut tasks), |(part, task)| *part = run(task));
    assert!(tasks.next().is_none(), "a reduction has more than {MAX_PARTS} parts");
    std::array::from_fn(|which| parts.iter().map(|part| part[which]).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_and_the_earliest_error_wins() {
        let mut done = [false; 1000];
        let result = try_for_each(usize::MAX, done.iter_mut().enumerate(), |(task, done)| {
            *done = true;
            if task % 100 == 37 { Err(Error::invalid("task", task.to_string())) } else { Ok(()) }
        });
        assert_eq!(result.unwrap_err().to_string(), "task: 37");
        assert!(done.iter().all(|done| *done));
    }

    #[test]
    fn parts_are_bounded_in_number() {
        for len in [0, 1, 63, 64, 65, 4097, 1 << 30] {
            assert!(len.min(1) <= usize::div_ceil(len, part_len(len, 7)));
            assert!(usize::div_ceil(len, part_len(len, 7)) <= MAX_PARTS);
        }
    }
}
