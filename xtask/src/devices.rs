//! The checks that run kernels: on the machine's devices, and on the stand-ins.

use anyhow::{Result, bail, ensure};

use crate::checklist::Checklist;
use crate::process::{Artifacts, Run};
use crate::program::{Backend, Device, Program};
use crate::stand_ins::Variables;
use crate::subject::Subject;
use crate::training::Training;
use crate::{answers, endurance, ignored, rocm, stand_ins};

/// `cargo xtask test-backend`.
#[derive(clap::Args)]
pub struct Args {
    /// A backend or a device, such as `cpu`, `wgpu` or `cuda:1`
    name: String,
    /// Use each configuration of the stand-in for `rocm` or `hpu`, and no card
    #[arg(long)]
    stand_in: bool,
    /// Words that must all occur in a case's line, and any option of `kernary test`
    #[arg(allow_hyphen_values = true)]
    filter: Vec<String>,
}

pub fn test_backend(Args { name, stand_in, filter }: &Args) -> Result<()> {
    // After a filter's first word, every option is taken for part of it.
    let (late, filter): (Vec<_>, Vec<_>) = filter.iter().cloned().partition(|word| word == "--stand-in");
    if !stand_in && late.is_empty() {
        return test(&Program::build()?, &Subject::new(name), &filter);
    }
    let configurations = stand_ins::configurations(name)?;
    let writes_file = |word: &String| word.starts_with("--json") || word.starts_with("--save");
    ensure!(
        !filter.iter().any(writes_file),
        "each configuration would overwrite the file; select one with `cargo xtask stand-in`"
    );
    stand_ins::find_tools(name).map_err(anyhow::Error::msg)?;
    let (program, mut list) = (Program::build()?, Checklist::new(true, ""));
    for configuration in configurations {
        let (program, backend, filter) = (program.clone(), name.clone(), filter.clone());
        list.check(&configuration.name.clone(), move || {
            test(&program, &Subject::stand_in(&program, &backend, &configuration)?, &filter)
        });
    }
    list.finish()
}

fn test(program: &Program, subject: &Subject, options: &[String]) -> Result<()> {
    subject.command(&program.0, &["test"]).args(options).run()
}

/// `cargo xtask report`.
pub fn report(name: &str) -> Result<()> {
    let suite = Suite::new(&Program::build_with("")?, true)?;
    let program = &suite.program;
    program.command().arg("--version").run()?;
    program.command().arg("devices").run()?;
    // One error for a device that does not open, instead of one for each check.
    Subject::new(name).command(&program.0, &["ops"]).read()?;
    let mut list = Checklist::new(true, "");
    let device = name.trim().to_ascii_lowercase();
    if device.starts_with("hpu") {
        list.check("each vendor kernel singly", || try_vendor_kernels(&Variables::new()));
    } else if device.starts_with("rocm") {
        rocm::check_rocblas_declarations(&mut list);
    }
    let subject = Subject::new(name);
    suite.run(&mut list, name, name, "", Ok(()), move || Ok(subject.clone()));
    list.finish()
}

/// Runs each of Intel's kernels that the Gaudi backend uses in a graph of its own.
pub fn try_vendor_kernels(variables: &Variables) -> Result<()> {
    ignored::run(ignored::in_library("kernary-hpu", "--nocapture")?.envs(variables))
}

/// The options for a fixed set of random cases. Nearly each costs a GPU backend a compile, so it gets few.
pub fn draws(backend: &str, is_full: bool) -> [String; 2] {
    let count = match backend {
        "cpu" => 20,
        "hpu" => 3,
        _ => 1,
    };
    [format!("--draws={}", if is_full { 10 * count } else { count }), "--seed=1".into()]
}

#[derive(Clone)]
pub struct Suite {
    pub program: Program,
    pub training: Training,
    is_full: bool,
}

impl Suite {
    pub fn new(artifacts: &Artifacts, is_full: bool) -> Result<Self> {
        Ok(Self { program: Program::among(artifacts)?, training: Training::new(artifacts)?, is_full })
    }

