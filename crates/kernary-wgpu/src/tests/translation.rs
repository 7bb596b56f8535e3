//! Metal and DX12 get their shaders by translation, which needs no such machine to try. Their compilers use fast
//! math, so each shader is also checked for its fences, and each file that is met against its header.

use std::collections::BTreeSet;
use std::sync::Mutex;

use kernary_conformance::{Tier, compile};
use kernary_core::{Error, Result};
use naga::back::{hlsl, msl};
use wgpu::{Features, Limits};

use super::{assert_success, inspecting, op_files};
use crate::capabilities::Capabilities;
use crate::dispatch::Dispatch;
use crate::shader::{self, records};
use crate::wgsl;

static SOURCES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static FILES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());

fn translate(name: &str, source: &str, capabilities: &Capabilities) -> Result<()> {
    let (module, info) = shader::validate(name, source, capabilities)?;
    super::fences::check(name, source, &module, &info)?;
    // Only Vulkan has cooperative matrices of this size.
    if source.starts_with("enable") {
        return Ok(());
    }
    let options = msl::Options { lang_version: (2, 2), ..Default::default() };
    let (metal, _) = msl::write_string(&module, &info, &options, &Default::default())
        .map_err(|error| Error::compile(name, format!("MSL: {error}")))?;

    let shader_model = if capabilities.subgroups { hlsl::ShaderModel::V6_0 } else { hlsl::ShaderModel::V5_1 };
    let (options, mut direct3d) = (hlsl::Options { shader_model, ..Default::default() }, String::new());
    (hlsl::Writer::new(&mut direct3d, &options, &Default::default()).write(&module, &info, None))
        .map_err(|error| Error::compile(name, format!("HLSL: {error}")))?;
    // A writer leaves out an entry point that it cannot translate.
    assert!(
        metal.contains("kernel void main") && direct3d.contains("[numthreads("),
        "{name} lost its entry point"
    );
    Ok(())
}

fn translate_once(dispatch: &Dispatch, source: &str, capabilities: &Capabilities) -> Result<()> {
    for file in shader::files(dispatch, capabilities) {
        if FILES.lock().unwrap().insert(file.name) {
            super::headers::check(file, dispatch, capabilities)?;
        }
    }
    let is_new = SOURCES.lock().unwrap().insert(source.into());
    if is_new { translate(dispatch.name(), source, capabilities) } else { Ok(()) }
}

#[test]
fn every_shader_translates_to_msl_and_hlsl() {
    for features in [
        Features::empty(),
        Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
    ] {
        let capabilities = Capabilities::new(&Limits::defaults(), features);
        assert_success(&compile(&inspecting(capabilities, translate_once), Tier::Quick, "", |_| {}).unwrap());
        translate("probe", &shader::standalone::<records::Probe>(&wgsl::PROBE, &capabilities), &capabilities)
            .unwrap();
        let write_bytes = shader::standalone::<records::WriteBytes>(&wgsl::WRITE_BYTES, &capabilities);
        translate("write_bytes", &write_bytes, &capabilities).unwrap();
    }
    let files = FILES.lock().unwrap();
    for (name, _) in op_files() {
        assert!(files.contains(&*name), "no case reaches {name}");
    }
}
