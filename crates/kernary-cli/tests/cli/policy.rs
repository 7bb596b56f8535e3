//! Policy files, `kernary policy` and `kernary bench --against`.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};

use super::{Finished, Folder, find, finish};

const SEVERAL_BACKENDS: &str = r#"version = 1

[cpu]  # the host
threads = 3
simd = "portable"

[cuda]
compiler_flags = ["--fmad=false"]
forbid = [
  "gemm/cublaslt",
]

[hpu]
graph_compiler = ["RUN_TPC_FUSER=false"]
gradient_collective = "auto"
bucket_bytes = 1_048_576
"#;

fn folder_with(policy: impl AsRef<[u8]>) -> Folder {
    let folder = Folder::new();
    fs::write(folder.path().join("p.toml"), policy).unwrap();
    folder
}

fn settings(folder: &Folder, arguments: &str) -> Value {
    let printed = folder.run(&format!("policy --json {arguments}"), 0).stdout;
    serde_json::from_str::<Value>(&printed).unwrap()["settings"].take()
}

#[test]
fn every_default_has_a_reason_and_no_target_has_extra_flags() {
    let folder = Folder::new();
    for target in kernary::target_names() {
        let settings = settings(&folder, &format!("--target {target}"));
        for setting in settings.as_array().unwrap() {
            assert!(setting["origin"] == "default" && setting["reason"] != "", "{target}: {setting}");
            assert!(setting["value"].as_array().is_none_or(Vec::is_empty), "{target}: {setting}");
        }
        if target != "webgpu" {
            let usual = if target.starts_with("gaudi") { "all_reduce" } else { "reduce_scatter" };
            assert_eq!(find(&settings, "key", "gradient_collective")["value"], usual);
        }
    }
}

#[test]
fn each_backend_takes_only_its_own_section() {
    let folder = folder_with(SEVERAL_BACKENDS);
    let of = |subject: &str, key| {
        let settings = settings(&folder, &format!("{subject} --policy p.toml"));
        let setting = find(&settings, "key", key);
        json!([setting["value"], setting["origin"], setting["file"], setting["line"]])
    };
    assert_eq!(of("--device cpu", "threads"), json!([3, "file", "p.toml", 4]));
    assert_eq!(of("--target sm_90", "compiler_flags"), json!([["--fmad=false"], "file", "p.toml", 8]));
    assert_eq!(of("--target gfx942", "compiler_flags"), json!([[], "default", null, null]));
    assert_eq!(of("--target gaudi3", "bucket_bytes"), json!([1 << 20, "file", "p.toml", 16]));
    assert!(folder.run("policy --device cpu --policy p.toml", 0).stdout.contains("3 threads"));
}

