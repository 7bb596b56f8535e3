//! Kernels that are wrong on purpose, which the rules must catch.

use kernary_simt::Launch;

use crate::chip::CHIPS;
use crate::rules::flaws;
use crate::tools::Tools;
use crate::variants::Variant;

const SOUND: &str = r#"
struct Params { float* data; long count; };
#define KERNEL(name, threads) extern "C" __global__ void __launch_bounds__(threads) name

KERNEL(sound, 64)(Params p) { p.data[threadIdx.x] = p.count; }
"#;

const FLAWED: &str = r#"
KERNEL(two_arguments, 64)(float* data, long count) { data[threadIdx.x] = count; }

KERNEL(shares, 64)(Params p) {
    __shared__ float shared[1024];
    shared[threadIdx.x] = p.data[threadIdx.x];
    __syncthreads();
    p.data[threadIdx.x] = shared[p.count];
}

KERNEL(indexes_locals, 64)(Params p) {
    float local[4096];
    for (long i = 0; i < p.count; i++) local[(int)p.data[i]] = i;
    p.data[threadIdx.x] = local[threadIdx.x];
}

KERNEL(holds_vectors, 1024)(Params p) {
    float held[300];
    _Pragma("unroll") for (int i = 0; i < 300; i++) asm volatile("; %0" : "=v"(held[i]));
    _Pragma("unroll") for (int i = 0; i < 300; i++) asm volatile("; %0" ::"v"(held[i]));
}

KERNEL(holds_scalars, 64)(Params p) {
    int held[150];
    _Pragma("unroll") for (int i = 0; i < 150; i++) asm volatile("; %0" : "=s"(held[i]));
    _Pragma("unroll") for (int i = 0; i < 150; i++) asm volatile("; %0" ::"s"(held[i]));
}
"#;

#[test]
#[ignore = "needs hipRTC and LLVM 22"]
fn each_rule_catches_a_planted_flaw() {
    let tools = Tools::find();
    let launch = |entry| Launch::new(entry, 1, 64);
    // One chip for each compiler.
    for chip in CHIPS.iter().filter(|chip| ["gfx942", "gfx950"].contains(&chip.name)) {
        let found = |definitions: &[&str], launch: Launch| {
            let macros: String = definitions.iter().map(|line| format!("#define {line}\n")).collect();
            let text = macros + SOUND + if launch.entry == "sound" { "" } else { FLAWED };
            let variant = Variant { chip, file: "planted".into(), text, launches: vec![launch] };
            Vec::from_iter(flaws(&tools, &variant)).join("; ")
        };
        let right = &["WAVE 64", "PARAMS_BYTES 16"][..];
        assert_eq!(found(right, launch("sound")), "");
        for (definitions, launch, flaw) in [
            (right, launch("absent"), "no entry point"),
            (right, launch("two_arguments"), "the host packs 16"),
            (right, launch("indexes_locals"), "bytes of scratch"),
            (right, launch("holds_vectors"), "vector registers"),
            (right, launch("holds_scalars"), "scalar registers"),
            (right, Launch { shared_bytes: chip.shared_kib << 10, ..launch("shares") }, "bytes of LDS"),
            (right, Launch { threads: 128, ..launch("sound") }, "takes 64 threads"),
            (right, Launch { cluster: 2, ..launch("sound") }, "clusters"),
            (&["WAVE 32", "PARAMS_BYTES 16"], launch("sound"), "waves of 64"),
            (&["WAVE 64", "PARAMS_BYTES 5000"], launch("sound"), "the host packs 5000"),
            (&["WAVE 64", "PARAMS_BYTES 5000"], launch("sound"), "5000 bytes of parameters"),
            (&["WAVE 64", "PARAMS_BYTES 16", "FAMILY CDNA3"], launch("sound"), "lacks v_mfma"),
            (&["WAVE 64", "PARAMS_BYTES 16", "data 1"], launch("sound"), "error"),
        ] {
            let found = found(definitions, launch);
            assert!(found.contains(flaw), "on {}, expected {flaw:?} but found {found:?}", chip.name);
        }
    }
}
