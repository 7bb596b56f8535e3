//! AMD Quark's layout, with bytes worked out from its description in docs/formats.md.

use kernary::checkpoint::Checkpoint;
use kernary::ops::{ActivationFormat, ScaleRule};
use kernary::{ActivationScheme, DType, Fp6Scheme, Output};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::files::{Folder, Raw, WHOLE};

/// The codes 1, 2, 3 and 4, and then 31, 63, 32 and 0.
const RUNS: [u8; 6] = [0x81, 0x30, 0x10, 0xdf, 0x0f, 0x02];
const SCALES: [u8; 2] = [127, 124];

fn bytes(shape: &[usize], bytes: &[u8]) -> Raw {
    Raw { dtype: Dtype::U8, shape: shape.into(), bytes: bytes.into() }
}

/// What one row of `RUNS`, eight times over, stands for under `SCALES`.
fn row(format: DType) -> Vec<f32> {
    let (step, largest) = if format == DType::E3m2 { (0.0625, 28.0) } else { (0.125, 7.5) };
    let run = [step, 2.0 * step, 3.0 * step, 4.0 * step, largest, -largest, -0.0, 0.0];
    [run.repeat(4), run.map(|value| value / 8.0).repeat(4)].concat()
}

fn layer(dtype: &str) -> Value {
    let weight = json!({
        "dtype": dtype, "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0",
    });
    json!({ "weight": weight, "bias": null, "input_tensors": null, "output_tensors": null })
}

fn config() -> Value {
    json!({
        "quant_method": "quark", "global_quant_config": layer("fp6_e3m2"), "exclude": ["lm_head"],
        "layer_quant_config": {}, "kv_cache_quant_config": {}, "algo_config": null,
        "export": { "weight_format": "real_quantized" },
    })
}

fn save(folder: &Folder, config: &Value, scales: &[u8]) {
    let (codes, scales) = (bytes(&[1, 48], &RUNS.repeat(8)), bytes(&[1, 2], scales));
    folder.save(&format!("quark/{WHOLE}"), &[("mlp.up.weight", codes), ("mlp.up.weight_scale", scales)]);
    folder.write("quark/config.json", json!({ "quantization_config": config }).to_string());
}

#[test]
fn its_bytes_are_read_and_written() {
    let folder = Folder::new();
    for &format in DType::FP6 {
        let (mut theirs, name) = (config(), format!("fp6_{format}"));
        theirs["layer_quant_config"] = json!({ "*.up": layer(&name) });
        save(&folder, &theirs, &SCALES);
        assert_eq!(folder.dequantize(&folder.open("quark").unwrap(), "mlp.up.weight"), row(format));

        folder.save(
            &format!("in/{WHOLE}"),
            &[("mlp.up.weight", Raw::floats(Dtype::BF16, &[1, 64], &row(format)))],
        );
        folder.write("in/config.json", "{}");
        folder.quantize(Fp6Scheme::per_block(format, ScaleRule::Even), "in", &name);
        assert_eq!(folder.load(&format!("{name}/{WHOLE}")), folder.load(&format!("quark/{WHOLE}")));
        let ours = &folder.json(&format!("{name}/config.json"))["quantization_config"];
        for (key, value) in layer(&name)["weight"].as_object().unwrap() {
            assert_eq!(&ours["global_quant_config"]["weight"][key], value);
        }
        assert_eq!((&ours["quant_method"], &ours["exclude"]), (&theirs["quant_method"], &theirs["exclude"]));
    }
}

/// A layer as in Quark's stock schemes.
fn layer_with_input(dtype: &str) -> Value {
    let mut both = layer("fp6_e3m2");
    both["input_tensors"] = layer(dtype)["weight"].take();
    both["input_tensors"]["is_dynamic"] = json!(true);
    both
}

#[test]
fn activations_in_an_mx_format_are_rounded_as_the_config_asks() {
    let folder = Folder::new();
    // These meet the weights 1/16 and 1/8.
    let mut x = [0f32; 64];
    (x[0], x[1]) = (31.5, 4.5);
    let x = folder.dev.upload(&x, &[1, 64]).unwrap();
    let product = |checkpoint: Checkpoint| {
        let weight = checkpoint.fp6_weight(&folder.dev, "mlp.up.weight").unwrap();
        let [y] = folder.dev.eval(weight.gemm(&x, Output::NEW)).unwrap();
        (weight.activations(), folder.dev.download::<f32>(&y).unwrap()[0] * 16.0)
    };
    for (dtype, rule, format, [first, second]) in [
        ("fp6_e2m3", json!("even"), ActivationFormat::E2m3, [32.0, 4.0]),
        ("fp6_e2m3", json!("floor"), ActivationFormat::E2m3, [30.0, 4.5]),
        ("fp6_e3m2", json!("floor"), ActivationFormat::E3m2, [28.0, 4.0]),
        ("fp8_e4m3", json!(null), ActivationFormat::E4m3, [32.0, 4.5]),
        ("fp8_e5m2", json!("even"), ActivationFormat::E5m2, [32.0, 4.0]),
    ] {
        let scheme =
            ActivationScheme::new(format, if rule == "floor" { ScaleRule::Floor } else { ScaleRule::Even });
        let mut config = config();
        config["layer_quant_config"] = json!({ "*.up": layer_with_input(dtype) });
        config["layer_quant_config"]["*.up"]["input_tensors"]["scale_calculation_mode"] = rule;
        save(&folder, &config, &SCALES);
        assert_eq!(product(folder.open("quark").unwrap()), (scheme, first + 2.0 * second));
        let ignoring = Checkpoint::open_ignoring_activations(folder.path("quark")).unwrap();
        assert_eq!(product(ignoring), (ActivationScheme::default(), 40.5));
    }
}

