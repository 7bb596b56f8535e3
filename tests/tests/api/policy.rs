//! Overrides made by a program.

use kernary::ops::{Gemm, LinearCrossEntropy};
use kernary::policy::{self, GradientCollective, Overrides};
use kernary::{Call, DType, Layout};

fn matrix() -> Layout {
    Layout::new(DType::Bf16, &[64, 64]).unwrap()
}

#[test]
fn a_forced_kernel_is_the_only_one_for_its_op() {
    let kernels = |overrides: Overrides| {
        let target = policy::target_with("sm_90", &overrides).unwrap();
        let gemm = || Call::from(Gemm::new(matrix(), matrix(), matrix()));
        [gemm(), gemm().using("gemm/cublaslt")].map(|call| target.query(call).unwrap().kernel())
    };
    assert_eq!(kernels(Overrides::new()), [Some("gemm/cublaslt"); 2]);
    assert_eq!(kernels(Overrides::new().set("cuda", "force", ["gemm/tiled"])), [Some("gemm/tiled"), None]);
    assert_eq!(kernels(Overrides::new().set("cuda", "forbid", ["*/cublas*"])), [Some("gemm/tiled"), None]);
}

#[test]
fn a_composition_does_not_use_a_forbidden_kernel() {
    let target = policy::target_with("cpu", &Overrides::new().set("cpu", "forbid", ["gemm/tiles"])).unwrap();
    let (labels, loss) = (Layout::new(DType::I64, &[64]).unwrap(), Layout::new(DType::F32, &[]).unwrap());
    let support = target.query(LinearCrossEntropy::new(matrix(), matrix(), labels, loss)).unwrap();
    assert!(support.to_string().contains("gemm/tiles is forbidden by the policy"), "{support}");
}

#[test]
fn a_device_with_its_own_overrides_leaves_the_shared_one_alone() {
    let overrides = Overrides::new().set("cpu", "simd", "portable").set("cpu", "bucket_bytes", 1);
    let overrides =
        overrides.set("cpu", "bucket_bytes", 64).set("cpu", "gradient_collective", GradientCollective::Auto);
    let (shared, own) = (kernary::open("cpu").unwrap(), policy::open_with("cpu", &overrides).unwrap());
    let policy = own.target().policy();
    assert_eq!((policy.gradient_collective(), policy.bucket_bytes()), (GradientCollective::Auto, 64));
    assert_eq!(own.info().architecture, "portable");
    assert_ne!(shared.target().policy(), policy);
    assert_eq!(kernary::open("cpu").unwrap(), shared);
    assert!(policy::install(overrides).unwrap_err().to_string().contains("already fixed"));
}

#[test]
#[allow(unsafe_code, reason = "that is the test")]
fn only_unsafe_code_can_define_a_macro() {
    for key in ["compiler_flags", "unsafe_compiler_flags"] {
        let error = policy::target_with("sm_90", &Overrides::new().set("cuda", key, ["-DA=1"])).unwrap_err();
        assert!(error.to_string().contains("unsafe"), "{error}");
    }
    // SAFETY: nothing is compiled.
    let overrides = unsafe { Overrides::new().set_unchecked("cuda", "unsafe_compiler_flags", ["-DA=1"]) };
    let target = policy::target_with("sm_90", &overrides.set("cuda", "compiler_flags", ["-G"])).unwrap();
    assert_eq!(kernary::backend::compiler_options(target.policy(), "compiler_flags"), ["-G", "-DA=1"]);
}

/// Release 0.1.0 accepted `edited.toml` and its copy in UTF-16, and printed the others under it.
#[test]
fn the_files_of_version_1_keep_their_values() {
    let expected: [(&str, &[&str]); 5] = [
        (
            "cpu",
            &[
                r#"simd = "portable""#,
                "threads = 3",
                r#"gradient_collective = "auto""#,
                "bucket_bytes = 1048576",
            ],
        ),
        (
            "sm_90",
            &[
                r#"force = ["fp6_gemm/mma"]"#,
                r#"forbid = ["gemm/cublaslt"]"#,
                r#"compiler_flags = ["--fmad=false", "--ptxas-options=-O2"]"#,
                r#"unsafe_compiler_flags = ["-DTUNED=1"]"#,
                r#"gradient_collective = "all_reduce""#,
            ],
        ),
        ("gfx942", &[r#"forbid = ["*/rocblas"]"#, r#"compiler_flags = ["-O2"]"#, "bucket_bytes = 64"]),
        (
            "gaudi2",
            &[
                r#"forbid = ["*/fused"]"#,
                r#"graph_compiler = ["RUN_TPC_FUSER=false"]"#,
                r#"unsafe_graph_compiler = ["TUNED=1"]"#,
                r#"gradient_collective = "reduce_scatter""#,
            ],
        ),
        ("webgpu", &[r#"forbid = ["softmax/*"]"#]),
    ];
    for (name, lines) in expected {
        for file in ["edited", "windows", &format!("printed_{name}")] {
            let path = format!("{}/data/v1/policies/{file}.toml", env!("CARGO_MANIFEST_DIR"));
            let target = policy::target_with(name, &Overrides::read(path).unwrap()).unwrap();
            for (key, value) in lines.iter().map(|line| line.split_once(" = ").unwrap()) {
                assert_eq!(
                    target.policy().get(key).unwrap().value().to_string(),
                    value,
                    "{key} of {name} in {file}"
                );
            }
        }
    }
}

#[test]
fn a_released_policy_may_name_kernels_that_are_gone() {
    let overrides =
        Overrides::read(concat!(env!("CARGO_MANIFEST_DIR"), "/data/v1/policies/retired.toml")).unwrap();
    let rows = kernary::Layout::new(kernary::DType::Bf16, &[8, 64]).unwrap();
    for name in ["gaudi2", "webgpu"] {
        let target = policy::target_with(name, &overrides).unwrap();
        assert!(
            target.query(kernary::ops::Geglu::new(rows, rows, rows)).unwrap().kernel().is_some(),
            "{name}"
        );
    }
    policy::target_with("sm_90", &overrides).unwrap();
}
