//! What passed, what failed and what could not run.

use std::fmt::Display;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::process;

pub trait Check: FnOnce() -> Result<()> + Send + 'static {}
impl<T: FnOnce() -> Result<()> + Send + 'static> Check for T {}

/// A check's line in the summary: `Ok` if it passed.
type Line = Result<String, String>;

/// Every check runs, whatever became of the others.
#[derive(Default)]
pub struct Checklist {
    strict: bool,
    /// Checks whose names lack this text are left out.
    only: String,
    /// Without one, a check runs at once and prints as it goes.
    queue: Option<mpsc::Sender<(String, Box<dyn Check>)>>,
    workers: Vec<JoinHandle<Vec<Line>>>,
    lines: Vec<Line>,
    not_run: Vec<String>,
}

fn run(name: &str, check: impl Check) -> Line {
    let start = Instant::now();
    let result = check().inspect_err(|error| process::say(format_args!("FAILED: {error:#}")));
    result
        .map(|()| format!("{name} ({} s)", start.elapsed().as_secs()))
        .map_err(|error| format!("{name}: {error:#}"))
}

/// Prints the check's output in one piece, once it has ended.
fn run_logged((name, check): (String, Box<dyn Check>)) -> Line {
    println!("started: {name}");
    let (line, log) = process::logged(|| run(&name, check)).map_err(|error| format!("{name}: {error}"))?;
    println!("\n==> {name}\n{log}");
    line
}

impl Checklist {
    pub fn new(strict: bool, only: &str) -> Self {
        Self { strict, only: only.into(), ..Self::default() }
    }

    /// From here on, checks start in order in the background, so many at a time.
    pub fn overlap(&mut self, jobs: usize) {
        let (queue, checks) = mpsc::channel();
        let checks = Arc::new(Mutex::new(checks));
        for _ in 0..jobs {
            let checks = Arc::clone(&checks);
            let next = move || checks.lock().ok()?.recv().ok();
            self.workers.push(thread::spawn(|| std::iter::from_fn(next).map(run_logged).collect()));
        }
        self.queue = Some(queue);
    }

    /// Waits for the checks so far. Each later one has the machine to itself.
    pub fn stop_overlapping(&mut self) {
        self.queue = None;
        for worker in self.workers.drain(..) {
            self.lines.extend(worker.join().unwrap_or_else(|_| vec![Err("a check panicked".into())]));
        }
    }

    pub fn check(&mut self, name: &str, check: impl Check) {
        match &self.queue {
            _ if !name.contains(&self.only) => {}
            Some(queue) => queue.send((name.into(), Box::new(check))).expect("a worker is left"),
            None => {
                println!("\n==> {name}");
                self.lines.push(run(name, check));
            }
        }
    }

    /// A step that checks depend on. It always runs, at once, and counts only if it fails.
    pub fn prepare<T>(&mut self, name: &str, step: impl FnOnce() -> Result<T>) -> Option<T> {
        println!("\n==> {name}");
        step().inspect_err(|error| self.lines.push(Err(format!("{name}: {error:#}")))).ok()
    }

    /// A check that needs something optional. `present` says how to get it, if it is not there.
    pub fn optional(&mut self, name: &str, present: Result<(), &str>, check: impl Check) {
        match present {
            Ok(()) => self.check(name, check),
            Err(advice) => self.missing(name, advice),
        }
    }

    /// Something that could be installed is not. That fails a strict run.
    pub fn missing(&mut self, name: &str, advice: impl Display) {
        if !self.strict {
            return self.no_hardware(name, advice);
        }
        self.lines.extend(name.contains(&self.only).then(|| Err(format!("{name}: {advice}"))));
    }

    /// The hardware is not there, or a vendor's whole stack that goes with it, which fails no run.
    pub fn no_hardware(&mut self, name: &str, reason: impl Display) {
        self.not_run.extend(name.contains(&self.only).then(|| format!("{name}: {reason}")));
    }

    pub fn finish(mut self) -> Result<()> {
        self.stop_overlapping();
        let passed = Vec::from_iter(self.lines.iter().filter_map(|line| line.clone().ok()));
        let (failed, not_run) =
            (Vec::from_iter(self.lines.into_iter().filter_map(Result::err)), &self.not_run);
        for (title, lines) in [("Passed", &passed), ("Failed", &failed), ("Could not run here", not_run)] {
            if !lines.is_empty() {
                println!("\n{title}:\n  {}", lines.join("\n  "));
            }
        }
        println!("\nchecks: {} passed, {} failed, {} skipped", passed.len(), failed.len(), not_run.len());
        ensure!(failed.is_empty(), "some checks failed");
        ensure!(passed.len() + not_run.len() > 0, "no check has {:?} in its name", self.only);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_strict_run_fails_for_a_missing_tool_and_none_for_missing_hardware() {
        let passes = |strict, fill: fn(&mut Checklist)| {
            let mut list = Checklist::new(strict, "");
            fill(&mut list);
            list.finish().is_ok()
        };
        assert!(passes(false, |list| list.optional("lint", Err("install it"), || unreachable!())));
        assert!(!passes(true, |list| list.optional("lint", Err("install it"), || unreachable!())));
        assert!(passes(true, |list| list.no_hardware("card", "there is none")));
        assert!(!passes(false, |list| list.optional("lint", Ok(()), || anyhow::bail!("untidy"))));
    }

    #[test]
    fn checks_overlap_and_a_failure_among_them_counts() {
        let (mut list, (sender, receiver)) = (Checklist::new(false, ""), mpsc::channel());
        list.overlap(2);
        list.check("waits", move || Ok(receiver.recv_timeout(std::time::Duration::from_secs(60))?));
        list.check("signals", move || Ok(sender.send(())?));
        list.check("fails", || anyhow::bail!("untidy"));
        list.stop_overlapping();
        let failed = Vec::from_iter(list.lines.iter().filter_map(|line| line.clone().err()));
        assert_eq!((list.lines.len(), failed), (3, vec!["fails: untidy".to_owned()]));
        assert!(list.finish().is_err());
    }

    #[test]
    fn a_selection_of_no_checks_fails() {
        let mut list = Checklist::new(false, "lnit");
        list.check("lint", || unreachable!());
        assert!(list.finish().is_err());
    }
}
