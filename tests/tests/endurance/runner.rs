//! Giving each scenario its process, and counting the verdicts.

use std::env;
use std::error::Error;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use crate::{cache, subject};

/// In a child: the name of its scenario, or [`cache::WORKER`].
const ROLE: &str = "ENDURANCE_ROLE";
const SKIPPED: u8 = 77;
/// A process that takes this long has hung.
const PATIENCE_SECONDS: u32 = 900;

pub type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;
pub type Scenario = (&'static str, fn() -> Fallible<Verdict>);

/// A scenario fails by an error or a panic.
pub enum Verdict {
    /// With what was seen.
    Held(String),
    /// With the reason.
    Skipped(String),
}

pub fn this_program_as(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().expect("the program has a path"));
    command.env(ROLE, role).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::inherit());
    command
}

pub fn main(scenarios: &[Scenario]) -> ExitCode {
    let outcome = match env::var(ROLE) {
        Ok(role) => play(&role, scenarios),
        Err(_) => run_selected(scenarios),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).unwrap_or(ExitCode::FAILURE)
}

fn play(role: &str, scenarios: &[Scenario]) -> Fallible<ExitCode> {
    // SAFETY: this touches no memory.
    unsafe { libc::alarm(PATIENCE_SECONDS) };
    if role == cache::WORKER {
        return cache::work().map(|()| ExitCode::SUCCESS);
    }
    let (_, scenario) =
        scenarios.iter().find(|(name, _)| *name == role).ok_or("there is no such scenario")?;
    let (text, code) = match scenario()? {
        Verdict::Held(figures) => (figures, 0),
        Verdict::Skipped(reason) => (reason, SKIPPED),
    };
    println!("{text}");
    Ok(code.into())
}

/// The scenarios that the arguments select. `cargo test` gives every test program the same ones.
fn selected(scenarios: &[Scenario]) -> Vec<&'static str> {
    let (mut arguments, mut wanted, mut unwanted) = (env::args().skip(1), Vec::new(), Vec::new());
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--list" | "--ignored" => return Vec::new(),
            "--skip" => unwanted.extend(arguments.next()),
            "--test-threads" | "--color" | "--format" | "--logfile" | "-Z" => drop(arguments.next()),
            option if option.starts_with('-') => {
                unwanted.extend(option.strip_prefix("--skip=").map(String::from))
            }
            _ => wanted.push(argument),
        }
    }
    let has_any = |name: &str, words: &[String]| words.iter().any(|word| name.contains(word));
    let names = scenarios.iter().map(|(name, _)| *name);
    names.filter(|name| (wanted.is_empty() || has_any(name, &wanted)) && !has_any(name, &unwanted)).collect()
}

fn run_selected(scenarios: &[Scenario]) -> Fallible<ExitCode> {
    let names = selected(scenarios);
    if names.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    let (cache, [mut held, mut failed, mut skipped]) = (tempfile::tempdir()?, [0; 3]);
    for name in names {
        let (start, mut command) = (Instant::now(), this_program_as(name));
        let output =
            command.env("KERNARY_CACHE_DIR", cache.path()).envs(subject::SMALL_STAND_INS).output()?;
        let (verdict, count) = match output.status.code().map(u8::try_from) {
            Some(Ok(0)) => ("ok".into(), &mut held),
            Some(Ok(SKIPPED)) => ("skipped".into(), &mut skipped),
            _ => (format!("FAILED with {}", output.status), &mut failed),
        };
        *count += 1;
        let (seconds, text) = (start.elapsed().as_secs_f32(), String::from_utf8_lossy(&output.stdout));
        println!("{name}: {verdict} ({seconds:.1} s): {}", text.trim());
    }
    println!("endurance on {}: {held} passed, {failed} failed, {skipped} skipped", subject::name());
    Ok(u8::from(failed > 0).into())
}