    /// What concerns a backend and no one device.
    pub fn on_backend(&self, list: &mut Checklist, backend: &Backend) {
        for error in backend.errors.clone() {
            let name = self.all_of(&backend.name);
            match &*backend.name {
                "cpu" => list.check(&name, move || bail!("{error}")),
                "wgpu" if backend.devices.is_empty() && cfg!(target_os = "linux") => {
                    list.missing(&name, format!("{error}; lavapipe, from Mesa's Vulkan drivers, will do"));
                }
                _ => list.no_hardware(&name, error),
            }
        }
        if backend.name == "wgpu" {
            let adapter = if backend.devices.is_empty() { Err("they need an adapter") } else { Ok(()) };
            list.optional("wgpu's own tests on an adapter", adapter, || {
                ignored::run(&mut ignored::in_library("kernary-wgpu", "")?)
            });
        }
    }

    pub fn on_device(&self, list: &mut Checklist, backend: &str, device: &Device) {
        if let Some(handicap) = &device.handicap {
            return list.missing(&self.all_of(&device.name), handicap);
        }
        let (label, subject) = (device.label(), Subject::new(&device.name));
        self.run(list, backend, &label, "", Ok(()), move || Ok(subject.clone()));
        if backend == "wgpu" {
            // Every shader is compiled anew there, and those for f16 differ the most.
            let (filter, subject) = (if self.is_full { "" } else { "f16" }, Subject::baseline(&device.name));
            let label = format!("{label} at WebGPU's baseline");
            self.run(list, backend, &label, filter, Ok(()), move || Ok(subject.clone()));
        }
        endurance::on_device(list, device);
    }

    pub fn on_stand_ins(&self, list: &mut Checklist) {
        // The full tier would take an interpreter hours, and many gigabytes.
        let quick = Self { is_full: false, ..self.clone() };
        for backend in stand_ins::BACKENDS {
            let tools = stand_ins::find_tools(backend);
            let configurations = stand_ins::configurations(backend).expect("it has a stand-in");
            for configuration in configurations.into_iter().filter(|one| self.is_full || one.is_usual) {
                let program = self.program.clone();
                quick.run(list, backend, &configuration.name.clone(), "", tools, move || {
                    Subject::stand_in(&program, backend, &configuration)
                });
            }
        }
        endurance::on_stand_ins(list);
    }

    fn tier(&self) -> &'static str {
        if self.is_full { "full" } else { "quick" }
    }

    fn all_of(&self, name: &str) -> String {
        format!("the {} tier, the draws, the recorded answers and training on {name}", self.tier())
    }

    /// `filter` narrows the tier. `subject` is called only for a check that is selected, since it may build a stand-in.
    fn run(
        &self,
        list: &mut Checklist,
        backend: &str,
        name: &str,
        filter: &str,
        tools: Result<(), &str>,
        subject: impl Fn() -> Result<Subject> + Clone + Send + 'static,
    ) {
        type Step = Box<dyn FnOnce(&Suite, &Subject) -> Result<()> + Send>;
        let cases = |options: Vec<String>| -> Step {
            Box::new(move |suite, subject| test(&suite.program, subject, &options))
        };
        let tier = ["--tier", self.tier(), filter].into_iter().filter(|word| !word.is_empty());
        let part = if filter.is_empty() { String::new() } else { format!("'s {filter} cases") };
        let steps: [(&str, Step); 4] = [
            (&format!("the {} tier{part}", self.tier()), cases(tier.map(String::from).collect())),
            ("the draws", cases(draws(backend, self.is_full).into())),
            ("the recorded answers", Box::new(|suite, subject| answers::check(&suite.program, subject))),
            ("the train example's loss curve", Box::new(|suite, subject| suite.training.check(subject))),
        ];
        for (what, step) in steps {
            let (suite, subject) = (self.clone(), subject.clone());
            list.optional(&format!("{what} on {name}"), tools, move || step(&suite, &subject()?));
        }
    }
}
