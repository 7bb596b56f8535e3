//! The Python package: its types and tests, and its installs in a fresh environment outside the checkout.

use std::env::consts::DLL_EXTENSION;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::builds::Workspace;
use crate::checklist::{Check, Checklist};
use crate::process::{Artifacts, Run, command, root};
use crate::program::Program;
use crate::{examples, installs};

pub const PACKAGE: &str = "crates/kernary-py";

const MODULES: &str = "torch, transformers, peft, accelerate, trl, pytest";

fn optional(list: &mut Checklist, name: &str, modules: &str, check: impl Check) {
    let advice = format!("name a Python with {modules} in KERNARY_TEST_PYTHON");
    list.optional(name, has(modules).then_some(()).ok_or(&advice), check);
}

pub fn check_types(list: &mut Checklist) {
    optional(list, "mypy on the Python package", "torch, transformers, mypy", || {
        python("-m mypy").current_dir(root().join(PACKAGE)).run()
    });
}

/// With the workspace's build of the extension. maturin's has other features, so it builds core and the CPU again.
pub fn check_tests(list: &mut Checklist, artifacts: Arc<Artifacts>) {
    optional(list, "the Python package runs the README's snippet and its tests", MODULES, move || {
        let environment = Environment::new()?;
        let package = environment.packages()?.join("kernary");
        let copy = "import shutil, sys; shutil.copytree(*sys.argv[1:], ignore=shutil.ignore_patterns('*.so', '*.pyd'))";
        python("-c").arg(copy).arg(root().join(PACKAGE).join("python/kernary")).arg(&package).run()?;
        let extension = package.join(if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" });
        fs::copy(artifacts.library("kernary_py", DLL_EXTENSION)?, extension)?;
        environment.run_snippet()?;
        environment.run_tests(&Program::among(&artifacts)?, "")
    });
}

pub fn check_installs(list: &mut Checklist) {
    let modules = format!("{MODULES}, maturin, pip");
    optional(list, "the Python wheel runs the README's snippet and the manual's examples", &modules, || {
        from_wheel("-k test_docs")
    });
    optional(list, "the Python tests under DeepSpeed", &format!("{modules}, deepspeed"), || {
        from_wheel("-m deepspeed")
    });
    optional(list, "the slow Python tests", &format!("{modules}, instructlab"), || from_wheel("-m slow"));
    optional(list, "the Python package installs from its sdist", &modules, from_sdist);
    optional(list, "the Python package installs from a git URL, at the last commit", &modules, || {
        let (url, commit) = installs::last_commit()?;
        from_source(format!("git+{url}@{commit}#subdirectory={PACKAGE}").into())
    });
}

pub fn python(args: &str) -> Command {
    command(env::var_os("KERNARY_TEST_PYTHON").unwrap_or("python3".into()), args)
}

fn has(modules: &str) -> bool {
    let script = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))";
    python("-c").arg(script).args(modules.split(", ")).works()
}

/// The one file that maturin makes with these arguments, and the folder that holds it.
fn maturin(args: &str) -> Result<(PathBuf, TempDir)> {
    let folder = tempfile::tempdir()?;
    let args = format!("-m maturin {args} --manifest-path {PACKAGE}/Cargo.toml --out");
    python(&args).arg(folder.path()).run()?;
    let made = fs::read_dir(folder.path())?.next().context("maturin made nothing")??;
    Ok((made.path(), folder))
}

fn from_wheel(pytest_args: &str) -> Result<()> {
    // The dev profile shares the workspace's build of every dependency whose features are the same.
    let (wheel, _folder) = maturin("build --locked --profile dev")?;
    let environment = Environment::new()?;
    environment.installer().arg(wheel).run()?;
    environment.run_snippet()?;
    environment.run_tests(&Program::build()?, pytest_args)
}

fn from_sdist() -> Result<()> {
    let (sdist, _folder) = maturin("sdist")?;
    from_source(sdist.into())
}

fn from_source(source: OsString) -> Result<()> {
    let (environment, side_build) = (Environment::new()?, Workspace::read()?.side_cargo(""));
    // pip's build calls the `maturin` program, which lies with the interpreter's other scripts.
    let scripts = python("-c").arg("import sysconfig; print(sysconfig.get_path('scripts'))").read()?;
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(env::split_paths(&inherited).chain([scripts.trim().into()]))?;
    (environment.installer().arg("--no-build-isolation").arg(source))
        .envs(side_build.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .envs([("PATH", path), ("MATURIN_PEP517_ARGS", "--profile dev".into())])
        .run()?;
    environment.run_snippet()
}

/// A new virtual environment that borrows torch and the other packages of the interpreter that made it.
struct Environment(TempDir);

impl Environment {
    fn new() -> Result<Self> {
        let environment = Self(tempfile::tempdir()?);
        python("-m venv --without-pip").arg(environment.0.path()).run()?;
        let borrowed = python("-c").arg("import sys; print(*filter(None, sys.path), sep='\\n')").read()?;
        fs::write(environment.packages()?.join("borrowed.pth"), borrowed)?;
        Ok(environment)
    }

    fn packages(&self) -> Result<PathBuf> {
        let script = "import sysconfig; print(sysconfig.get_path('purelib'))";
        Ok(self.python("-c").arg(script).read()?.trim().into())
    }

    fn run_tests(&self, program: &Program, args: &str) -> Result<()> {
        let mut pytest = self.python(&format!("-m pytest --quiet -p no:cacheprovider {args}"));
        // torch's idle threads would spin on cores that other checks can use.
        pytest.env("OMP_WAIT_POLICY", "passive").env("KERNARY", &program.0);
        pytest.arg(root().join(PACKAGE).join("tests")).run()
    }

    fn python(&self, args: &str) -> Command {
        let program = if cfg!(windows) { "Scripts/python" } else { "bin/python" };
        let mut python = command(self.0.path().join(program), args);
        python.current_dir(self.0.path()).env_remove("PYTHONPATH");
        python
    }

    fn installer(&self) -> Command {
        self.python("-m pip install --quiet --no-index --no-deps --ignore-installed")
    }

    fn run_snippet(&self) -> Result<()> {
        let snippet = examples::first(&installs::readme()?, "python");
        self.python("-c").arg(snippet.context("README.md has no block of Python")?).run()
    }
}