#[test]
fn the_option_beats_the_variable_and_the_printed_policy_reads_back() {
    let folder = folder_with(SEVERAL_BACKENDS);
    let run = |line, variable| finish(folder.command(line).env("KERNARY_POLICY", variable));
    let printed = run("policy --target gaudi2", "p.toml").stdout;
    assert!(printed.contains(r#"gradient_collective = "auto"  # p.toml, line 15"#), "{printed}");
    fs::write(folder.path().join("again.toml"), printed).unwrap();
    let again = run("policy --target gaudi2 --policy again.toml", "missing.toml").stdout;
    assert!(again.contains(r#"gradient_collective = "auto"  # again.toml"#), "{again}");
    let Finished { status, stderr, .. } = run("devices", "missing.toml");
    assert!(
        status == Some(1) && stderr.contains("missing.toml") && stderr.contains("KERNARY_POLICY"),
        "{stderr}"
    );
}

#[test]
fn a_file_saved_on_windows_reads_like_any_other() {
    let read = |bytes: &[u8]| settings(&folder_with(bytes), "--target gaudi2 --policy p.toml");
    let windows = format!("\u{feff}{}", SEVERAL_BACKENDS.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let ansi = [SEVERAL_BACKENDS.as_bytes(), b"# 3 \xb5s faster\r\n"].concat();
    for bytes in [windows.as_bytes(), &utf16, &ansi] {
        assert_eq!(read(bytes), read(SEVERAL_BACKENDS.as_bytes()));
    }
}

#[test]
fn a_mistake_in_any_section_is_an_error_with_its_line() {
    for (body, line, advice) in [
        ("[cdua]", 2, "the nearest is `cuda`"),
        ("threads = 2", 2, "outside any section"),
        ("[cpu]\nthraeds = 2", 3, "the nearest is `threads`"),
        ("[cpu]\nthreads = 0", 3, "from 1 to"),
        ("[cpu]\nthreads = -1", 3, "`threads` is -1"),
        ("[cpu]\nthreads = 1\nthreads = 2", 4, "duplicate key"),
        ("[cpu]\nsimd = 'avx3'", 3, "the nearest is `avx2`"),
        ("[cpu]\nsimd = “avx2”", 3, r"\u{201c}"),
        ("[cpu]\ncompiler_flags = ['-O3']", 3, "cpu has no setting `compiler_flags`"),
        ("[cpu]\nforce = 'gemm/tiles'", 3, "a list of strings"),
        ("[cpu]\nforce = ['gemm/tiles']\nforbid = ['gemm/*']", 4, "in both"),
        ("[hpu]\ngradient_collective = 'allreduce'", 3, "the nearest is `all_reduce`"),
        ("[hpu]\ngraph_compiler = ['RUN_TCP_FUSER=false']", 3, "the nearest is `RUN_TPC_FUSER=false`"),
        ("[hpu]\nunsafe_graph_compiler = ['RUN_TPC_FUSER']", 3, "NAME=VALUE"),
        ("[cuda]\nforbid = [\n'gemm/tiled',\n'gemm/cublas',\n]", 5, "the nearest is `gemm/cublaslt`"),
        ("[cuda]\ncompiler_flags = ['-DTHREADS=32']", 3, "unsafe_compiler_flags"),
        ("[cuda]\ncompiler_flags = ['--ptxas-options=-O3 -DTHREADS=32']", 3, "unsafe_compiler_flags"),
        ("[cuda]\nunsafe_compiler_flags = [\"-G\\u0000\"]", 3, "control character"),
        ("[cuda.sm_90]\nforce = []", 2, "is a table"),
        ("[rocm]\ncompiler_flags = ['-ffast-math']", 3, "unsafe_compiler_flags"),
        ("[wgpu]\nthreads = 2", 3, "wgpu has no setting"),
    ] {
        let error = folder_with(format!("version = 1\n{body}\n"))
            .run("policy --device cpu --policy p.toml", 1)
            .stderr;
        assert!(
            error.contains(&format!("p.toml: line {line}: ")) && error.contains(advice),
            "{body}\n{error}"
        );
    }
    for (text, advice) in [("", "version = 1"), ("[cpu]", "version = 1"), ("version = 2\nnew = 1", "only 1")]
    {
        let error = folder_with(text).run("devices --policy p.toml", 1).stderr;
        assert!(error.contains(advice), "{text}\n{error}");
    }
}

/// The entries that compiling one kernel leaves in the folder's cache, or the failure.
fn compile(folder: &Folder, target: &str, backend: &str, setting: &str) -> Result<Vec<Vec<u8>>, String> {
    fs::write(folder.path().join("p.toml"), format!("version = 1\n[{backend}]\n{setting}")).unwrap();
    let mut command =
        folder.command(&format!("compile --target {target} --policy p.toml kept_rows exact-bound"));
    let Finished { status, stdout, stderr } = finish(command.env("KERNARY_CACHE_DIR", folder.path()));
    if status != Some(0) {
        return Err(stdout + &stderr);
    }
    let entries = fs::read_dir(folder.path().join(backend)).unwrap();
    Ok(entries.map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect())
}

#[test]
#[allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]
fn flags_reach_the_compiler_and_the_cache_key() {
    for (backend, target, flag) in [("cuda", "sm_80", "-G"), ("rocm", "gfx90a", "-g")] {
        let folder = Folder::new();
        let compile = |setting: &str| compile(&folder, target, backend, setting);
        let plain = match compile("") {
            Err(error) if error.contains("is unavailable") => {
                write!(std::io::stderr(), "skipped compiling with flags for {backend}: {error}").unwrap();
                continue;
            }
            plain => plain.unwrap(),
        };
        assert_eq!(compile("compiler_flags = []\nbucket_bytes = 64").unwrap().len(), plain.len());
        let both = compile(&format!("compiler_flags = ['{flag}']")).unwrap();
        assert_eq!(both.len(), 2 * plain.len());
        let has_debug_information = |code: &Vec<u8>| code.windows(11).any(|name| name == b".debug_info");
        assert_eq!(both.iter().filter(|code| has_debug_information(code)).count(), plain.len());
        let error = compile("unsafe_compiler_flags = ['--no-such-flag']").unwrap_err();
        assert!(error.contains("--no-such-flag"), "{error}");
    }
}

/// The comparison of one small FP6 product.
fn compare(arguments: &str, policy: &str) -> (String, Value) {
    let folder = folder_with(format!("version = 1\n[cpu]\n{policy}"));
    fs::write(folder.path().join("none.toml"), "version = 1").unwrap();
    let line = format!("bench --device cpu ^fp6_gemm.m1n --shape m1n64k256 --json out.json {arguments}");
    (folder.run(&line, 0).stdout, folder.json("out.json"))
}

#[test]
fn against_flags_a_slow_policy_on_either_side() {
    let slow = "force = ['fp6_gemm/blocked']";
    let (printed, report) = compare("--against p.toml", slow);
    assert!(printed.contains("SLOWER, with fp6_gemm/blocked for fp6_gemm/few_rows"), "{printed}");
    assert_eq!(
        report["settings"],
        json!([{ "key": "force", "current": [], "against": ["fp6_gemm/blocked"] }])
    );
    let (printed, report) = compare("--policy p.toml --against none.toml", slow);
    assert_eq!(report["comparisons"][0]["verdict"], "faster", "{printed}");
}

#[test]
fn against_is_quiet_for_an_equal_policy() {
    // It differs on paper, so the verdict must come from the timings.
    let (printed, _) = compare("--against p.toml", "force = ['fp6_gemm/few_rows']");
    assert!(printed.contains("0 slower, 0 faster, 1 within the noise"), "{printed}");
}

#[test]
fn against_says_which_policy_cannot_run_a_problem_and_spares_its_file() {
    let folder = folder_with("version = 1\n[cpu]\nforbid = ['softmax/*']");
    let printed = folder.run("bench --device cpu ^softmax.fwd --shape 4x8 --against p.toml", 1).stdout;
    assert!(printed.contains("skipped under p.toml") && printed.contains("p.toml, line 3"), "{printed}");
    assert!(
        folder.run("bench --device cpu --against p.toml --json p.toml", 1).stderr.contains("named twice")
    );
    assert!(folder.run("test --device cpu --policy p.toml --json p.toml", 1).stderr.contains("named twice"));
}
