//! Compiles the kernels for AMD's chips and reads the code objects. It runs none of them.
//!
//! The tools come from one prefix, whose `lib` is in `KERNARY_LIBRARY_PATH`: conda-forge's `hip-runtime-amd=6.3.3
//! rocm-device-libs=6.4.3 clang-22 lld=22 llvm-tools=22`. That hipRTC predates gfx950, which upstream clang compiles
//! with hipRTC's header instead.
#![cfg(target_os = "linux")]

mod chip;
mod code_object;
mod planted;
mod rules;
mod tools;
mod variants;

use std::process::{Command, Stdio};

use chip::CHIPS;
use tools::Tools;
use variants::Variant;

/// If set, the one target to check.
const ONLY_TARGET: &str = "KERNARY_TEST_TARGET";
/// If set, the one file to check.
const ONLY_FILE: &str = "KERNARY_TEST_FILE";
/// In a child process, `index/count`: which variants it checks.
const SHARD: &str = "KERNARY_TEST_SHARD";

#[test]
#[ignore = "needs hipRTC and LLVM 22"]
fn a_covering_set_compiles_to_sound_code() {
    check(variants::covering);
}

#[test]
#[ignore = "needs hipRTC and LLVM 22, and hours of CPU time"]
fn every_variant_compiles_to_sound_code() {
    check(|variants| variants.iter().collect());
}

fn check(select: fn(&[Variant]) -> Vec<&Variant>) {
    let Ok(shard) = std::env::var(SHARD) else { return rerun_in_shards() };
    let (index, count) = shard.split_once('/').unwrap();
    assert_eq!(kernary_rocm::TARGETS, CHIPS.each_ref().map(|chip| chip.name));
    let only = std::env::var(ONLY_TARGET).ok();
    let chips = CHIPS.iter().filter(|chip| only.as_ref().is_none_or(|only| only == chip.name));
    let (tools, mut every) = (Tools::find(), Vec::from_iter(chips.flat_map(variants::every)));
    assert!(!every.is_empty(), "{ONLY_TARGET} is {only:?}, but must be one of {:?}", kernary_rocm::TARGETS);
    if let Ok(file) = std::env::var(ONLY_FILE) {
        every.retain(|variant| variant.file == file);
        assert!(!every.is_empty(), "{ONLY_FILE} is {file:?}, but must name a file such as \"softmax.cu\"");
    }
    let own = select(&every).into_iter().skip(index.parse().unwrap()).step_by(count.parse().unwrap());
    let (mut checked, mut flawed) = (0, 0);
    for variant in own {
        let flaws = Vec::from_iter(rules::flaws(&tools, variant));
        checked += 1;
        if !flaws.is_empty() {
            flawed += 1;
            eprintln!("{variant}: {}", flaws.join("; "));
        }
    }
    eprintln!("shard {shard} checked {checked} of {} variants", every.len());
    assert_eq!(flawed, 0, "variants have flaws");
}

/// hipRTC compiles one source at a time in a process, so the current test runs again in one for each core.
fn rerun_in_shards() {
    let (test, count) = (std::thread::current(), std::thread::available_parallelism().unwrap().get());
    let spawn = |index| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--ignored", "--nocapture", "--exact", test.name().unwrap()]);
        child.env(SHARD, format!("{index}/{count}")).stdout(Stdio::piped()).spawn().unwrap()
    };
    let children = Vec::from_iter((0..count).map(spawn));
    let outputs = Vec::from_iter(children.into_iter().map(|child| child.wait_with_output().unwrap()));
    for output in outputs {
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    }
}
