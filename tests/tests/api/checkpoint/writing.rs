//! What `Quantizer` writes, and what it refuses to.

use std::fs;
use std::ops::ControlFlow;

use kernary::checkpoint::{Progress, Quantizer};
use kernary::ops::ScaleRule;
use kernary::{DType, Fp6Scheme, Fp6Weight};
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::files::{CHANNEL, Folder, INDEX, MX, Raw, values};

#[test]
fn every_scheme_and_dtype_gives_the_weight_and_the_error_that_the_library_does() {
    let folder = Folder::new();
    let (dev, weights) = (&folder.dev, values(3 * 64));
    let rules = [ScaleRule::Even, ScaleRule::Floor];
    let schemes = DType::FP6.iter().flat_map(|&format| {
        [format.into()].into_iter().chain(rules.map(|rule| Fp6Scheme::per_block(format, rule)))
    });
    for (case, scheme) in schemes.enumerate() {
        let expected = Fp6Weight::quantize(&dev.upload(&weights, &[3, 64]).unwrap(), scheme).unwrap();
        for dtype in [Dtype::F32, Dtype::F16, Dtype::BF16] {
            let (bias, out) = (Raw::floats(dtype, &[3], &[1.0, 2.0, 3.0]), format!("{case} {dtype} é"));
            folder.save(
                "in",
                &[("up.weight", Raw::floats(dtype, &[3, 64], &weights)), ("up.bias", bias.clone())],
            );
            let report = &folder.quantize(scheme, "in", &out).tensors[1];
            let (checkpoint, stored) = (folder.open(&out).unwrap(), folder.load(&out));
            let (codes, scales) = checkpoint.codes(dev, "up.weight").unwrap();
            assert_eq!((codes.dtype(), scales.layout()), (scheme.format(), expected.scales().layout()));
            assert_eq!(
                dev.download::<u8>(&codes).unwrap(),
                dev.download::<u8>(&expected.codes().unwrap()).unwrap()
            );
            assert_eq!(dev.floats(&checkpoint.tensor(dev, "up.bias").unwrap()), [1.0, 2.0, 3.0]);
            assert_eq!(checkpoint.bytes("up.bias").unwrap(), bias.bytes);

            let found = folder.dequantize(&checkpoint, "up.weight");
            let errors: Vec<_> =
                found.iter().zip(&weights).map(|(found, weight)| (found - weight).abs()).collect();
            let norm =
                |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            assert!((report.relative_error - norm(&errors) / norm(&weights)).abs() < 1e-6, "{report:?}");
            assert!((report.max_error - f64::from(errors.iter().copied().fold(0.0, f32::max))).abs() < 1e-6);
            assert!((0.005..0.08).contains(&report.relative_error), "{report:?}");
            let bytes = stored["up.weight"].bytes.len() + stored["up.weight_scale"].bytes.len();
            assert_eq!(
                (report.input_bytes, report.output_bytes),
                (3 * 8 * dtype.bitsize() as u64, bytes as u64)
            );
        }
    }
}

#[test]
fn a_tensor_of_several_chunks_keeps_its_rows_in_order() {
    let folder = Folder::new();
    let (shape, mut weights) = ([2100, 1024], values(2100 * 1024));
    folder.save("in", &[("up.weight", Raw::floats(Dtype::F32, &shape, &weights))]);
    folder.quantize(MX, "in", "out");
    let expected = Fp6Weight::quantize(&folder.dev.upload(&weights, &shape).unwrap(), MX).unwrap();
    let (codes, scales) = folder.open("out").unwrap().codes(&folder.dev, "up.weight").unwrap();
    let bytes = |tensor| folder.dev.download::<u8>(tensor).unwrap();
    let expected_codes = expected.codes().unwrap();
    assert!(bytes(&codes) == bytes(&expected_codes) && bytes(&scales) == bytes(expected.scales()));

    weights[2099 * 1024 + 5] = f32::NEG_INFINITY;
    folder.save("in", &[("up.weight", Raw::floats(Dtype::F32, &shape, &weights))]);
    folder.refuses(&Quantizer::new(MX), "in", "bad", &["`up.weight` holds -inf at [2099, 5]"]);
}

#[test]
fn other_tensors_are_copied_as_they_are_and_aligned() {
    let folder = Folder::new();
    let others = [
        ("a.flags", Raw::zeros(Dtype::BOOL, &[3])),
        ("b.mask", Raw::floats(Dtype::F32, &[1, 4], &[f32::NEG_INFINITY; 4])),
        ("c.weight", Raw::zeros(Dtype::F64, &[2, 32])),
        ("d.weight", Raw::zeros(Dtype::F16, &[0, 32])),
        ("e.step", Raw::zeros(Dtype::I64, &[])),
    ];
    folder.save("in", &[&others[..], &[("a.weight", Raw::zeros(Dtype::F16, &[1, 4]))]].concat());
    assert_eq!(folder.quantize(CHANNEL, "in", "out").tensors[1].relative_error, 0.0);
    let (stored, checkpoint) = (folder.load("out"), folder.open("out").unwrap());
    assert!(
        others
            .iter()
            .all(|(name, raw)| stored[*name] == *raw && checkpoint.bytes(name).unwrap() == raw.bytes)
    );
    assert_eq!(folder.dev.download::<i64>(&checkpoint.tensor(&folder.dev, "e.step").unwrap()).unwrap(), [0]);
    let (header_bytes, metadata) = SafeTensors::read_metadata(&folder.read("out")).unwrap();
    assert!(
        metadata
            .tensors()
            .values()
            .all(|info| (header_bytes + info.data_offsets.0) % (info.dtype.bitsize() / 8) == 0)
    );
}

