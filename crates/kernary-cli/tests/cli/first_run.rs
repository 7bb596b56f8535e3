//! What a card's owner runs: `query`, `doctor`, and a bundle on a machine with no compiler.

use std::fs;

use super::{Folder, finish, printed_json};

#[test]
fn a_query_says_how_well_a_call_would_run() {
    let answer =
        printed_json("query --json --target sm_80 fp6_gemm x=f32[64,4096] weight=e2m3[4096,4096]:mx");
    assert_eq!(
        [&answer["kernel"], &answer["grade"], &answer["evidence"]],
        ["fp6_gemm/plain", "last-resort", "compiled"]
    );
    assert!(answer["advice"][0].as_str().unwrap().contains("no tensor") && answer["estimate_us"].is_null());

    let folder = Folder::new();
    let found =
        folder.run("query --target sm_90 rms_norm x=bf16[8, 4096]/8192,1@16 y=auto eps=1e-5", 0).stdout;
    assert!(found.ends_with(": tuned, run on hardware\n"), "{found}");
    assert!(folder.run("query --target sm_90 rms_norm x=bf16[8,64]/1,8", 1).stdout.contains("dense rows"));
}

#[test]
fn lamb_takes_one_pass_on_hopper_as_the_optimizers_call_it_but_not_on_shards() {
    const CALL: &str = "lamb params=f32[4096] grads=f32[4096] m=f32[4096] v=f32[4096] step=i64[]";
    let kernel =
        |more: &str| printed_json(&format!("query --json --target sm_90 {CALL} {more}"))["kernel"].take();
    assert_eq!(kernel("tensor_steps=i64[] synced_copies=bf16[4096]"), "lamb/on_chip");
    assert_eq!(["shard_squares=f32[1,2]", "whole_squares=f32[1,2]"].map(kernel), ["lamb/two_pass"; 2]);
}

#[test]
fn a_mistake_in_a_query_is_named() {
    for (call, message) in [
        ("rmsnorm", "the nearest is `rms_norm`"),
        ("rms_norm", "`x` is missing"),
        ("rms_norm x", "must be a name, `=` and a value"),
        ("rms_norm x=f32[8] x=f32[8]", "`x` is given twice"),
        ("rms_norm x=f32[8] wieght=f32[8]", "the nearest is `weight`"),
        ("rms_norm x=f64[8]", "must be a tensor such as"),
        ("rms_norm x=f32[8]@3", "must be a tensor such as"),
        ("rms_norm x=f32[8] eps=small", "must be a number"),
        ("rms_norm x=f32[8] eps=-1", "`eps` is -1.0"),
        ("rms_norm x=f32[99999999999,99999999999]", "overflows"),
        (
            "fp6_gemm x=f16[4,64] weight=e2m3[64,64]:mx scales=u8[64,2]",
            "holds block scales and takes no others",
        ),
        ("fp6_gemm x=f16[4,64] weight=e2m3[64,64]:packed scales=u8[64,2]", "block scales go to `fp6_pack`"),
        ("lamb grads=f32[8]", "`params`"),
        (
            "fp6_pack codes=e2m3[64,64] packed=e2m3[64,64]:mx block_scales=u8[64,3]",
            "`block_scales` has shape [64, 3]",
        ),
    ] {
        let stderr = Folder::new().run(&format!("query --target cpu {call}"), 1).stderr;
        assert!(stderr.contains(message), "{call}: {stderr}");
    }
}

#[test]
fn the_doctor_checks_times_and_keeps_paths_to_itself() {
    let folder = Folder::new();
    let libraries = folder.path().join("secret project");
    fs::create_dir(&libraries).unwrap();
    fs::write(libraries.join("libnvrtc.so.13"), "no library").unwrap();
    let mut doctor = folder.command("doctor --device cpu --seconds 4 --out report.md");
    let finished = finish(doctor.env("KERNARY_LIBRARY_PATH", &libraries));
    let report = fs::read_to_string(folder.path().join("report.md")).unwrap();
    assert_eq!((finished.status, &finished.stdout), (Some(0), &report));
    assert!(
        ["cuda backend", " 0 failed", "scratch MiB", "Nothing failed"]
            .iter()
            .all(|text| report.contains(text)),
        "{report}"
    );
    assert!(!report.contains("secret") && !report.contains("project"), "{report}");
}

#[test]
fn the_doctor_fails_and_still_reports_if_no_device_opens() {
    let folder = Folder::new();
    for (line, bundle) in
        [("doctor --out report.md", "secret/kernels"), ("doctor --device cuda:99 --out report.md", "")]
    {
        let finished = finish(folder.command(line).env("KERNARY_BUNDLE", bundle));
        let report = fs::read_to_string(folder.path().join("report.md")).unwrap();
        assert_eq!((finished.status, &finished.stdout), (Some(1), &report));
        assert!(report.contains("FAILED") && !report.contains("secret"), "{report}");
    }
}