#[test]
fn activations_that_would_be_rounded_otherwise_are_refused_by_name() {
    let folder = Folder::new();
    for (key, value) in [
        ("dtype", json!("fp4")),
        ("is_dynamic", json!(false)),
        ("qscheme", json!("per_tensor")),
        ("group_size", json!(16)),
        ("ch_axis", json!(1)),
        ("scale_format", json!("float32")),
        ("scale_calculation_mode", json!("ceil")),
        ("round_method", json!("floor")),
        ("is_scale_quant", json!(true)),
    ] {
        let (mut config, found) = (config(), format!("`{key}` is {value}"));
        config["global_quant_config"] = layer_with_input("fp8_e4m3");
        config["global_quant_config"]["input_tensors"][key] = value;
        save(&folder, &config, &SCALES);
        folder.dev.rejects(folder.open("quark"), &["`global_quant_config.input_tensors`", &found]);
    }
    let mut config = config();
    config["layer_quant_config"] = json!({ "head": layer_with_input("fp6_e2m3") });
    config["layer_quant_config"]["head"]["weight"] = json!(null);
    save(&folder, &config, &SCALES);
    folder.dev.rejects(folder.open("quark"), &["head.input_tensors`", "layers with FP6 weights"]);
}

#[test]
fn quantized_activations_are_reported_and_may_be_ignored() {
    let folder = Folder::new();
    for (pointer, key) in [
        ("/global_quant_config/input_tensors", "`global_quant_config.input_tensors`"),
        ("/global_quant_config/output_tensors", "`global_quant_config.output_tensors`"),
        ("/kv_cache_quant_config", "`kv_cache_quant_config`"),
    ] {
        let mut config = config();
        *config.pointer_mut(pointer).unwrap() = json!({ "is_dynamic": true });
        save(&folder, &config, &SCALES);
        folder.dev.rejects(folder.open("quark"), &[key, "quantized activations"]);
        let checkpoint = Checkpoint::open_ignoring_activations(folder.path("quark")).unwrap();
        assert_eq!(folder.dequantize(&checkpoint, "mlp.up.weight"), row(DType::E3m2));
    }
}

#[test]
fn what_would_be_misread_is_refused() {
    let folder = Folder::new();
    let rivals = json!({ "mlp.*": layer("fp6_e3m2"), "*.up": layer("fp6_e2m3") });
    for (pointer, value, message) in [
        ("/global_quant_config/weight/dtype", json!("mx"), "older layout"),
        ("/global_quant_config/weight/dtype", json!("fp4"), "unknown scheme"),
        ("/global_quant_config/weight/group_size", json!(16), "group_size` is 16"),
        ("/global_quant_config/weight/ch_axis", json!(0), "ch_axis` is 0"),
        ("/global_quant_config/weight/scale_format", json!("e4m3"), "scale_format` is \"e4m3\""),
        ("/global_quant_config/weight", json!(null), "no format for `mlp.up`"),
        ("/global_quant_config/bias", json!({}), "quantized biases"),
        ("/export/weight_format", json!("fake_quantized"), "weight_format` is \"fake_quantized\""),
        ("/algo_config", json!([{ "name": "rotation", "r4": true }]), "`r4`, a step at run time"),
        ("/exclude", json!(["mlp.*"]), "`exclude` has the layer `mlp.up`"),
        ("/layer_quant_config", rivals, "disagree on `mlp.up`"),
    ] {
        let mut config = config();
        *config.pointer_mut(pointer).unwrap() = value;
        save(&folder, &config, &SCALES);
        folder.dev.rejects(folder.open("quark"), &["config.json", message]);
    }
    save(&folder, &config(), &[127, 255]);
    let weight = folder.open("quark").unwrap().fp6_weight(&folder.dev, "mlp.up.weight");
    folder.dev.rejects(weight, &["row 0 of `mlp.up.weight_scale`"]);
}
