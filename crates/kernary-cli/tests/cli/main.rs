//! The program as a user meets it: exit statuses, messages and files.

mod first_run;
mod policy;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder to run the program in.
struct Folder(TempDir);

struct Finished {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kernary"));
        command.args(line.split_whitespace()).current_dir(self.path()).env_remove("RUST_LOG");
        command.env_remove("KERNARY_POLICY");
        command
    }

    #[track_caller]
    fn run(&self, line: &str, status: i32) -> Finished {
        let finished = finish(&mut self.command(line));
        assert_eq!(finished.status, Some(status), "kernary {line}\n{}{}", finished.stdout, finished.stderr);
        finished
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path().join(name)).unwrap()).unwrap()
    }

    /// Writes a case file. Each tensor is one row of f32.
    fn case_file(&self, name: &str, cases: &[(&str, Value)], tensors: &[(&str, [f32; 2])]) {
        let metadata: serde_json::Map<_, _> =
            cases.iter().map(|(name, case)| (name.to_string(), case.to_string().into())).collect();
        let mut header = json!({ "__metadata__": metadata });
        for (index, (name, _)) in tensors.iter().enumerate() {
            header[name] =
                json!({ "dtype": "F32", "shape": [1, 2], "data_offsets": [8 * index, 8 * index + 8] });
        }
        let header = header.to_string();
        let data: Vec<_> = tensors.iter().flat_map(|(_, row)| row).flat_map(|x| x.to_le_bytes()).collect();
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(self.path().join(name), bytes).unwrap();
    }
}

fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn printed_json(line: &str) -> Value {
    serde_json::from_str(&Folder::new().run(line, 0).stdout).unwrap()
}

#[track_caller]
fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item[key] == value);
    found.unwrap_or_else(|| panic!("no {key} is {value} in {list}"))
}