#[test]
fn calls_are_added_to_a_record_as_an_editor_left_it() {
    let (folder, typed) = (Folder::new(), "\u{feff}# mine\r\nkernary record 1\r\nrms_norm x=f32[8] # typed");
    fs::write(folder.path().join("calls"), typed).unwrap();
    let finished = finish(folder.command("bench --device cpu ^copy").env("KERNARY_RECORD", "calls"));
    assert_eq!(finished.status, Some(0), "{}", finished.stderr);
    let record = fs::read_to_string(folder.path().join("calls")).unwrap();
    assert!(record.starts_with(&format!("{typed}\ncopy ")), "{record}");
}

#[test]
fn a_record_that_cannot_be_compiled_is_refused_by_name() {
    let folder = Folder::new();
    let compile = |target: &str| {
        folder.run(&format!("compile --target {target} --record calls --bundle out"), 1).stderr
    };
    for (text, target, message) in [
        ("weights", "sm_86", "calls: is not a record"),
        ("kernary record 2\n", "sm_86", "calls: is a `kernary record 2`"),
        ("kernary record 1\n", "sm_86", "calls: holds no calls"),
        (
            "\u{feff}kernary record 1\r\n\r\n# cut short\r\nrms_norm x=f32[8",
            "sm_86",
            "calls: line 4: rms_norm: `x` is",
        ),
        ("kernary record 1\nrms_norm x=f32[8]", "webgpu", "no other needs a bundle"),
        ("kernary record 1\nrms_norm x=f32[8]", "sm_86/0", "multiprocessors"),
        ("kernary record 1\nrms_norm x=f32[8]", "sm_86/-5", "multiprocessors"),
        ("kernary record 1\n\u{feff}kernary record 1\nrms_norm", "sm_86", "line 3: rms_norm: `x` is missing"),
    ] {
        fs::write(folder.path().join("calls"), text).unwrap();
        let stderr = compile(target);
        assert!(stderr.contains(message) && !folder.path().join("out").exists(), "{stderr}");
    }
    folder.run("compile --target sm_86 --record calls", 2);
    folder.run("compile --target sm_86 --record calls --bundle out --tier full", 2);

    fs::write(folder.path().join("notes"), "mine").unwrap();
    let stderr = finish(folder.command("ops --device cpu").env("KERNARY_RECORD", "notes")).stderr;
    assert!(stderr.contains("notes: is not a record"), "{stderr}");
    assert_eq!(fs::read(folder.path().join("notes")).unwrap(), b"mine");
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[test]
fn a_bundle_serves_a_machine_with_no_compiler() {
    use stand_in_setup::{StandIn, hip};

    const CALLS: &str = "
        kernary record 1
        rms_norm x=bf16[8192,4096] weight=bf16[4096] eps=1e-5
        fp6_gemm x=f16[3,256] weight=e3m2[64,256]:mx";
    let (folder, answers) =
        (Folder::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/v1/cases/layers.safetensors"));
    let on = |stand_in: StandIn, line: &str, variable: [&str; 2]| {
        let cache = tempfile::tempdir().unwrap();
        let mut command = folder.command(line);
        finish(
            command
                .envs(stand_in.variables().unwrap())
                .env(variable[0], variable[1])
                .env("KERNARY_CACHE_DIR", cache.path()),
        )
    };
    let bare = |line: &str, bundle: &str| {
        on(hip::stand_in_without_compiler("gfx1100"), line, ["KERNARY_BUNDLE", bundle])
    };
    fs::copy(answers, folder.path().join("cases")).unwrap();
    fs::write(folder.path().join("calls"), CALLS.trim_start().to_owned() + "\n").unwrap();
    let recorded = finish(folder.command("replay cases --device cpu").env("KERNARY_RECORD", "calls"));
    assert_eq!(recorded.status, Some(0), "{}", recorded.stderr);
    let compiled = on(
        hip::stand_in("gfx1100", false),
        "compile --target gfx1100 --record calls --bundle kernels",
        ["UNUSED", ""],
    );
    assert_eq!(compiled.status, Some(0), "{}", compiled.stderr);

    assert!(bare("replay cases --device rocm", "").stdout.contains("cannot be compiled"));
    let replayed = bare("replay cases --device rocm", "kernels");
    assert_eq!(replayed.status, Some(0), "{}{}", replayed.stdout, replayed.stderr);
    let missing = bare("query --device rocm softmax x=f16[4,64]", "kernels").stdout;
    assert!(
        missing.contains("is in no bundle") && missing.contains("compile it for gfx1100/48"),
        "{missing}"
    );

    let whole = fs::read(folder.path().join("kernels")).unwrap();
    let release = format!("\"kernary\":\"{}\"", env!("CARGO_PKG_VERSION"));
    let flipped = |at: usize| {
        Vec::from_iter(whole.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)))
    };
    let in_release =
        whole.windows(release.len()).position(|part| part == release.as_bytes()).unwrap() + release.len() - 2;
    for (bytes, message) in [
        (flipped(whole.len() - 1), "other: is damaged"),
        (flipped(in_release), "compile the record again"),
        (whole[..whole.len() / 2].into(), "other: is truncated"),
        (fs::read(answers).unwrap(), "other: is not a bundle"),
    ] {
        fs::write(folder.path().join("other"), bytes).unwrap();
        let stderr = bare("ops --device rocm", "other").stderr;
        assert!(stderr.contains(message), "{stderr}");
    }
}