#[test]
fn a_bad_weight_in_a_later_shard_is_named_and_leaves_nothing() {
    let folder = Folder::with_model();
    let weight = Raw::floats(Dtype::F16, &[2, 64], &[f32::NAN; 128]);
    folder.save("in/b.safetensors", &[("y.up.weight", weight), ("y.up.bias", Raw::random(&[2]))]);
    folder.refuses(
        &Quantizer::new(CHANNEL),
        "in",
        "out",
        &["b.safetensors", "`y.up.weight` holds NaN at [0, 0]"],
    );
    folder.refuses(&Quantizer::new(DType::F16), "in", "out", &["`format` is f16"]);
}

#[test]
fn nothing_opens_until_the_run_ends_and_a_stopped_run_leaves_nothing() {
    let folder = Folder::with_model();
    let before = folder.listing("");
    for input in ["in", "in/a.safetensors"] {
        let result = Quantizer::new(MX).run_with_progress(
            &folder.dev,
            folder.path(input),
            folder.path("out"),
            |Progress { done, total, .. }| {
                let made = fs::read_dir(folder.path("")).unwrap().map(|entry| entry.unwrap().file_name());
                let made: Vec<_> =
                    made.filter(|name| name != "in").map(|name| name.into_string().unwrap()).collect();
                assert!(made.len() == 1 && made[0].starts_with("kernary-partial-"), "{made:?}");
                assert!(done == total || folder.open(&made[0]).is_err());
                if done == total { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            },
        );
        folder.dev.rejects(result, &["stopped"]);
        assert_eq!(folder.listing(""), before);
    }
}

#[test]
fn bytes_that_would_be_read_as_codes_are_refused() {
    let folder = Folder::new();
    for [name, other] in [["b.weight", "b.bias"], ["m", "m_scale"]] {
        let bytes = Raw::zeros(Dtype::U8, &[2, 24]);
        folder.save("in", &[("up.weight", Raw::random(&[2, 32])), (name, bytes), (other, Raw::random(&[2]))]);
        folder.refuses(&Quantizer::new(MX), "in", "out", &[&format!("`{name}`"), "U8"]);
    }
}

#[test]
fn nothing_that_exists_is_replaced() {
    let (folder, quantizer) = (Folder::with_model(), Quantizer::new(MX));
    folder.write("taken", "mine");
    for output in ["in", "in/", "in/../in/.", "taken", "in/config.json"] {
        folder.refuses(&quantizer, "in", output, &["it exists"]);
    }
    folder.refuses(&quantizer, "in/a.safetensors", "in/a.safetensors", &["it exists"]);
    folder.refuses(&quantizer, "in/a.safetensors", "out/", &["it is a folder"]);
    folder.refuses(&quantizer, "in", "no/out", &["there is no folder"]);
    folder.refuses(&quantizer, "in", "in/model.safetensors", &["named like a file"]);
    fs::create_dir_all(folder.path("killed/kernary-partial-1")).unwrap();
    folder.refuses(&quantizer, "in", "killed", &["kernary-partial-1", "remove that"]);
    #[cfg(unix)]
    for (link, target) in [("alias", "in"), ("file", "in/a.safetensors"), ("dangling", "nowhere")] {
        std::os::unix::fs::symlink(target, folder.path(link)).unwrap();
        folder.refuses(&quantizer, "in", &format!("{link}/"), &["it exists"]);
        folder.refuses(&quantizer, "in/a.safetensors", link, &["cannot be written"]);
    }

    // Nor what appears during the run.
    fs::create_dir(folder.path("empty")).unwrap();
    for (input, output, rival) in
        [("in/a.safetensors", "a", "a"), ("in", "b", "b/x"), ("in", "empty", "empty/config.json")]
    {
        let result =
            quantizer.run_with_progress(&folder.dev, folder.path(input), folder.path(output), |_| {
                folder.write(rival, "mine");
                ControlFlow::Continue(())
            });
        folder.dev.rejects(result, &["cannot be written"]);
        assert_eq!(folder.read(rival), b"mine");
    }
}

#[test]
fn an_empty_folder_is_filled_with_the_same_bytes_as_a_new_one() {
    let folder = Folder::with_model();
    fs::create_dir(folder.path("empty")).unwrap();
    folder.quantize(MX, "in", "empty");
    folder.quantize(MX, "in", "new/");
    assert_eq!(folder.listing("empty"), ["a.safetensors", "b.safetensors", "config.json", INDEX]);
    for name in folder.listing("new") {
        assert_eq!(folder.read(&format!("empty/{name}")), folder.read(&format!("new/{name}")));
    }
}

#[test]
fn quantized_input_is_refused() {
    let (folder, quantizer) = (Folder::with_model(), Quantizer::new(CHANNEL));
    folder.quantize(MX, "in", "once");
    folder.refuses(&quantizer, "once", "out", &["already quantized", "\"quark\""]);
    folder.refuses(&quantizer, "once/a.safetensors", "out", &["already quantized"]);
    folder.write(
        "in/config.json",
        json!({ "text_config": { "quantization_config": { "quant_method": "fp8" } } }).to_string(),
    );
    folder.refuses(&quantizer, "in", "out", &["already quantized", "\"fp8\""]);
    folder.save(
        "gptq",
        &[("up.qweight", Raw::zeros(Dtype::I32, &[4, 4])), ("down.weight", Raw::random(&[4, 4]))],
    );
    folder.refuses(&quantizer, "gptq", "out", &["already quantized", "`up.qweight`"]);
}
