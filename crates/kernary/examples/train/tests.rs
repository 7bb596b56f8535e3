use std::path::Path;

use kernary::Tensor;

use super::layers::zeros_like;
use super::{Corpus, Model, Options, train};

fn output(text_file: Option<&Path>, steps: u32) -> anyhow::Result<String> {
    let mut out = Vec::new();
    let text_file = text_file.map(Into::into);
    train(&Options { text_file, device: None, steps, batch: 4, draw: 20, mpi: false }, &mut out)?;
    Ok(String::from_utf8(out)?)
}

/// The first number on the line that starts with `label`.
fn figure(output: &str, label: &str) -> f64 {
    let rest = output.lines().find_map(|line| line.strip_prefix(label)).expect(label);
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_short_run_beats_the_entropy_and_survives_fp6() {
    let output = output(None, 100).unwrap();
    let trained = figure(&output, "100 ");
    assert!(trained < figure(&output, "entropy") - 0.5, "{output}");
    for format in ["FP6 e3m2", "FP6 e2m3"] {
        assert!((figure(&output, format) - trained).abs() < 0.05, "{output}");
    }
    let drawn = output.split_once("drawn from the FP6 model\n").unwrap().1;
    assert!(drawn.chars().take(20).filter(char::is_ascii_lowercase).count() >= 8, "{output}");
}

#[test]
fn gradients_match_finite_differences() -> anyhow::Result<()> {
    let (dev, mut rng) = (kernary::best()?, fastrand::Rng::with_seed(1));
    let (model, mut params) = Model::new(&dev, &mut rng)?;
    let mut grads = params.iter().map(zeros_like).collect::<Result<Vec<_>, _>>()?;
    let batch = Corpus::project_docs()?.random_batch(&dev, 2, (0, 1), &mut rng)?;
    let mut places = Vec::from_iter(grads.iter_mut().map(Tensor::view_mut));
    model.compute_gradients(&Vec::from_iter(params.iter().map(Tensor::view)), &mut places, &batch)?;
    for (index, grad) in grads.iter().enumerate() {
        let (value, grad): (Vec<f32>, Vec<f32>) = (dev.download(&params[index])?, dev.download(grad)?);
        // Along its own direction, the slope is the gradient's norm.
        let norm = grad.iter().map(|g| g * g).sum::<f32>().sqrt();
        let mut loss_at = |distance: f32| {
            let moved: Vec<_> = value.iter().zip(&grad).map(|(v, g)| v + distance * g / norm).collect();
            dev.write(&mut params[index], &moved)?;
            let params = Vec::from_iter(params.iter().map(Tensor::view));
            model.bits_per_byte(&params, &batch).map(|bits| bits * std::f32::consts::LN_2)
        };
        let slope = (loss_at(0.02)? - loss_at(-0.02)?) / 0.04;
        loss_at(0.0)?;
        assert!((slope / norm - 1.0).abs() < 0.01, "parameter {index}: {slope} against {norm}");
    }
    Ok(())
}

#[test]
fn any_file_gets_a_result_or_a_reason() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("text");
    let error = |path| output(Some(path), 1).unwrap_err().to_string();
    assert!(error(&path).starts_with("cannot read"));
    assert!(error(folder.path()).starts_with("cannot read"));
    for text in ["", "tiny"] {
        std::fs::write(&path, text)?;
        assert!(error(&path).contains("needs at least 20"));
    }

    std::fs::write(&path, (236..=255).collect::<Vec<u8>>())?;
    assert!(figure(&output(Some(&path), 1)?, "FP6 e2m3").is_finite());

    std::fs::File::create(&path)?.set_len(65 << 20)?;
    let output = output(Some(&path), 1)?;
    assert!(output.contains("the start of") && output.contains("entropy  0.000"), "{output}");
    Ok(())
}

#[test]
fn a_text_gives_one_result_however_it_was_saved() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("text");
    let result = |bytes: &[u8]| {
        std::fs::write(&path, bytes)?;
        output(Some(&path), 1).map(|output| output.split("trained in").next().map(String::from))
    };
    let text = "Zoë keeps 🐝 bees.\n\nThe bees keep Zoë busy.\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let clean = result(text.as_bytes())?;
    let old_mac = text.replace('\n', "\r");
    for saved in [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), windows.clone().into(), old_mac.into()] {
        assert_eq!(result(&saved)?, clean);
    }
    Ok(())
}
