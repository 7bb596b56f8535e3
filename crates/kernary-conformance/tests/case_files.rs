//! Case files, as users write, damage and replay them.

use std::path::{Path, PathBuf};

use kernary_conformance::{Report, replay};
use kernary_core::Result;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

type Tensor<'a> = (&'a str, &'a [usize], &'a [f32]);

fn answers() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/answers.safetensors")
}

fn on_cpu(file: &Path, out: Option<&Path>) -> Result<Report> {
    replay(&kernary_cpu::open()?, file, out, |_| {})
}

/// Vectors named `target`, and `indices`, are stored as i64.
fn file(metadata: &[(&str, &str)], tensors: &[Tensor<'_>]) -> Vec<u8> {
    let encode = |&(name, shape, values): &Tensor<'_>| match name.ends_with("/target") && shape.len() == 1
        || name.ends_with("indices")
    {
        true => (Dtype::I64, values.iter().flat_map(|&value| (value as i64).to_le_bytes()).collect()),
        false => (Dtype::F32, values.iter().flat_map(|value| value.to_le_bytes()).collect()),
    };
    let encoded: Vec<(Dtype, Vec<u8>)> = tensors.iter().map(encode).collect();
    let views = (tensors.iter().zip(&encoded))
        .map(|(tensor, (dtype, bytes))| (tensor.0, TensorView::new(*dtype, tensor.1.into(), bytes).unwrap()));
    let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    safetensors::serialize(views, Some(metadata)).unwrap()
}

fn replay_bytes(bytes: &[u8]) -> Result<Report> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cases.safetensors");
    std::fs::write(&path, bytes).unwrap();
    on_cpu(&path, None)
}

/// Replays one case named `c`, and checks how its outcome starts and what it says.
#[track_caller]
fn check(options: &str, tensors: &[Tensor<'_>], verdict: &str, says: &str) {
    let report = replay_bytes(&file(&[("c", options), ("format", "pt")], tensors)).unwrap();
    let [outcome] = report.outcomes() else { panic!("{report}") };
    assert!(outcome.to_string().starts_with(verdict) && outcome.to_string().contains(says), "{outcome}");
}

#[test]
fn every_recorded_answer_passes() {
    let report = on_cpu(&answers(), None).unwrap();
    assert_eq!(report.to_string(), "41 passed, 0 failed, 0 unsupported", "{:#?}", report.outcomes());
}

#[test]
fn results_are_saved_under_the_same_names_and_replay() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.safetensors");
    let first = on_cpu(&answers(), Some(&out)).unwrap();
    assert_eq!(on_cpu(&out, None).unwrap().to_string(), first.to_string());

    let (recorded, saved) = (std::fs::read(answers()).unwrap(), std::fs::read(&out).unwrap());
    let saved = SafeTensors::deserialize(&saved).unwrap();
    for (name, tensor) in SafeTensors::deserialize(&recorded).unwrap().iter() {
        match name.split_once("/out/") {
            None => assert_eq!(saved.tensor(name).unwrap(), tensor),
            Some(_) => assert_eq!(saved.tensor(name).unwrap().shape(), tensor.shape()),
        }
    }
}

