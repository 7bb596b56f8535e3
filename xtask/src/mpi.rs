//! The feature `mpi`, and its programs under Open MPI's `mpirun`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::checklist::Checklist;
use crate::process::{Artifacts, Run, cargo, command};
use crate::training::Training;

/// With the whole workspace selected, only the crates that the feature reaches are built again.
const SELECTION: &str = "--workspace --features kernary-tests/mpi";
/// In this order, saved state is loaded by fewer ranks and by more.
const RANKS: [usize; 3] = [2, 1, 3];
const TIMEOUT_SECONDS: u32 = 180;
/// The status with which a test program reports a failure.
const FAILED_TEST: Option<i32> = Some(101);

/// Ranks on this machine that talk through shared memory, and yield their cores while they wait.
const SETTINGS: [(&str, &str); 8] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_plm", "isolated"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    // Containers forbid one process to read another's memory.
    ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
];

/// Whether the feature can be built and run here, or else what it needs.
pub fn find_tools() -> Result<(), &'static str> {
    let is_present = command("ompi_info", "--version").works() && command("mpicc", "--showme").works();
    is_present.then_some(()).ok_or("install Open MPI (openmpi-bin and libopenmpi-dev) and libclang")
}

pub fn check(list: &mut Checklist, training: Training) {
    let present = find_tools();
    let clippy = cargo("clippy --version").works().then_some(()).ok_or("run `rustup component add clippy`");
    list.optional("clippy with the feature mpi", present.and(clippy), || {
        cargo(&format!("clippy {SELECTION} --lib --examples --test collective -- -D warnings")).run()
    });
    list.optional("the communicator under mpirun", present, communicator);
    list.optional("the examples that need the feature mpi", present, || {
        cargo(&format!("test {SELECTION} --doc -- Communicator Sharded")).envs(SETTINGS).run()
    });
    list.optional("sharded optimizers under mpirun", present, || {
        let (sharded, states) = (program("sharded")?, tempfile::tempdir()?);
        RANKS.into_iter().try_for_each(|ranks| mpirun(ranks, &sharded).arg(states.path()).run())
    });
    list.optional("the train example under mpirun", present, move || {
        let train = program("train")?;
        RANKS.into_iter().try_for_each(|ranks| {
            training.check_command(mpirun(ranks, &train).args(["--mpi", "--device", "cpu"]))
        })
    });
}

/// All are built at once, so that every call selects the same features.
fn program(name: &str) -> Result<PathBuf> {
    let targets = "--test collective --example sharded --example train";
    Artifacts::of(&mut cargo(&format!("build {SELECTION} {targets}")))?.program(name)
}

fn communicator() -> Result<()> {
    let tests = program("collective")?;
    let test = |ranks, name| {
        let mut command = mpirun(ranks, &tests);
        command.args(["--quiet", "--color=never", "--ignored", "--exact", name]);
        command
    };
    // The ranks' output interleaves within lines, so only the job's status can tell that all passed. A name that
    // matches no test would pass too.
    let name = "mpi::every_collective";
    let listed = command(&tests, "--list --ignored").read()?;
    ensure!(listed.lines().any(|line| line == format!("{name}: test")), "no ignored test is called {name}");
    RANKS.into_iter().try_for_each(|ranks| test(ranks, name).run())?;
    let failed = test(2, "mpi::one_rank_fails").output()?;
    ensure!(
        failed.status.code() == FAILED_TEST,
        "a job with one failing rank ended with {}, and not with that rank's status:\n{}",
        failed.status,
        String::from_utf8_lossy(&failed.stderr)
    );
    Ok(())
}

/// `mpirun` listens on every interface whatever it is told, so it gets a network with only loopback where it can.
fn mpirun(ranks: usize, program: &Path) -> Command {
    let isolated = |program| {
        let mut unshare = command("unshare", "--net --map-root-user sh -c");
        unshare.args([r#"ip link set lo up && exec "$@""#, "sh", program]);
        unshare
    };
    let mut mpirun = if isolated("true").works() { isolated("mpirun") } else { command("mpirun", "") };
    let options = format!("-n {ranks} --host localhost:{ranks} --bind-to none --timeout {TIMEOUT_SECONDS}");
    mpirun.args(options.split(' ')).arg(program).envs(SETTINGS);
    mpirun
}
