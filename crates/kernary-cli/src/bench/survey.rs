//! One shape of each benchmark, for `kernary doctor`.

use std::time::Instant;

use anyhow::Result;
use kernary::Device;

use super::{Problem, Session, table, with_ceilings};

/// Gives `line` each result, and starts nothing after `deadline`. Returns how many failed.
pub fn survey(device: &Device, deadline: Instant, mut line: impl FnMut(&str) -> Result<()>) -> Result<usize> {
    let mut session = Session::new(device)?;
    let first_shape = |benchmark: &'static table::Benchmark| {
        Problem::new(benchmark, benchmark.shapes.defaults(session.on_cpu).into_iter().next()?)
    };
    // If time runs out, each op has had a turn before any has its second.
    let (mut selected, mut turns) = (Vec::new(), Vec::new());
    for problem in table::all().filter_map(first_shape) {
        let op = problem.benchmark.op.split('.').next();
        selected.push((turns.iter().filter(|&&earlier| earlier == op).count(), problem));
        turns.push(op);
    }
    selected.sort_by_key(|(turn, _)| *turn);
    let problems =
        with_ceilings(&Vec::from_iter(selected.into_iter().map(|(_, problem)| problem)), session.on_cpu)?;

    line(&Session::heading())?;
    for (done, problem) in problems.iter().enumerate() {
        if Instant::now() > deadline {
            line(&format!("Time ran out before {} of {} benchmarks", problems.len() - done, problems.len()))?;
            break;
        }
        let timed = session.rows.len();
        let mut text = session.time(problem);
        if let Some(row) = session.rows.get(timed) {
            text.extend(row.grade.map(|grade| format!(", {grade}")));
            text.extend(row.estimate_us.map(|us| format!(", estimated at {us:.1} µs")));
        }
        line(&text)?;
    }
    Ok(session.failed)
}
