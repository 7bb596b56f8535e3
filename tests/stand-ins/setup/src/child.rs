//! A test in a process of its own, since a vendor's library is loaded once and reads its settings then.

use std::cell::Cell;
use std::process::{self, Command};
use std::{env, thread};

use crate::StandIn;

/// In a child: which of the test's calls to [`StandIn::run`] it serves.
const TURN: &str = "STAND_IN_TURN";
const FINISHED: &str = "the test on the stand-in has finished";

thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });

impl StandIn {
    /// Runs `body` in a new process that has this stand-in selected, and panics if it fails.
    ///
    /// The process runs the current test again as far as this call, so call it from the test's own thread, and
    /// keep what precedes it free of effects. A test may call it many times. Kernels are cached in an empty
    /// folder unless `KERNARY_CACHE_DIR` is among the settings.
    pub fn run(&self, body: impl FnOnce()) {
        let turn = CALLS.replace(CALLS.get() + 1).to_string();
        match env::var(TURN) {
            Ok(served) if served == turn => {
                body();
                println!("{FINISHED}");
                process::exit(0);
            }
            Ok(_) => {}
            Err(_) => self.start_child(&turn),
        }
    }

    fn start_child(&self, turn: &str) {
        let test = thread::current().name().expect("a test's thread bears its name").to_owned();
        let cache = tempfile::tempdir().expect("a temporary folder");
        let output = Command::new(env::current_exe().expect("the test program has a path"))
            .args([&test, "--exact", "--include-ignored", "--nocapture"])
            .env(TURN, turn)
            .env("KERNARY_CACHE_DIR", cache.path())
            .envs(self.variables().unwrap_or_else(|error| panic!("{error:#}")))
            .output()
            .expect("the test program starts");
        let stdout = String::from_utf8_lossy(&output.stdout);
        print!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "the test ended with {} on {self:?}", output.status);
        assert!(stdout.contains(FINISHED), "the test did not reach its body on {self:?}");
    }
}
