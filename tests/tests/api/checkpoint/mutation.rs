//! Damaged checkpoints give errors or weights, and never a panic. `KERNARY_TEST_MUTATIONS` sets how many are tried.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use kernary::checkpoint::{Checkpoint, Quantizer};
use serde_json::{Value, json};

use super::files::{CHANNEL, Folder, MX};

fn odd_value(rng: &mut Rng) -> Value {
    let Value::Array(values) = json!([
        null, true, 0, 1, 2, 3, 24, 32, -1, 0.5, 4_294_967_296u64, u64::MAX, u64::MAX / 3, [], {}, [0, 0], [0, 32],
        [u64::MAX, 0], [0, u64::MAX], [1, 1, 1, 1, 1, 1, 1, 1, 1, 2], [1, 96], [96, 1], [24, 3], [72], [[]], "", "*",
        "[", "é", "..", "U8", "I8", "F16", "F32", "F4", "F8_E8M0", "mx", "fp6_e3m2", "quark", "kernary", "x.up",
        "x.up.weight", "y.up.weight_scale", "x.c_fc.weight", "_scale", "b.safetensors", "config.json", "Linear",
        { "*": {} }, { "*.up": { "weight": null } },
    ]) else {
        unreachable!()
    };
    rng.choice(values).unwrap()
}

/// Changes one place, which may be in the JSON within a string.
fn mutate_json(value: &mut Value, rng: &mut Rng) {
    let goes_deeper = rng.u8(..8) > 0;
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let key = rng.choice(fields.keys()).unwrap().clone();
            if goes_deeper {
                return mutate_json(&mut fields[&key], rng);
            }
            let removed = fields.remove(&key).unwrap();
            fields.extend(odd_value(rng).as_str().map(|key| (key.to_owned(), removed)));
        }
        Value::Array(items) if !items.is_empty() && rng.bool() => {
            mutate_json(rng.choice(items).unwrap(), rng)
        }
        Value::String(text) if text.starts_with('{') && goes_deeper => {
            let mut inner = serde_json::from_str(text).unwrap_or_default();
            mutate_json(&mut inner, rng);
            *text = inner.to_string();
        }
        _ => *value = odd_value(rng),
    }
}

fn mutate(original: &[u8], is_json: bool, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    let at = rng.usize(..bytes.len());
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.u8(..),
        2 => bytes[at] ^= 1 << rng.u8(..8),
        3 => drop(bytes.splice(at..at, original[rng.usize(..at + 1)..at].to_vec())),
        _ => {
            let length = usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
            let (text, data) = if is_json { (original, &[][..]) } else { original[8..].split_at(length) };
            let mut value = serde_json::from_slice(text).unwrap();
            (0..rng.u8(1..=2)).for_each(|_| mutate_json(&mut value, rng));
            let text = value.to_string().into_bytes();
            let prefix = (text.len() as u64).to_le_bytes();
            bytes = if is_json { text } else { [&prefix, &text[..], data].concat() };
        }
    }
    bytes
}

/// Whether it opened. Whatever the quantizer accepts must give a checkpoint that can be read whole.
fn exercise(folder: &Folder, model: &str) -> bool {
    let failures = |checkpoint: &Checkpoint| {
        let failed = checkpoint.entries().filter(|entry| match entry.fp6_format() {
            Some(_) => checkpoint.fp6_weight(&folder.dev, entry.name()).is_err(),
            None => {
                checkpoint.tensor(&folder.dev, entry.name()).is_err()
                    && checkpoint.bytes(entry.name()).is_err()
            }
        });
        failed.count()
    };
    if folder.run(&Quantizer::new(MX), model, "out").is_ok() {
        assert_eq!(failures(&folder.open("out").unwrap()), 0);
        fs::remove_dir_all(folder.path("out")).unwrap();
    }
    Checkpoint::open_ignoring_activations(folder.path(model)).map(|checkpoint| failures(&checkpoint)).is_ok()
}

#[test]
fn no_damage_causes_a_panic() {
    let count = std::env::var("KERNARY_TEST_MUTATIONS").map_or(500, |count| count.parse().unwrap());
    let folder = Folder::with_model();
    folder.quantize(CHANNEL, "in", "channel");
    folder.quantize(MX, "in", "mx");
    let (files, mut opened) = (folder.listing(""), 0);
    for seed in 0..count {
        let mut rng = Rng::with_seed(seed);
        let name = rng.choice(&files).unwrap();
        let original = folder.read(name);
        folder.write(name, mutate(&original, name.ends_with(".json"), &mut rng));
        let outcome = catch_unwind(AssertUnwindSafe(|| exercise(&folder, name.split_once('/').unwrap().0)));
        opened += u64::from(outcome.unwrap_or_else(|_| panic!("seed {seed} on {name}")));
        folder.write(name, original);
    }
    assert!(count / 20 < opened && opened < count / 2, "{opened} of {count} opened");
    assert_eq!(folder.listing(""), files);
}
