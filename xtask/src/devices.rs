//! The checks that run kernels: on the machine's devices, and on the stand-ins.

use anyhow::{Context, Result, bail, ensure};

use crate::checklist::Checklist;
use crate::process::Run;
use crate::program::{Backend, Program};
use crate::stand_ins::Variables;
use crate::subject::Subject;
use crate::training::Training;
use crate::{answers, ignored, rocm, stand_ins};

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
    let (late, filter): (Vec<_>, Vec<_>) = filter.iter().partition(|word| *word == "--stand-in");
    let test =
        |program: &Program, subject: Subject| subject.command(&program.0, &["test"]).args(&filter).run();
    if !stand_in && late.is_empty() {
        return test(&Program::build()?, Subject::new(name));
    }
    let configurations = stand_ins::configurations(name)?;
    let writes_file = |word: &&String| word.starts_with("--json") || word.starts_with("--save");
    ensure!(
        !filter.iter().any(writes_file),
        "each configuration would overwrite the file; select one with `cargo xtask stand-in`"
    );
    stand_ins::find_tools(name).map_err(anyhow::Error::msg)?;
    let (program, mut list) = (Program::build()?, Checklist::new(true, ""));
    for configuration in &configurations {
        list.check(&configuration.name, || test(&program, Subject::stand_in(&program, name, configuration)?));
    }
    list.finish()
}

/// `cargo xtask report`.
pub fn report(name: &str) -> Result<()> {
    let (program, train) = Program::build_with_example()?;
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
    let mut suite = Suite { program: &program, training: Training::new(train), tier: "full" };
    suite.run(&mut list, name, name, Ok(()), || Ok(Subject::new(name)));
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

pub struct Suite<'a> {
    pub program: &'a Program,
    pub training: Training,
    pub tier: &'a str,
}

impl Suite<'_> {
    pub fn on_devices(&mut self, list: &mut Checklist, backend: &Backend) {
        for error in &backend.errors {
            let name = self.all_of(&backend.name);
            match &*backend.name {
                "cpu" => list.check(&name, || bail!("{error}")),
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
        for device in &backend.devices {
            let name = &device.name;
            if let Some(handicap) = &device.handicap {
                list.missing(&self.all_of(name), handicap);
                continue;
            }
            match &*backend.name {
                "wgpu" => self.on_adapter(list, name, &device.label()),
                backend => self.run(list, backend, &device.label(), Ok(()), || Ok(Subject::new(name))),
            }
        }
    }

    /// A driver may compile on one core, as lavapipe does, so the two sets of limits run side by side.
    fn on_adapter(&mut self, list: &mut Checklist, name: &str, label: &str) {
        let program = self.program;
        for (cases, options) in self.case_sets("wgpu") {
            list.check(&format!("{cases} on {label}, with every feature and at WebGPU's baseline"), || {
                let test = |subject: Subject| subject.command(&program.0, &["test"]).args(&options).run();
                std::thread::scope(|scope| {
                    let baseline = scope.spawn(|| test(Subject::baseline(name)).context("at the baseline"));
                    test(Subject::new(name)).and(baseline.join().expect("a failed command does not panic"))
                })
            });
        }
        self.replay_and_train(list, label, Ok(()), || Ok(Subject::new(name)));
        let label = format!("{label} at WebGPU's baseline");
        self.replay_and_train(list, &label, Ok(()), || Ok(Subject::baseline(name)));
    }

    pub fn on_stand_ins(&mut self, list: &mut Checklist, is_full: bool) {
        let program = self.program;
        for backend in stand_ins::BACKENDS {
            let tools = stand_ins::find_tools(backend);
            let configurations = stand_ins::configurations(backend).expect("it has a stand-in");
            for configuration in
                configurations.iter().filter(|configuration| is_full || configuration.is_usual)
            {
                self.run(list, backend, &configuration.name, tools, || {
                    Subject::stand_in(program, backend, configuration)
                });
            }
        }
    }

    fn all_of(&self, name: &str) -> String {
        format!("the {} tier, the draws, the recorded answers and training on {name}", self.tier)
    }

    /// What each is called, and its options for `kernary test`.
    fn case_sets(&self, backend: &str) -> [(String, [String; 2]); 2] {
        [
            (format!("the {} tier", self.tier), ["--tier".into(), self.tier.into()]),
            ("the draws".into(), draws(backend, self.tier == "full")),
        ]
    }

    /// `subject` is called only for a check that is selected, since it may build a stand-in.
    fn run(
        &mut self,
        list: &mut Checklist,
        backend: &str,
        name: &str,
        tools: Result<(), &str>,
        subject: impl Fn() -> Result<Subject>,
    ) {
        for (cases, options) in self.case_sets(backend) {
            list.optional(&format!("{cases} on {name}"), tools, || {
                subject()?.command(&self.program.0, &["test"]).args(options).run()
            });
        }
        self.replay_and_train(list, name, tools, subject);
    }

    fn replay_and_train(
        &mut self,
        list: &mut Checklist,
        name: &str,
        tools: Result<(), &str>,
        subject: impl Fn() -> Result<Subject>,
    ) {
        let Self { program, training, .. } = self;
        list.optional(&format!("the recorded answers on {name}"), tools, || {
            answers::check(program, &subject()?)
        });
        list.optional(&format!("the train example's loss curve on {name}"), tools, || {
            training.check(&subject()?)
        });
    }
}
