//! Model folders: shards, indexes, configs and the other files.

use std::fs;
use std::path::PathBuf;

use kernary::checkpoint::Quantizer;
use serde_json::json;

use super::files::{CHANNEL, Folder, INDEX, MX, Raw, WHOLE};

#[test]
fn a_folder_keeps_its_shards_and_its_other_files_but_no_second_copy_of_the_weights() {
    let folder = Folder::with_model();
    let copied = [
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
        "model-mtp.safetensors",
        "sparse_linear.pt",
        "speech/head/pytorch_model.bin",
        "tokenizer.json",
    ];
    let spare = [
        ".gitattributes",
        "model.fp16-00001-of-00002.safetensors",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ];
    copied.iter().chain(&spare).for_each(|name| folder.write(&format!("in/{name}"), name));
    for empty in ["in/3_Normalize", "in/fp6"] {
        fs::create_dir(folder.path(empty)).unwrap();
    }
    let report = folder.quantize(CHANNEL, "in", "in/fp6");
    assert_eq!(report.copied_files, copied.map(PathBuf::from));
    assert_eq!(report.skipped_files, spare.map(PathBuf::from));
    assert!(copied.iter().all(|name| folder.read(&format!("in/fp6/{name}")) == name.as_bytes()));
    assert_eq!(folder.listing("in/fp6").len(), copied.len() + 5);
    assert!(folder.path("in/fp6/3_Normalize").is_dir());

    let index = folder.json(&format!("in/fp6/{INDEX}"));
    assert_eq!(index["metadata"], json!({ "note": 1, "total_size": 320 + (72 + 12) + (96 + 8) + 4 }));
    assert_eq!(index["weight_map"]["y.up.weight_scale"], "b.safetensors");
    let own = json!({ "quant_method": "kernary", "version": 1, "format": "e3m2", "scales": "channel" });
    assert_eq!(folder.json("in/fp6/config.json"), json!({ "model_type": "toy", "quantization_config": own }));
    let refusal = folder.open("in/fp6").unwrap_err().to_string();
    assert!(refusal.contains("has an adapter") && refusal.contains("move it out"), "{refusal}");
    fs::remove_file(folder.path("in/fp6/adapter_model.safetensors")).unwrap();
    let checkpoint = folder.open("in/fp6").unwrap();
    let names: Vec<_> = checkpoint.entries().map(|entry| entry.name()).collect();
    assert_eq!(names, ["embed.weight", "x.up.weight", "y.up.bias", "y.up.weight"]);
    assert_eq!(folder.open("in/fp6/b.safetensors").unwrap().entry("y.up.weight").unwrap().shape(), [2, 64]);
}

#[cfg(unix)]
#[test]
fn the_links_of_a_hugging_face_cache_are_followed() {
    let folder = Folder::with_model();
    folder.write("in/vocab.txt", "a");
    fs::create_dir_all(folder.path("snapshots/1")).unwrap();
    let link = |target: &str, name: &str| {
        std::os::unix::fs::symlink(target, folder.path(&format!("snapshots/1/{name}"))).unwrap()
    };
    folder.listing("in").iter().for_each(|name| link(&format!("../../in/{name}"), name));
    link(".", "circle");
    folder.quantize(MX, "snapshots/1", "out");
    assert_eq!(folder.listing("out"), folder.listing("in"));
    assert!(!folder.path("out/vocab.txt").is_symlink() && folder.open("out").is_ok());
    folder.write("shared/head.pt", "b");
    link("../../shared", "head");
    folder.quantize(MX, "snapshots/1", "linked");
    assert_eq!(folder.read("linked/head/head.pt"), b"b");
    link("../../blobs/lost", "tokenizer.json");
    folder.refuses(&Quantizer::new(MX), "snapshots/1", "again", &["tokenizer.json: cannot be read"]);
}

#[test]
fn an_index_must_stay_in_its_folder_and_agree_with_its_shards() {
    let (folder, path) = (Folder::with_model(), format!("in/{INDEX}"));
    let index = folder.json(&path);
    let rejects = |tensor: &str, file, words: &[&str]| {
        let mut index = index.clone();
        index["weight_map"][tensor] = file;
        folder.write(&path, index.to_string());
        folder.dev.rejects(folder.open("in"), words);
    };
    let absolute = json!(folder.path("in/a.safetensors"));
    for outside in [
        json!("../in/a.safetensors"),
        absolute,
        json!("..\\a"),
        json!("C:a"),
        json!(".."),
        json!(""),
        json!(1),
    ] {
        rejects("embed.weight", outside, &[INDEX, "`embed.weight`", "only files in its own folder"]);
    }
    rejects(
        "embed.weight",
        json!("b.safetensors"),
        &["`embed.weight` in b.safetensors, which does not hold it"],
    );
    rejects("new.weight", json!("c.safetensors"), &["c.safetensors"]);
    folder.save("in/c.safetensors", &[("new.weight", Raw::random(&[1])), ("more", Raw::random(&[1]))]);
    rejects("new.weight", json!("c.safetensors"), &["does not list `more`"]);
    folder.save("in/c.safetensors", &[("new.weight", Raw::random(&[1])), ("y.up.bias", Raw::random(&[2]))]);
    rejects("new.weight", json!("c.safetensors"), &["holds `y.up.bias`", "b.safetensors holds too"]);
}

