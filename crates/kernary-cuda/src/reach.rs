//! What the tiers that run on a card reach there: the quick one under compute-sanitizer, and the huge one.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::sync::{Arc, Mutex};

use kernary_conformance::{Tier, compile};
use kernary_core::{Result, Target};
use kernary_simt::device::NoDevice;
use kernary_simt::{Driver, Function, Gpu, Launch};

use crate::architecture::Architecture;

/// sm_90 never runs it, so `fp6_gemm::tests` does.
const WITHOUT_CLUSTERS: &str = "fp6_gemm_mma.cu fp6_add_splits";

/// Only sm_120 has their instruction, and `tests/scaled_mma` runs them.
const NOT_ON_HOPPER: [&str; 2] = ["fp6_gemm_scaled.cu", "fp6_scaled.h"];

/// A driver that compiles nothing. For each source, it notes the entry points and whether they run in clusters.
#[derive(Default)]
struct Recorder(Mutex<HashMap<String, BTreeSet<(&'static str, bool)>>>);

impl Driver for Recorder {
    fn load(&self, _: &str, text: &str, launch: Launch) -> Result<Box<dyn Function>> {
        self.0.lock().unwrap().entry(text.into()).or_default().insert((launch.entry, launch.cluster > 1));
        Ok(Box::new(NoDevice))
    }

    fn fault_address(&self) -> u64 {
        0
    }
}

impl Recorder {
    /// The files that were loaded, and each entry point: alone, with its file, and with each switch that was set.
    fn features(&self) -> BTreeSet<String> {
        let mut all = BTreeSet::new();
        for (text, launches) in &*self.0.lock().unwrap() {
            let mut parts = text.split("#line 1 \"");
            let definitions = parts.next().unwrap().lines().filter_map(|line| line.strip_prefix("#define "));
            let switches =
                Vec::from_iter(definitions.filter(|line| line.ends_with(" 0") || line.ends_with(" 1")));
            let files = Vec::from_iter(parts.map(|part| part.split_once('"').unwrap().0));
            for &(name, is_clustered) in launches {
                let (entry, manner) = (
                    format!("{} {name}", files[files.len() - 1]),
                    if is_clustered { " in a cluster" } else { "" },
                );
                all.extend(switches.iter().map(|switch| format!("{entry} with {switch}{manner}")));
                all.extend([name.into(), entry]);
            }
            all.extend(files.into_iter().map(String::from));
        }
        all
    }
}

/// The kernels of sm_90 that no case of `tier` reaches, and what the others load.
fn reach(tier: Tier) -> (Vec<&'static str>, BTreeSet<String>) {
    let (Architecture { capability, limits, .. }, recorder) =
        (Architecture::named("sm_90").unwrap(), Arc::new(Recorder::default()));
    let gpu = Gpu { arch: Arc::new(limits), driver: recorder.clone() };
    let target = Target::new("sm_90", crate::kernel_list(&gpu, capability, None));
    let report = compile(&target, tier, "", |_| {}).unwrap();
    assert!(report.is_success(), "{:#?}", report.failures().collect::<Vec<_>>());
    let is_reached = |name: &&str| {
        let passed = kernary_conformance::Verdict::Passed;
        report.outcomes().iter().any(|outcome| outcome.kernel == Some(name) && outcome.verdict == passed)
    };
    let unreached = target.kernels().iter().map(|kernel| kernel.name()).filter(|name| !is_reached(name));
    (unreached.collect(), recorder.features())
}

/// Every file of device code but the tests' own, and every entry point in one.
fn written() -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for folder in ["simt", "cuda"] {
        for entry in fs::read_dir(format!("{}/../../kernels/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap() {
            let (path, file) =
                entry.map(|entry| (entry.path(), entry.file_name().into_string().unwrap())).unwrap();
            if file.starts_with("test_") || NOT_ON_HOPPER.contains(&&*file) {
                continue;
            }
            let text = fs::read_to_string(path).unwrap();
            let entries =
                text.lines().filter_map(|line| Some(line.strip_prefix("KERNEL(")?.split_once(',')?.0));
            // A header's entry point is loaded under the name of the file that it serves.
            all.extend(
                entries.map(|name| if file.ends_with(".h") { name.into() } else { format!("{file} {name}") }),
            );
            all.insert(file);
        }
    }
    assert!(all.contains("lamb_on_chip.cu lamb_clear"), "{all:?}");
    all
}

#[test]
fn the_quick_tier_reaches_every_kernel_file_entry_point_and_switch() {
    let (unreached, loaded) = reach(Tier::Quick);
    assert_eq!(unreached, [""; 0]);
    let mut wanted = &written() | &reach(Tier::Full).1;
    wanted.remove(WITHOUT_CLUSTERS);
    assert!(wanted.is_subset(&loaded), "no quick case reaches {:#?}", &wanted - &loaded);
}

#[test]
fn the_huge_tier_reaches_every_kernel_file_and_entry_point_that_can_take_such_a_tensor() {
    let (unreached, loaded) = reach(Tier::Huge);
    assert_eq!(
        unreached,
        ["gemm/cublaslt_padded", "expert_routing/counting", "kept_rows/scan", "batched_gemm/composed"]
    );
    let missing = Vec::from_iter(written().into_iter().filter(|name| !loaded.contains(name)));
    assert_eq!(
        missing,
        [
            "attention_combine.cu",
            "attention_combine.cu attention_combine",
            "attention_prepare.cu attention_dsinks",
            WITHOUT_CLUSTERS,
            "kept_rows.cu",
            "kept_rows.cu kept_rows",
            "pad.cu",
            "pad.cu pad",
            "pad.cu unpad"
        ]
    );
}
