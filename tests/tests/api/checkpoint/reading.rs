//! `Checkpoint` on kernary's own scheme, and on files that are wrong.

use kernary::DType;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::files::{CHANNEL, Folder, MX, Raw};

fn own() -> Value {
    json!({ "quant_method": "kernary", "version": 1, "format": "e3m2", "scales": "channel" })
}

/// Never change these bytes: they stand for the files that users keep.
#[test]
fn a_file_of_version_1_opens() {
    let folder = Folder::new();
    let header = json!({
        "__metadata__": { "quantization_config": own().to_string(), "transposed_weights": r#"["h.c_fc.weight"]"# },
        "h.c_fc.bias": { "dtype": "F32", "shape": [2], "data_offsets": [0, 8] },
        "h.c_fc.weight_scale": { "dtype": "F32", "shape": [2], "data_offsets": [8, 16] },
        "h.c_fc.weight": { "dtype": "U8", "shape": [2, 3], "data_offsets": [16, 22] },
    });
    let (header, floats) = (header.to_string(), [1f32, -2.0, 0.5, 2.0].map(f32::to_le_bytes).concat());
    // The codes 27, 48, 12 and 31, and then 31, 1, 50 and 0.
    let codes = [0x1b, 0xcc, 0x7c, 0x5f, 0x20, 0x03];
    folder.write("v1", [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &floats, &codes].concat());
    let checkpoint = folder.open("v1").unwrap();
    let entry = checkpoint.entry("h.c_fc.weight").unwrap();
    assert_eq!(
        (entry.fp6_format(), entry.shape(), entry.was_transposed()),
        (Some(DType::E3m2), &[2, 4][..], true)
    );
    assert_eq!(
        folder.dequantize(&checkpoint, "h.c_fc.weight"),
        [7.0, -1.0, 0.5, 14.0, 56.0, 0.125, -6.0, 0.0]
    );
    assert_eq!(folder.dev.floats(&checkpoint.tensor(&folder.dev, "h.c_fc.bias").unwrap()), [1.0, -2.0]);
}

#[test]
fn a_name_given_twice_is_refused() {
    let folder = Folder::new();
    let entry = |dtype| json!({ "dtype": dtype, "shape": [1], "data_offsets": [0, 4] });
    let header = format!(r#"{{"w": {}, "\u0077": {}}}"#, entry("F32"), entry("I32"));
    folder.write("twice", [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat());
    folder.dev.rejects(folder.open("twice"), &["\"w\" is given twice"]);
}

#[test]
fn a_newer_version_and_unknown_schemes_are_told_apart() {
    let folder = Folder::new();
    for (key, value, message) in [
        ("version", json!(2), "format version 2, but this kernary reads up to 1; upgrade"),
        ("version", json!(3.0), "format version 3"),
        ("version", json!(1.5), "`version` is 1.5"),
        ("version", json!("1"), "`version` is \"1\""),
        ("version", json!(null), "`version` is missing"),
        ("quant_method", json!("gptq"), "unknown scheme: `quant_method` is \"gptq\""),
        ("format", json!("e4m1"), "unknown scheme: `format` is \"e4m1\""),
        ("scales", json!("tensor"), "unknown scheme: `scales` is \"tensor\""),
    ] {
        let mut config = own();
        config[key] = value;
        folder.save_with("file", &[], Some(&config));
        folder.dev.rejects(folder.open("file"), &[message]);
    }
}

#[test]
fn codes_and_scales_must_fit_each_other() {
    let folder = Folder::new();
    let codes = |shape: &[usize]| ("up.weight", Raw::zeros(Dtype::U8, shape));
    let scales = |dtype, shape: &[usize]| ("up.weight_scale", Raw::zeros(dtype, shape));
    let good = scales(Dtype::F32, &[2]);
    for (tensors, message) in [
        (vec![codes(&[2, 3])], "but not `up.weight_scale`"),
        (vec![good.clone()], "but not `up.weight`"),
        (vec![codes(&[2, 4]), good.clone()], "is U8[2, 4], but must be U8[N, 3K/4]"),
        (vec![codes(&[2, 0]), good.clone()], "is U8[2, 0]"),
        (vec![codes(&[6]), good.clone()], "is U8[6]"),
        (vec![("up.weight", Raw::random(&[2, 3])), good.clone()], "is BF16[2, 3], but must be U8"),
        (vec![codes(&[3, 3]), good.clone()], "is F32[2], but a weight of [3, 4] needs F32[3]"),
        (vec![codes(&[2, 24]), scales(Dtype::U8, &[2, 1])], "needs F32[2]"),
    ] {
        folder.save_with("file", &tensors, Some(&own()));
        folder.dev.rejects(folder.open("file"), &[message]);
    }
    folder.save("file", &[codes(&[2, 3]), good]);
    folder.dev.rejects(
        folder.open("file"),
        &["`up.weight` is packed, but no `quantization_config`", "open its folder"],
    );

    let infinite = ("up.weight_scale", Raw::floats(Dtype::F32, &[2], &[1.0, f32::INFINITY]));
    folder.save_with("file", &[codes(&[2, 3]), infinite], Some(&own()));
    folder.dev.rejects(
        folder.open("file").unwrap().fp6_weight(&folder.dev, "up.weight"),
        &["row 1 of `up.weight_scale`"],
    );
}

#[test]
fn a_config_may_not_contradict_its_shards() {
    let folder = Folder::with_model();
    folder.quantize(CHANNEL, "in", "out");
    let mut config = folder.json("out/config.json");
    config["quantization_config"]["format"] = json!("e2m3");
    folder.write("out/config.json", config.to_string());
    folder.dev.rejects(folder.open("out"), &["a.safetensors", "config.json disagree", "`x.up.weight`"]);
}

#[test]
fn a_file_cut_anywhere_is_an_error_before_and_after_it_is_opened() {
    let folder = Folder::with_model();
    folder.quantize(MX, "in/b.safetensors", "out");
    let (whole, checkpoint) = (folder.read("out"), folder.open("out").unwrap());
    for len in (0..whole.len()).step_by(7).chain([whole.len() - 1]) {
        folder.write("out", &whole[..len]);
        folder.dev.rejects(folder.open("out"), &["truncated"]);
    }
    folder.dev.rejects(checkpoint.bytes("y.up.bias"), &["changed since it was opened"]);
}

#[test]
fn a_tensor_is_read_only_as_what_it_is() {
    let folder = Folder::with_model();
    folder.quantize(MX, "in", "out");
    let (dev, checkpoint) = (&folder.dev, folder.open("out").unwrap());
    dev.rejects(
        checkpoint.fp6_weight(dev, "embed.weight"),
        &["`embed.weight` is BF16[5, 32], and not an FP6 weight"],
    );
    dev.rejects(checkpoint.tensor(dev, "x.up.weight"), &["`x.up.weight` is an FP6 weight"]);
    dev.rejects(checkpoint.bytes("x.up"), &["has no tensor `x.up`"]);
}
