//! What WGSL allows an adapter, planted in the shaders of one that does otherwise.

use kernary_conformance::Tier;
use kernary_core::ops::{Approximate, GegluBackward};
use kernary_core::{Device, Error};
use wgpu::{AdapterInfo, Backend, DeviceType};

use super::{assert_conforms, open, open_as};
use crate::accelerator::Wgpu;
use crate::capabilities::{knows_subgroups, needs_fences};
use crate::runtime::Setup;

fn planted(plant: fn(&str) -> String) -> Setup {
    Setup { plant: Some(plant), ..Setup::new(None) }
}

pub(super) fn open_planted(plant: fn(&str) -> String) -> Device {
    open_as(&planted(plant)).0
}

/// Makes the shader call `planted`, which `definition` defines, where it calls `function`.
fn replacing(source: &str, function: &str, definition: &str) -> String {
    let with =
        |text: String, before| text.replace(&format!("{before}{function}("), &format!("{before}planted("));
    [" ", "("].into_iter().fold(source.to_owned(), with) + definition
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn f16_subnormals_may_be_flushed() {
    let device = open_planted(|source| {
        let flushing = "fn planted(word: u32) -> vec2f {
            let x = unpack2x16float(word);
            return select(x, vec2f(), abs(x) < vec2(0x1p-14f));
        }";
        replacing(source, "unpack2x16float", flushing)
    });
    assert_conforms(
        &device,
        Tier::Quick,
        &["fp6_gemm every-code x=f32[16,64] e3m2", "rms_norm subnormal-f16"],
    );
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn subgroups_may_be_half_full() {
    let device = open_planted(|source| {
        let halved = source.replace("@builtin(subgroup_size) size", "@builtin(subgroup_size) filled");
        let doubled =
            halved.replace("subgroup_size = size;", "let size = 2u * filled; subgroup_size = size;");
        assert_eq!(source.contains("subgroupShuffle"), halved != doubled && source != halved);
        doubled
    });
    assert_conforms(&device, Tier::Quick, &["layer_norm x=f32[4,275]", "cross_entropy masked"]);
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn exponentials_may_lose_nans() {
    let device = open_planted(|source| {
        let losing = "fn planted(x: vec4f) -> vec4f { return select(exp(x), vec4f(), are_nans(x)); }";
        let fenced = source.replace("const FENCES = false", "const FENCES = true");
        if source.contains("fn are_nans") { replacing(&fenced, "exp", losing) } else { fenced }
    });
    assert_conforms(&device, Tier::Quick, &["nan-stays-in-its-row"]);
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn a_clamp_keeps_no_nan_from_a_gradient() {
    let (device, _) = open(None);
    let [gate, ones, mut dgate, mut dup] =
        [f32::NAN, 1.0, 0.0, 0.0].map(|x| device.upload(&[x], &[1]).unwrap());
    device
        .run(GegluBackward::new(&gate, &ones, &ones, &mut dgate, &mut dup).approximate(Approximate::Tanh))
        .unwrap();
    assert!([dgate, dup].iter().all(|gradient| device.download::<f32>(gradient).unwrap()[0].is_nan()));
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn an_adapter_that_hides_overflow_is_refused() {
    let saturating = planted(|source| source.replace("a + b", "min(a + b, 3e38)"));
    let Err(error) = Wgpu::open(0, &saturating, &Default::default()) else { panic!("it opens") };
    assert!(
        matches!(error, Error::Unavailable { .. }) && error.to_string().contains("must give inf"),
        "{error}"
    );
}

#[test]
fn metal_and_dx12_get_fences_and_dx12_no_subgroups() {
    let of = |backend| AdapterInfo {
        driver: "NVIDIA".into(),
        ..AdapterInfo::new(DeviceType::DiscreteGpu, backend)
    };
    let adapters = [Backend::Vulkan, Backend::Metal, Backend::Dx12].map(of);
    assert_eq!(adapters.each_ref().map(needs_fences), [false, true, true]);
    assert_eq!(adapters.each_ref().map(knows_subgroups), [true, true, false]);
}