#[test]
fn a_folder_needs_one_clear_set_of_weights() {
    let folder = Folder::with_model();
    fs::remove_file(folder.path(&format!("in/{INDEX}"))).unwrap();
    folder.dev.rejects(folder.open("in"), &["both a.safetensors and b.safetensors"]);
    fs::remove_file(folder.path("in/a.safetensors")).unwrap();
    assert_eq!(folder.open("in").unwrap().entries().len(), 2);
    fs::rename(folder.path("in/b.safetensors"), folder.path("in/model-2-of-2.safetensors")).unwrap();
    folder.dev.rejects(folder.open("in"), &["the shard model-2-of-2.safetensors, but no"]);
    folder.write("old/pytorch_model.bin", "");
    folder.dev.rejects(folder.open("old"), &["other formats"]);
    folder.write(&format!("old/{WHOLE}"), "version https://git-lfs.github.com/spec/v1\n");
    folder.dev.rejects(folder.open("old"), &["git lfs pull"]);
    folder.dev.rejects(folder.open("in/config.json"), &["name the model's folder"]);
    folder.dev.rejects(folder.open("absent"), &["absent: cannot be read"]);
}

#[test]
fn the_weights_are_those_that_the_config_names_and_never_an_adapters() {
    let folder = Folder::with_model();
    folder.save("in/tuned.safetensors", &[("tuned.weight", Raw::random(&[2, 32]))]);
    folder.write("in/config.json", r#"{"transformers_weights": "tuned.safetensors"}"#);
    folder.quantize(MX, "in", "out");
    assert!(folder.open("out").unwrap().entry("tuned.weight").unwrap().fp6_format().is_some());

    folder.save("lora/adapter_model.safetensors", &[("pooler.dense.weight", Raw::random(&[2, 32]))]);
    folder.refuses(&Quantizer::new(MX), "lora", "again", &["is an adapter", "quantize its base model"]);
}

#[test]
fn a_config_keeps_its_text_however_it_was_saved() {
    let folder = Folder::with_model();
    let body = "{\r\n\t\"z\": [-Infinity, NaN, 123456789012345678901234567890],\r\n\t\"a\": \"é \\\" NaN\"";
    let text = format!("{body}\r\n}}\r\n\r\n");
    let wide = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect();
    let forms = [
        text.clone().into(),
        format!("\u{feff}{text}").into(),
        wide(u16::to_le_bytes),
        wide(u16::to_be_bytes),
    ];
    let written = |case: &str, config: Vec<u8>| {
        folder.write("in/config.json", config);
        folder.quantize(MX, "in", case);
        folder.open(case).unwrap();
        String::from_utf8(folder.read(&format!("{case}/config.json"))).unwrap()
    };
    for (case, form) in forms.into_iter().enumerate() {
        assert!(
            written(&case.to_string(), form).starts_with(&format!("{body},\n  \"quantization_config\": {{"))
        );
    }
    let nested = r#"{"vision": {"quantization_config": null}, "#;
    let text = written("null", format!(r#"{nested}"quantization_config" : null}}"#).into());
    assert!(text.starts_with(nested) && text.matches("quantization_config").count() == 2, "{text}");
    written("empty", "{ }".into());
    assert_eq!(folder.json("empty/config.json")["quantization_config"]["quant_method"], "quark");
}

#[test]
fn bad_json_and_the_limits_are_errors() {
    let folder = Folder::with_model();
    let deep = format!("{{\"a\": {}", "[".repeat(100_000));
    for (text, message) in [
        (&b"{\"a\": 1,\n}"[..], "line 2 column 1"),
        (b"", "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b"{\"a\": \"\xe9\"}", "not UTF-8"),
        (deep.as_bytes(), "recursion limit"),
    ] {
        folder.write("in/config.json", text);
        folder.dev.rejects(folder.open("in"), &["config.json", message]);
    }
    fs::File::create(folder.path("in/config.json")).unwrap().set_len((64 << 20) + 1).unwrap();
    folder.dev.rejects(folder.open("in"), &["the limit is 67108864"]);
    folder.write("huge", ((64u64 << 20) + 1).to_le_bytes());
    folder.dev.rejects(folder.open("huge"), &["limit of 67108864"]);
    folder.save("long", &[(&"n".repeat(1025), Raw::random(&[1]))]);
    folder.dev.rejects(folder.open("long"), &["the limit is 1024"]);
}
