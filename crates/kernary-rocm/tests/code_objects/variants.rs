//! The sources that a target would compile, and a small set that covers them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use kernary_conformance::Tier;
use kernary_core::backend::Stream;
use kernary_core::ops::{Fp6Gemm, Fp6Pack, Gemm};
use kernary_core::{DType, Layout, Result, Target};
use kernary_simt::{Driver, Function, Launch};

use crate::chip::Chip;

/// One source with its definitions, and every way in which the host launches it.
pub struct Variant {
    pub chip: &'static Chip,
    pub file: String,
    pub text: String,
    pub launches: Vec<Launch>,
}

impl Variant {
    /// The host's macros and types, by name.
    pub fn definitions(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut files = self.text.split("#line 1 ");
        let macros = files.next().unwrap_or_default().lines();
        let after_prelude = files.next().and_then(|prelude| prelude.rsplit("\n\n").next());
        let types = after_prelude.unwrap_or_default().lines().filter_map(|line| {
            let (dtype, name) = line.strip_prefix("typedef ")?.strip_suffix(';')?.split_once(' ')?;
            Some((name, dtype))
        });
        let macros = macros.filter_map(|line| line.strip_prefix("#define ")?.split_once(' '));
        macros.filter(|&(name, _)| name != "PARAMS_FIELDS").chain(types)
    }

    pub fn defined(&self, name: &str) -> Option<&str> {
        self.definitions().find(|definition| definition.0 == name).map(|definition| definition.1)
    }

    pub fn is_matrix_kernel(&self) -> bool {
        self.defined("FAMILY").is_some()
    }

    /// What a covering set must have an example of. A matrix kernel has its own code for each chip. A portable one
    /// differs mostly by the width of a wave, so the chips of one width share its variants among them.
    fn features(&self) -> BTreeSet<String> {
        let Self { chip, file, .. } = self;
        let entries = self.launches.iter().map(|launch| format!("{file} {} {}", chip.name, launch.entry));
        let scope = if self.is_matrix_kernel() { chip.name.into() } else { chip.wave.to_string() };
        let definitions = self.definitions().map(|(name, value)| format!("{file} {scope} {name}={value}"));
        // Generated code differs by the functions that it calls, too.
        let generated = self.text.split_once("#line 1 \"formula.cu\"").map_or("", |(_, code)| code);
        let called = generated.split_whitespace().filter_map(|word| Some(word.split_once('(')?.0));
        entries.chain(definitions).chain(called.map(|name| format!("{file} {scope} {name}"))).collect()
    }
}

impl std::fmt::Display for Variant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.chip.name, self.file)?;
        self.definitions().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// Every variant that the full tier or a model's products reach.
pub fn every(chip: &'static Chip) -> Vec<Variant> {
    let recorder = Arc::new(Recorder { chip, by_text: Mutex::default() });
    let target = kernary_rocm::target_with_driver(chip.name, recorder.clone()).unwrap();
    let report = kernary_conformance::compile(&target, Tier::Full, "", |_| {}).unwrap();
    assert!(report.is_success(), "{}", report.failures().map(|f| format!("{f}\n")).collect::<String>());
    build_large_products(&target).unwrap();
    std::mem::take(&mut *recorder.by_text.lock().unwrap()).into_values().collect()
}

/// Enough of `variants` for every entry point to be seen on every chip, and every value of every definition.
pub fn covering(variants: &[Variant]) -> Vec<&Variant> {
    let mut uncovered: Vec<_> = variants.iter().map(|variant| (variant, variant.features())).collect();
    let mut chosen = Vec::new();
    while let Some((best, covered)) = uncovered.iter().max_by_key(|(_, features)| features.len()).cloned() {
        chosen.push(best);
        uncovered.retain_mut(|(variant, features)| {
            if variant.file == best.file {
                features.retain(|feature| !covered.contains(feature));
            }
            !features.is_empty()
        });
    }
    chosen
}

/// No conformance case fills a whole chip, and the products have variants for those that do.
fn build_large_products(target: &Target) -> Result<()> {
    const SIDE: usize = 8192;
    for dtype in [DType::F16, DType::Bf16] {
        let rows = Layout::new(dtype, &[SIDE, SIDE])?;
        let (columns, wide) = (rows.transpose(0, 1)?, Layout::new(DType::F32, &[SIDE, SIDE])?);
        for (a, b) in [(rows, rows), (rows, columns), (columns, rows), (columns, columns)] {
            target.compile(Gemm::new(a, b, rows))?;
            target.compile(Gemm::new(a, b, wide))?;
        }
        for (&format, channels) in DType::FP6.iter().flat_map(|f| [(f, 4 * SIDE), (f, 16 * SIDE)]) {
            let codes = Layout::new(format, &[channels, SIDE])?;
            let (weight, block_scaled) =
                (Fp6Pack::layout(target, codes)?, Fp6Pack::block_scaled_layout(target, codes)?);
            let scales = Layout::new(DType::F32, &[channels])?;
            for tokens in [1, 32, 4096] {
                let (x, y) = (Layout::new(dtype, &[tokens, SIDE])?, Layout::new(dtype, &[tokens, channels])?);
                target.compile(Fp6Gemm::new(x, weight, scales, y))?;
                target.compile(Fp6Gemm::block_scaled(x, block_scaled, y))?;
            }
        }
    }
    Ok(())
}

/// A driver that only notes what it is asked to load.
struct Recorder {
    chip: &'static Chip,
    by_text: Mutex<BTreeMap<String, Variant>>,
}

impl Driver for Recorder {
    fn load(&self, name: &str, text: &str, launch: Launch) -> Result<Box<dyn Function>> {
        let new = || Variant { chip: self.chip, file: name.into(), text: text.into(), launches: Vec::new() };
        self.by_text.lock().unwrap().entry(text.into()).or_insert_with(new).launches.push(launch);
        Ok(Box::new(NotLoaded))
    }

    fn fault_address(&self) -> u64 {
        0
    }
}

struct NotLoaded;

#[allow(unsafe_code, reason = "the trait's method is unsafe")]
impl Function for NotLoaded {
    unsafe fn launch(&self, _: Stream, _: &[u8]) -> Result<()> {
        unreachable!("a target has no device")
    }
}
