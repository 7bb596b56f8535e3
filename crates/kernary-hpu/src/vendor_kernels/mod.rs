//! Tries each of Synapse's kernels in a graph of its own, so that a card's first run names the one at fault.
#![allow(unsafe_code, reason = "the graphs are launched without an op")]

mod probes;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::sync::Arc;

use kernary_conformance::Tier;
use kernary_core::ops::copy::{DST, SRC};
use kernary_core::{Device, Layout, Result, Tensor, bf16, f16};

use crate::accelerator::Gaudi;
use crate::generation::Generation;
use crate::graph::{Elem, Graph, Home, Raw, Region};
use crate::launch::Loaded;
use crate::program::Program;
use crate::queue::Queue;
use crate::recipe::Recipes;

/// A tensor, and all that lies in its memory.
struct Data {
    layout: Layout,
    values: Vec<f64>,
}

type Formula = Box<dyn for<'g> Fn(&[Raw<'g>]) -> Raw<'g>>;

struct Probe {
    guid: String,
    inputs: Vec<Data>,
    formula: Formula,
    expected: Data,
    /// Relative to 1 plus the expected magnitude.
    tolerance: f64,
}

impl Data {
    fn upload(&self, device: &Device) -> Result<Tensor> {
        let (values, shape) = (self.values.iter().copied(), [self.values.len()]);
        match Elem::of(self.layout.dtype()) {
            Elem::F32 => device.upload(&Vec::from_iter(values.map(|value| value as f32)), &shape),
            Elem::F16 => device.upload(&Vec::from_iter(values.map(f16::from_f64)), &shape),
            Elem::Bf16 => device.upload(&Vec::from_iter(values.map(bf16::from_f64)), &shape),
            Elem::I32 => device.upload(&Vec::from_iter(values.map(|value| value as i32)), &shape),
            Elem::U8 | Elem::I8 => device.upload(&Vec::from_iter(values.map(|value| value as u8)), &shape),
        }
    }
}

fn download(tensor: &Tensor) -> Result<Vec<f64>> {
    fn widened<T: kernary_core::Element + Into<f64>>(tensor: &Tensor) -> Result<Vec<f64>> {
        Ok(tensor.device().download::<T>(tensor)?.into_iter().map(Into::into).collect())
    }
    match Elem::of(tensor.dtype()) {
        Elem::F32 => widened::<f32>(tensor),
        Elem::F16 => widened::<f16>(tensor),
        Elem::Bf16 => widened::<bf16>(tensor),
        Elem::I32 => widened::<i32>(tensor),
        Elem::U8 | Elem::I8 => widened::<u8>(tensor),
    }
}

impl Probe {
    fn run(&self, device: &Device, queue: &Arc<Queue>) -> Result<Vec<f64>> {
        let (graph, mut program) = (Graph::default(), Program::default());
        let load = |(at, data): (usize, &Data)| {
            graph.load(&Region::of(Home::Operand(SRC, at), data.layout), data.layout.shape())
        };
        let result = (self.formula)(&Vec::from_iter(self.inputs.iter().enumerate().map(load)));
        graph.store(&Region::of(Home::Operand(DST, 0), self.expected.layout), result);
        program.push(graph);
        assert!(
            program.graphs[0].0.nodes.iter().any(|node| node.guid == self.guid),
            "{} is unused",
            self.guid
        );

        let recipes =
            Recipes::new(Generation::named(&device.info().architecture).unwrap(), Default::default());
        let loaded = Loaded::new("probe", program, &recipes, Some(Arc::clone(queue)))?;
        let inputs = self.inputs.iter().map(|data| data.upload(device)).collect::<Result<Vec<_>>>()?;
        let output =
            device.zeros(Layout::new(self.expected.layout.dtype(), &[self.expected.values.len()])?)?;
        let tensor = |slot, at: usize| if slot == SRC { &inputs[at] } else { &output };
        // SAFETY: each tensor holds its region, and outlives the download.
        unsafe { loaded.run(|slot, at| tensor(slot, at).view().address(), |_| 0.0)? };
        download(&output)
    }

    fn verdict(&self, found: Result<Vec<f64>>) -> Result<(), String> {
        let (found, expected) = (found.map_err(|error| error.to_string())?, &self.expected.values);
        let is_right = |(&found, &expected): (&f64, &f64)| {
            let is_near =
                expected.is_finite() && (found - expected).abs() <= self.tolerance * (1.0 + expected.abs());
            is_near || found == expected || (found.is_nan() && expected.is_nan())
        };
        if found.iter().zip(expected).all(is_right) {
            Ok(())
        } else {
            Err(format!("gave {found:?}, not {expected:?}"))
        }
    }
}

/// Prints a line for each probe, and returns the kernels that failed theirs.
fn failing_kernels(probes: Vec<Probe>) -> Vec<String> {
    let gaudi = Gaudi::open(0, &Default::default()).unwrap();
    let (queue, device) = (Arc::clone(&gaudi.queue), Device::new(gaudi));
    println!("{device}, {:?}: {:?}", device.info().kind, device.info().details);
    let fails = |probe: &Probe| {
        let verdict = probe.verdict(probe.run(&device, &queue));
        println!("{}: {}", probe.guid, verdict.as_ref().map_or_else(String::as_str, |()| "ok"));
        verdict.is_err()
    };
    probes.into_iter().filter(fails).map(|probe| probe.guid).collect()
}

#[test]
#[ignore = "needs a Gaudi card, or the variables that select the stand-in"]
fn each_works_singly() {
    assert_eq!(failing_kernels(probes::all()), [""; 0]);
}

#[test]
fn a_missing_kernel_is_named() {
    let card = support::gaudi3().with("SYNAPSE_STAND_IN_WITHOUT", "layer_norm_bwd");
    card.run(|| assert_eq!(failing_kernels(probes::all()), ["layer_norm_bwd_f32"]));
}

#[test]
fn a_division_that_is_not_correctly_rounded_is_named() {
    support::gaudi2().run(|| {
        let by_nearest_reciprocal =
            probes::rounds_correctly("mult_fwd_f32", |a, b| a * b.graph().constant(1.0).div_precise(b));
        let probes = vec![probes::rounds_correctly("div_fwd_f32", |a, b| a / b), by_nearest_reciprocal];
        assert_eq!(failing_kernels(probes), ["div_fwd_f32", "mult_fwd_f32"]);
    });
}

#[test]
fn every_kernel_that_an_op_uses_has_a_probe() {
    support::gaudi2().run(|| {
        let report = kernary_conformance::compile(&crate::target("gaudi2").unwrap(), Tier::Quick, "", |_| {});
        assert!(report.as_ref().unwrap().is_success(), "{}", report.unwrap());
        let (mut unprobed, probes) = (support::kernels(), probes::all());
        assert!(unprobed.contains(&"gemm".into()));
        unprobed.retain(|guid| probes.iter().all(|probe| probe.guid != *guid));
        assert_eq!(unprobed, [""; 0]);
    });
}