#[test]
fn bad_arguments_are_named_and_leave_no_file() {
    let folder = Folder::new();
    for (line, status, message) in [
        ("", 2, "Usage"),
        ("tset", 2, "'test'"),
        ("ops", 2, "--device"),
        ("ops --device cpu --target sm_90", 2, "cannot be used with"),
        ("ops --target sm_1", 1, "sm_90"),
        ("quantize in", 2, "<OUT>"),
        ("quantize in out --format e4m1", 2, "e3m2, e2m3"),
        ("quantize in out --scales channel --scale-rule floor", 1, "is for block scales"),
        ("quantize in out --device gpu", 1, "cuda"),
        ("quantize in out", 1, "in: cannot be read"),
        ("test", 2, "--device"),
        ("test --device cpu --tier slow", 2, "quick, full, huge"),
        ("test --device cpu --draws 0", 1, "from 1 to 10000"),
        ("test --device cpu --draws 1 --tier full", 2, "cannot be used with"),
        ("test --device cpu --seed 1", 2, "--draws"),
        ("test --device gpu --save a --json b", 1, "cuda"),
        ("test --device cuda:9999", 1, "unavailable"),
        ("test --device cpu no_such_case", 1, "no_such_case"),
        ("test --device cpu --save missing/a", 1, "there is no folder"),
        ("test --device cpu --save a --json ./a", 1, "named twice"),
        ("compile --target sm_1", 1, "sm_90"),
        ("bench --device cpu (", 2, "invalid value '('"),
        ("bench --device cpu no_such_op", 1, "rms_norm.fwd {rows}x{cols}"),
        ("bench --device cpu fp6_gemm --shape 4x4", 1, "m{m}n{n}k{k}"),
        ("bench --device cpu --shape 4x4,0x4", 1, "\"0x4\""),
        ("bench --device cpu --json .", 1, "it is a folder"),
        ("bench --device cpu --json missing/a", 1, "there is no folder"),
        ("replay missing.safetensors --device cpu --out a", 1, "missing.safetensors"),
    ] {
        let stderr = folder.run(line, status).stderr;
        assert!(stderr.contains(message), "kernary {line}\n{stderr}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn devices_gives_each_backend_a_device_or_a_reason() {
    let listing = printed_json("devices --json");
    assert_eq!(listing["version"], 1);
    assert_eq!(find(&listing["backends"], "name", "cpu")["devices"][0]["name"], "cpu");
    for name in ["cuda", "rocm", "hpu", "wgpu"] {
        let backend = find(&listing["backends"], "name", name);
        assert!(backend["devices"][0]["kind"].is_string() || backend["errors"][0].is_string(), "{backend}");
        assert!(listing["targets"].as_array().unwrap().contains(&backend["targets"][0]), "{backend}");
    }
    assert!(Folder::new().run("devices", 0).stdout.contains("  cpu: "));
}

#[test]
#[cfg(target_os = "linux")]
fn a_stand_in_is_marked_wherever_it_is_named_and_is_never_timed() {
    let folder = Folder::new();
    let variables =
        stand_in_setup::synapse::stand_in("gaudi2").with("KERNARY_CACHE_DIR", folder.path()).variables();
    let variables = variables.unwrap();
    let run = |line| finish(folder.command(line).envs(&variables));
    let json = |line| serde_json::from_str::<Value>(&run(line).stdout).unwrap();
    folder.case_file(
        "cases",
        &[("a", json!({ "op": "softmax" }))],
        &[("a/in/x", [0.0; 2]), ("a/out/y", [0.5; 2])],
    );
    for line in [
        "devices",
        "ops --device hpu",
        "test --device hpu fill f32 --json test.json",
        "replay cases --device hpu --json replay.json",
    ] {
        let Finished { status, stdout, stderr } = run(line);
        assert!(status == Some(0) && stdout.contains("[stand-in]"), "kernary {line}\n{stdout}{stderr}");
    }
    let device = find(&json("devices --json")["backends"], "name", "hpu")["devices"][0].clone();
    for report in
        [device, json("ops --device hpu --json"), folder.json("test.json"), folder.json("replay.json")]
    {
        assert_eq!(report["kind"], "stand-in");
    }
    let Finished { status, stdout, stderr } = run("bench --device hpu --json bench.json");
    assert!(status == Some(1) && stdout.is_empty() && stderr.contains("is a stand-in"), "{stdout}{stderr}");
    assert!(!folder.path().join("bench.json").exists());
}

#[test]
fn ops_answers_for_a_device_and_for_an_absent_card() {
    for subject in ["--device cpu", "--target sm_90", "--target gfx942"] {
        let table = printed_json(&format!("ops {subject} --json"));
        for op in kernary::ops::ALL {
            let row = find(&table["rows"], "op", op.name());
            assert!(row["kernels"][0].as_str().is_some_and(|name| name.starts_with(op.name())), "{row}");
        }
    }
}

#[test]
fn test_ends_with_its_counts() {
    let folder = Folder::new();
    let stdout = folder.run("test --device cpu swiglu bf16 --json a.json --save b", 0).stdout;
    let report = folder.json("a.json");
    let counts = format!("{} passed, 0 failed, {} skipped", report["passed"], report["skipped"]);
    assert_eq!(stdout.lines().last().unwrap(), counts);
    assert!(find(&report["outcomes"], "verdict", "passed")["case"].as_str().unwrap().contains("swiglu"));
    assert!(!folder.path().join("b").exists());
}

#[test]
fn replay_fails_on_a_wrong_or_unsupported_case_and_still_saves() {
    let folder = Folder::new();
    // silu(0) is 0, and silu(100) is 100 in f32.
    let tensors = |y| [("a/in/gate", [0.0, 100.0]), ("a/in/up", [3.0, 2.0]), ("a/out/y", y)];
    let cases = [("a", json!({ "op": "swiglu" })), ("b", json!({ "op": "no_such_op" }))];
    folder.case_file("right", &cases[..1], &tensors([0.0, 200.0]));
    folder.case_file("wrong", &cases[..1], &tensors([0.0, 201.0]));
    folder.case_file("unsupported", &cases, &tensors([0.0, 200.0]));

    assert!(folder.run("replay right --device cpu", 0).stdout.ends_with("1 passed, 0 failed, 0 skipped\n"));
    assert!(
        folder.run("replay unsupported --device cpu", 1).stdout.ends_with("1 passed, 0 failed, 1 skipped\n")
    );
    assert!(folder.run("replay wrong --device cpu --out mended", 1).stdout.contains("FAILED a"));
    folder.run("replay mended --device cpu", 0);

    assert!(folder.run("replay wrong --device cpu --out ./wrong", 1).stderr.contains("named twice"));
    folder.run("replay wrong --device cpu", 1);
    let whole = fs::read(folder.path().join("right")).unwrap();
    fs::write(folder.path().join("cut"), &whole[..whole.len() - 1]).unwrap();
    assert!(folder.run("replay cut --device cpu", 1).stderr.contains("cut"));
}

#[test]
fn every_benchmark_runs_and_writes_the_peers_form() {
    let folder = Folder::new();
    let problems = folder.run("bench --device cpu --list", 0).stdout;
    folder.run(
        "bench --device cpu --shape 1MiB,5x33,3x5x7,3x6x7x2,5x6x8x4x2,m3n5k7,b2s3q4k2d6 --json a.json",
        0,
    );
    let report = folder.json("a.json");
    assert_eq!(report["device"], kernary::open("cpu").unwrap().info().model);
    for (op, _) in problems.lines().filter_map(|problem| problem.split_once(' ')) {
        let row = find(&report["rows"], "op", op);
        assert_eq!(row["peer"], "kernary");
        assert!(row["us"].as_f64().unwrap() > 0.0, "{row}");
        assert!(
            row["shape"].is_string() && row["scratch_mib"].is_number() && row["share"].is_number(),
            "{row}"
        );
    }
    assert_eq!(find(&report["rows"], "op", "rms_norm.fwd+bwd")["kernels"].as_array().unwrap().len(), 2);
}

#[test]
fn a_problem_that_does_not_fit_is_skipped() {
    let stdout = Folder::new().run("bench --device cpu ^swiglu.fwd\\s --shape 100000000x100000000", 1).stdout;
    assert!(stdout.contains("skipped: cpu is out of memory"), "{stdout}");
}

#[test]
fn a_closed_pipe_changes_neither_the_status_nor_the_files() {
    let folder = Folder::new();
    for (line, status) in
        [("devices", 0), ("test --device cpu swiglu f32 --json a.json", 0), ("ops --target x", 1)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = folder.command(line);
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        assert_eq!(command.status().unwrap().code(), Some(status), "kernary {line}");
    }
    assert_eq!(folder.json("a.json")["failed"], 0);
}

#[test]
fn rust_log_shows_the_choice_of_kernel() {
    let finished = finish(Folder::new().command("test --device cpu swiglu f32").env("RUST_LOG", "debug"));
    assert!(finished.stderr.contains("takes swiglu"), "{}", finished.stderr);
}

/// Writes `in`, whose `embed.weight` and layers `0.up.weight` and on are each `[rows, 32]` of f32.
fn model_file(folder: &Folder, layers: usize, rows: usize) {
    let (mut header, bytes) = (json!({}), rows * 32 * 4);
    for at in 0..=layers {
        let name = if at < layers { format!("{at}.up.weight") } else { "embed.weight".into() };
        header[name] =
            json!({ "dtype": "F32", "shape": [rows, 32], "data_offsets": [at * bytes, (at + 1) * bytes] });
    }
    let row: Vec<_> = (0..32u8).flat_map(|column| f32::from(column).to_le_bytes()).collect();
    let (header, data) = (header.to_string(), row.repeat(rows * (layers + 1)));
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(folder.path().join("in"), file).unwrap();
}

#[test]
fn quantize_reports_each_tensor_and_replaces_nothing() {
    let folder = Folder::new();
    model_file(&folder, 2, 2);
    let table = folder.run("quantize in out --scales channel", 0).stdout;
    for text in ["0.up.weight", "2x32", "256 B", "56 B", "%", "left: embedding", "2 of 3 tensors in FP6"] {
        assert!(table.contains(text), "{text:?} is not in {table}");
    }
    assert!(folder.run("quantize in out", 1).stderr.contains("it exists"));
    assert!(folder.run("quantize in new --exclude nope", 1).stderr.contains("matches no tensor"));

    // The largest weight is 31. `floor` saturates it to 30, and `even` rounds it to 32.
    for (rule, scale) in [("floor", 129), ("even", 130)] {
        let option = if rule == "even" { "" } else { " --scale-rule floor" };
        let line = format!("quantize in {rule} --include 1 --json{option}");
        let report: Value = serde_json::from_str(&folder.run(&line, 0).stdout).unwrap();
        let settings = ["version", "format", "scales", "scale_rule", "output_bytes"].map(|key| &report[key]);
        assert_eq!(json!(settings), json!([1, "e2m3", "block", rule, 562]));
        assert_eq!(find(&report["tensors"], "name", "0.up.weight")["left"], "not included");
        let layer = find(&report["tensors"], "name", "1.up.weight");
        assert_eq!(json!([layer["left"], layer["output_bytes"], layer["max_error"]]), json!([null, 50, 1.0]));
        assert!(fs::read(folder.path().join(rule)).unwrap().ends_with(&[scale, scale]));
    }
}

#[cfg(unix)]
#[test]
fn an_interrupted_quantize_removes_what_it_wrote() {
    let folder = Folder::new();
    model_file(&folder, 1000, 512);
    // The shell is ready before the run starts, so that the signal comes in time.
    let script = r#"$2 "$0" quantize in out & until [ -d kernary-partial-* ] || [ -e out ]; do :; done; kill -$1 $!; wait $!"#;
    let run = |signal, wrapper| {
        let mut shell = Command::new("sh");
        shell.args(["-c", script, env!("CARGO_BIN_EXE_kernary"), signal, wrapper]).current_dir(folder.path());
        (shell.output().unwrap().status.code(), fs::read_dir(folder.path()).unwrap().count())
    };
    assert_eq!(run("TERM", ""), (Some(128 + 15), 1));
    // If the tests themselves run under `nohup`, the program inherits that.
    if Command::new("sh").args(["-c", "kill -HUP $$"]).status().unwrap().success() {
        eprintln!("skipped a hang-up, which this process ignores");
    } else {
        assert_eq!(run("HUP", ""), (Some(128 + 1), 1));
    }
    assert_eq!(run("HUP", "nohup"), (Some(0), 2));
}