#[test]
fn results_are_saved_for_failed_and_unchecked_cases_and_never_over_the_input() {
    let folder = tempfile::tempdir().unwrap();
    let [path, out] = ["in", "out"].map(|name| folder.path().join(name));
    let options = r#"{"op": "rms_norm", "eps": 0}"#;
    let tensors: [Tensor<'_>; 3] =
        [("a/in/x", &[1], &[2.0]), ("a/out/y", &[1], &[7.0]), ("b/in/x", &[1], &[-2.0])];
    let bytes = file(&[("a", options), ("b", options), ("c", "{")], &tensors);
    std::fs::write(&path, &bytes).unwrap();
    let report = on_cpu(&path, Some(&out)).unwrap();
    assert_eq!(report.to_string(), "0 passed, 2 failed, 0 unsupported, 1 with no recorded outputs");
    assert_eq!(on_cpu(&out, None).unwrap().to_string(), "2 passed, 1 failed, 0 unsupported");

    let same = folder.path().join(".").join("in");
    assert!(on_cpu(&path, Some(&same)).unwrap_err().to_string().contains("is the file being replayed"));
    assert!(on_cpu(&path, Some(&out.join("x"))).unwrap_err().to_string().contains("cannot be created"));
    assert_eq!(std::fs::read(&path).unwrap(), bytes);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn bad_files_are_errors_that_name_the_cause() {
    let whole = std::fs::read(answers()).unwrap();
    let x: Tensor<'_> = ("c/in/x", &[1], &[1.0]);
    for (bytes, says) in [
        (Vec::new(), "truncated"),
        (whole[..100].to_vec(), "truncated"),
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (b"this is a text file, and no more".to_vec(), "not a safetensors file"),
        (file(&[("version", "2"), ("c", "{}")], &[x]), "has version 2"),
        (file(&[("version", "one"), ("c", "{}")], &[x]), "a version is a whole number"),
        (file(&[("version", "1")], &[x]), "holds no cases"),
        (file(&[("d", "{}")], &[x]), "no case \"c\""),
        (file(&[("c", "{}")], &[("weight", &[1], &[1.0])]), "CASE/in/NAME"),
    ] {
        let error = replay_bytes(&bytes).unwrap_err().to_string();
        assert!(error.contains(says) && error.contains("cases.safetensors"), "{error}");
    }
}

#[test]
fn what_is_unknown_or_inconsistent_is_reported() {
    let (x, y): (Tensor<'_>, Tensor<'_>) =
        (("c/in/x", &[1, 2], &[2.0, -2.0]), ("c/out/y", &[1, 2], &[1.0, -1.0]));
    let norm = r#"{"op": "rms_norm"}"#;
    check(norm, &[x, y], "ok", "");
    check(r#"{"op": "convolution"}"#, &[x, y], "unsupported", "\"convolution\" is unknown");
    check(r#"{"op": "rms_norm", "epsilon": 1}"#, &[x, y], "unsupported", "`epsilon` is unknown");
    check(r#"{"op": "rms_norm", "casting": "none"}"#, &[x, y], "unsupported", "\"none\"");
    check(norm, &[x, y, ("c/in/z", &[], &[0.0])], "unsupported", "input `z` is unknown");
    check(r#"{"op": "rms_norm", "eps": []}"#, &[x, y], "FAILED", "must be a number");
    check(r#"{"op": "rms_norm", "eps": NaN}"#, &[x, y], "FAILED", "`eps` is NaN");
    check("{}", &[x, y], "FAILED", "no `op`");
    check(norm, &[y], "FAILED", "`x` is missing");
    check(norm, &[x, y, ("c/in/w", &[3], &[1.0; 3])], "FAILED", "must have shape [2]");
    check(norm, &[x, ("c/out/y", &[2, 1], &[1.0, -1.0])], "FAILED", "recorded with [2, 1]");
    check(norm, &[x, y, ("c/out/dx", &[1, 2], &[0.0; 2])], "FAILED", "no such output");
    check(norm, &[("c/in/x", &[1 << 30, 0], &[])], "FAILED", "limit");
}

#[test]
fn answers_must_be_within_their_share_and_nan_only_where_recorded() {
    let norm = |x: f32, y: f32, verdict| {
        check(
            r#"{"op": "rms_norm", "eps": 0}"#,
            &[("c/in/x", &[1], &[x]), ("c/out/y", &[1], &[y])],
            verdict,
            "",
        );
    };
    norm(3.0, 1.00009, "ok");
    norm(3.0, 1.00011, "FAILED");
    norm(3.0, f32::INFINITY, "FAILED");
    norm(3.0, f32::NAN, "FAILED");
    norm(f32::NAN, 1.0, "FAILED");
    norm(f32::NAN, f32::NAN, "ok");
}

#[test]
fn layers_take_empty_shapes_and_scaled_gradients() {
    let empty = |name| -> Tensor<'_> { (name, &[0, 2], &[]) };
    let (w, dw): (Tensor<'_>, Tensor<'_>) = (("c/in/w", &[2], &[1.0; 2]), ("c/out/dw", &[2], &[0.0; 2]));
    check(
        r#"{"op": "layer_norm"}"#,
        &[empty("c/in/x"), empty("c/in/dy"), empty("c/out/dx"), w, dw],
        "ok",
        "",
    );

    let loss = |target: f32, verdict, says| {
        let inputs: [Tensor<'_>; 3] =
            [("c/in/x", &[1, 2], &[0.0; 2]), ("c/in/target", &[1], &[target]), ("c/in/dy", &[], &[4.0])];
        let outputs: [Tensor<'_>; 2] = [("c/out/y", &[], &[2f32.ln()]), ("c/out/dx", &[1, 2], &[-1.0, 1.0])];
        let options = r#"{"op": "cross_entropy", "softcap": null, "logit_scale": 0.5}"#;
        check(options, &[inputs.as_slice(), &outputs].concat(), verdict, says);
    };
    loss(0.0, "ok", "");
    loss(2.0, "FAILED", "`labels` holds 2");
}

#[test]
fn lamb_follows_its_peer_and_that_peer_s_switches() {
    let step = |options: &str, p: [f32; 2], verdict, says| {
        let tensors: [Tensor<'_>; 3] =
            [("c/in/p0", &[2], &[3.0, 4.0]), ("c/in/g0", &[1, 2], &[0.6, 0.8]), ("c/out/p0", &[2], &p)];
        check(
            &format!(r#"{{"op": "lamb", "lr": 0.1, "weight_decay": 0, {options}}}"#),
            &tensors,
            verdict,
            says,
        );
    };
    let (plain, adapted) = ([2.9, 3.9], [2.646447, 3.646447]);
    step(r#""peer": "deepspeed", "max_grad_norm": 0.0"#, [2.888197, 3.888197], "ok", "");
    step(r#""peer": "deepspeed", "bias_correction": false"#, adapted, "ok", "");
    step(r#""peer": "apex""#, plain, "ok", "");
    step(r#""peer": "apex""#, [2.9002, 3.9], "FAILED", "`p0`[0]");
    step(r#""peer": "apex", "use_nvlamb": true, "max_grad_norm": Infinity"#, adapted, "ok", "");
    step(
        r#""peer": "timm", "always_adapt": true, "trust_clip": true, "max_grad_norm": null"#,
        plain,
        "ok",
        "",
    );
    step(r#""peer": "timm", "caution": true"#, plain, "unsupported", "`caution`");
    step(r#""peer": "mine""#, plain, "unsupported", "must name a variant");
}

#[test]
fn adamw_takes_amsgrad_and_maximize() {
    // With betas of 0, the second step is 1, or with the first step's `v`, 1/4.
    for (switches, p) in
        [("", 0.8), (r#", "amsgrad": true"#, 0.875), (r#", "amsgrad": true, "maximize": true"#, 1.125)]
    {
        let options =
            format!(r#"{{"op": "adamw", "lr": 0.1, "weight_decay": 0, "betas": [0, 0]{switches}}}"#);
        check(
            &options,
            &[("c/in/p0", &[1], &[1.0]), ("c/in/g0", &[2, 1], &[4.0, 1.0]), ("c/out/p0", &[1], &[p])],
            "ok",
            "",
        );
    }
}

#[test]
fn rope_takes_either_layout_and_a_partial_width() {
    // Position 0 stays and position 1 turns by a right angle. The third lane passes through.
    let rope = |layout: &str, cos: &[f32], y: &[f32], verdict, says| {
        let x: Vec<_> = (1..=12u8).map(f32::from).collect();
        let tables: [Tensor<'_>; 2] =
            [("c/in/cos", &[1, 2, 2], cos), ("c/in/sin", &[1, 2, 2], &[0.0, 0.0, 1.0, 1.0])];
        let data = [("c/in/x", &*x), ("c/out/y", y), ("c/in/dy", y), ("c/out/dx", &x)];
        let data = data.map(|(name, values)| -> Tensor<'_> { (name, &[1, 2, 2, 3], values) });
        check(
            &format!(r#"{{"op": "rope", "layout": "{layout}"}}"#),
            &[tables.as_slice(), &data].concat(),
            verdict,
            says,
        );
    };
    let heads_first = [1.0, 2.0, 3.0, -5.0, 4.0, 6.0, 7.0, 8.0, 9.0, -11.0, 10.0, 12.0];
    let positions_first = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, -8.0, 7.0, 9.0, -11.0, 10.0, 12.0];
    let cos = [1.0, 1.0, 0.0, 0.0];
    rope("batch,head,seq,dim", &cos, &heads_first, "ok", "");
    rope("batch,seq,head,dim", &cos, &positions_first, "ok", "");
    rope("batch,seq,head,dim", &cos, &heads_first, "FAILED", "`dx`");
    rope("seq,batch,head,dim", &cos, &heads_first, "unsupported", "`layout`");
    rope("batch,head,seq,dim", &[1.0, 1.0, 0.0, 0.5], &heads_first, "unsupported", "row 1 of `cos`");
}

#[test]
fn losses_with_no_reduction_take_a_gradient_for_each_loss() {
    let fused: [Tensor<'_>; 8] = [
        ("c/in/x", &[2, 1], &[3.0, 5.0]),
        ("c/in/w", &[2, 1], &[1.0, 0.0]),
        ("c/in/b", &[2], &[0.0, 3.0]),
        ("c/in/target", &[2], &[0.0, -100.0]),
        ("c/in/class_weight", &[2], &[2.0, 1.0]),
        ("c/in/dy", &[2], &[4.0, 1.0]),
        ("c/out/y", &[2], &[4f32.ln(), 0.0]),
        ("c/out/dw", &[2, 1], &[-6.0, 6.0]),
    ];
    check(r#"{"op": "linear_cross_entropy", "reduction": "none", "logit_scale": 0.5}"#, &fused, "ok", "");
    let divergence: [Tensor<'_>; 5] = [
        ("c/in/x", &[1, 2], &[-2.0, -1.0]),
        ("c/in/target", &[1, 2], &[1.0, 0.0]),
        ("c/in/dy", &[1, 2], &[3.0, 1.0]),
        ("c/out/y", &[1, 2], &[2.0, 0.0]),
        ("c/out/dx", &[1, 2], &[-3.0, 0.0]),
    ];
    check(r#"{"op": "kl_div", "reduction": "none"}"#, &divergence, "ok", "");
}

#[test]
fn any_op_can_be_written_by_its_slots() {
    let product: [Tensor<'_>; 3] =
        [("c/in/a", &[1, 2], &[1.0, 2.0]), ("c/in/b", &[2, 1], &[3.0, 4.0]), ("c/out/c", &[1, 1], &[22.0])];
    check(r#"{"op": "gemm", "alpha": 2}"#, &product, "ok", "");
    check(r#"{"op": "gemm"}"#, &product, "FAILED", "2.2e1 is recorded");
    check(r#"{"op": "gemm", "tensors": {"a": {"shape": [2, 1]}}}"#, &product, "FAILED", "is described as");
    check(r#"{"op": "gemm", "tensors": {"a": {"offset": 1000000000}}}"#, &product, "FAILED", "the limit is");
    check(r#"{"op": "gemm", "tensors": {"a": {"repeats": 3}}}"#, &product, "FAILED", "3 equal, dense blocks");

    let lookup: [Tensor<'_>; 3] =
        [("c/in/table", &[1, 1], &[5.0]), ("c/in/indices", &[1], &[1.0]), ("c/out/y", &[1, 1], &[0.0])];
    check(r#"{"op": "embedding"}"#, &lookup, "FAILED", "`indices` holds 1");
    check(r#"{"op": "embedding", "fault": "another"}"#, &lookup, "FAILED", "does not raise it");
}

#[test]
fn pythons_non_finite_numbers_are_read_beside_the_same_words_in_a_note() {
    let tensors: [Tensor<'_>; 3] =
        [("c/in/x", &[1, 1], &[2.0]), ("c/in/target", &[1], &[0.0]), ("c/out/y", &[], &[0.0])];
    for note in ["NaN", r#"a \"NaN\" or -Infinity"#, r"Infinity\\"] {
        let options =
            |softcap| format!(r#"{{"note": "{note}", "op": "cross_entropy", "softcap": {softcap}}}"#);
        assert_eq!(replay_bytes(&file(&[("c", &options("Infinity"))], &tensors)).unwrap().passed(), 1);
        check(&options("NaN"), &tensors, "FAILED", "`softcap` is NaN");
        check(&options("-Infinity"), &tensors, "FAILED", "`softcap` is -inf");
    }
}

#[test]
fn a_calls_output_that_is_recorded_in_f64_needs_only_a_dtype() {
    let (x, y) = (3f32.to_le_bytes(), 1f64.to_le_bytes());
    let outcome = |options: &str| {
        let tensors = [("c/in/x", Dtype::F32, &x[..]), ("c/out/y", Dtype::F64, &y[..])]
            .map(|(name, dtype, bytes)| (name, TensorView::new(dtype, vec![1], bytes).unwrap()));
        let bytes = safetensors::serialize(tensors, Some([("c".into(), options.into())].into())).unwrap();
        replay_bytes(&bytes).unwrap().outcomes()[0].to_string()
    };
    assert!(
        outcome(r#"{"op": "softmax"}"#).contains("`y` is recorded as F64, so its description needs `dtype`")
    );
    assert!(outcome(r#"{"op": "softmax", "tensors": {"y": {"dtype": "f32"}}}"#).starts_with("ok"));
}

/// Release 0.1.0 wrote these by `test --save` or `replay --out`, or passed them. They are never written again.
#[test]
fn the_files_of_version_1_give_their_recorded_values() {
    let folder = answers().with_file_name("v1").join("cases");
    for (name, cases) in [("layers", 12), ("calls", 35), ("saved_failure", 1), ("from_python", 3)] {
        let report = on_cpu(&folder.join(format!("{name}.safetensors")), None).unwrap();
        let expected = format!("{cases} passed, 0 failed, 0 unsupported");
        assert_eq!(report.to_string(), expected, "{name}: {:#?}", report.outcomes());
    }
}
