//! What passed, what failed and what could not run.

use std::fmt::Display;
use std::time::Instant;

use anyhow::{Result, ensure};

/// Every check runs, whatever became of the earlier ones.
pub struct Checklist {
    strict: bool,
    /// Checks whose names lack this text are left out.
    only: String,
    passed: Vec<String>,
    failed: Vec<String>,
    not_run: Vec<String>,
}

impl Checklist {
    pub fn new(strict: bool, only: &str) -> Self {
        Self { strict, only: only.into(), passed: Vec::new(), failed: Vec::new(), not_run: Vec::new() }
    }

    pub fn check(&mut self, name: &str, check: impl FnOnce() -> Result<()>) {
        if name.contains(&self.only) {
            let start = Instant::now();
            if self.prepare(name, check).is_some() {
                self.passed.push(format!("{name} ({} s)", start.elapsed().as_secs()));
            }
        }
    }

    /// A step that checks depend on. It always runs, and counts only if it fails.
    pub fn prepare<T>(&mut self, name: &str, step: impl FnOnce() -> Result<T>) -> Option<T> {
        println!("\n==> {name}");
        let result = step();
        if let Err(error) = &result {
            println!("FAILED: {error:#}");
            self.failed.push(format!("{name}: {error:#}"));
        }
        result.ok()
    }

    /// A check that needs something optional. `present` says how to get it, if it is not there.
    pub fn optional(&mut self, name: &str, present: Result<(), &str>, check: impl FnOnce() -> Result<()>) {
        match present {
            Ok(()) => self.check(name, check),
            Err(advice) => self.missing(name, advice),
        }
    }

    /// Something that could be installed is not. That fails a strict run.
    pub fn missing(&mut self, name: &str, advice: impl Display) {
        let list = if self.strict { &mut self.failed } else { &mut self.not_run };
        list.extend(name.contains(&self.only).then(|| format!("{name}: {advice}")));
    }

    /// The hardware is not there, or a vendor's whole stack that goes with it, which fails no run.
    pub fn no_hardware(&mut self, name: &str, reason: impl Display) {
        self.not_run.extend(name.contains(&self.only).then(|| format!("{name}: {reason}")));
    }

    pub fn finish(self) -> Result<()> {
        let Self { passed, failed, not_run, .. } = &self;
        for (title, lines) in [("Passed", passed), ("Failed", failed), ("Could not run here", not_run)] {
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
    fn a_selection_of_no_checks_fails() {
        let mut list = Checklist::new(false, "lnit");
        list.check("lint", || unreachable!());
        assert!(list.finish().is_err());
    }
}
