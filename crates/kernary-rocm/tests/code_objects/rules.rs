//! What a variant's code must be like.

use std::collections::BTreeSet;

use kernary_simt::Launch;

use crate::code_object::{Kernel, Metadata};
use crate::tools::Tools;
use crate::variants::Variant;

const MOST_PARAMETER_BYTES: usize = 4096;

/// Compiles `variant`, and says what is wrong with the result.
pub fn flaws(tools: &Tools, variant: &Variant) -> BTreeSet<String> {
    let chip = variant.chip;
    let code = match tools.compile(chip.name, &variant.file, &variant.text) {
        Ok(code) => code,
        Err(error) => return [error.to_string()].into(),
    };
    let metadata = Metadata::of(&code);
    assert!(metadata.target.ends_with(chip.name), "asked for {}, got {}", chip.name, metadata.target);

    let mut flaws = BTreeSet::new();
    for launch in &variant.launches {
        match metadata.kernels.iter().find(|kernel| kernel.name == launch.entry) {
            Some(kernel) => flaws.extend(launch_flaws(variant, kernel, launch)),
            None => flaws.extend([format!("has no entry point {}", launch.entry)]),
        }
    }
    let usual = || chip.matrix_instructions[usize::from(variant.defined("T") == Some("bf16"))];
    let scaled = (variant.file == "fp6_gemm_scaled.cu").then_some("v_mfma_scale_f32_16x16x128_f8f6f4");
    if let Some(instruction) = scaled.or_else(|| variant.is_matrix_kernel().then(usual))
        && !tools.disassemble(&code).split_whitespace().any(|word| word == instruction)
    {
        flaws.insert(format!("lacks {instruction}"));
    }
    flaws
}

/// A formula that loops over rows keeps a mask of lanes for each of a thread's vectors. It may park those in the lanes
/// of a vector register, which touches no memory.
fn may_spill_scalars(variant: &Variant) -> bool {
    variant.file == "formula.cu" && variant.defined("LOOPS") == Some("1")
}

fn launch_flaws(variant: &Variant, kernel: &Kernel, launch: &Launch) -> Vec<String> {
    let Kernel { name, wave, most_threads, scratch_bytes, vector_spills, scalar_spills, .. } = kernel;
    let number = |name| variant.defined(name).and_then(|value| value.parse::<usize>().ok()).expect(name);
    let (host_wave, packed_bytes) = (number("WAVE"), number("PARAMS_BYTES"));
    let shared_bytes = kernel.shared_bytes + launch.shared_bytes;
    let own = kernel.arguments.iter().filter(|argument| !argument.kind.starts_with("hidden_"));
    let arguments: Vec<_> = own.map(|argument| (&*argument.kind, argument.offset, argument.size)).collect();
    let rules = [
        (
            *wave == variant.chip.wave && *wave == host_wave,
            format!("has waves of {wave}, and WAVE {host_wave}"),
        ),
        (launch.threads <= *most_threads, format!("takes {most_threads} threads, not {}", launch.threads)),
        (launch.cluster == 1, "is launched in clusters".into()),
        (shared_bytes <= variant.chip.shared_kib << 10, format!("needs {shared_bytes} bytes of LDS")),
        (
            arguments == [("by_value", 0, packed_bytes)],
            format!("takes {arguments:?}, but the host packs {packed_bytes} bytes at 0"),
        ),
        (packed_bytes <= MOST_PARAMETER_BYTES, format!("takes {packed_bytes} bytes of parameters")),
        (*scratch_bytes == 0 && !kernel.has_dynamic_stack, format!("uses {scratch_bytes} bytes of scratch")),
        (*vector_spills == 0, format!("spills {vector_spills} vector registers")),
        (
            *scalar_spills == 0 || may_spill_scalars(variant),
            format!("spills {scalar_spills} scalar registers"),
        ),
    ];
    rules.into_iter().filter(|(holds, _)| !holds).map(|(_, flaw)| format!("{name} {flaw}")).collect()
}
