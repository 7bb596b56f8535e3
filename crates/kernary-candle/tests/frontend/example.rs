//! The transformer example, at a size that an unoptimized candle can train.

#[path = "../../examples/transformer/model.rs"]
mod model;
#[path = "../../examples/transformer/training.rs"]
mod training;

use candle_core::{DType, Result};

use crate::support::on_each_device;

#[test]
fn the_transformer_learns_and_survives_fp6() -> Result<()> {
    on_each_device(|device| {
        let dtype = if device.is_cpu() { DType::F32 } else { DType::BF16 };
        let size = model::Size { layers: 1, heads: 2, context: 8 };
        let (run, mut bits) =
            (training::Run { size, batch: 4, steps: 30, dtype, device: device.clone() }, Vec::new());
        run.train(include_bytes!("../../src/candle.md"), |_, loss| bits.push(loss)).unwrap();
        let &[start, .., trained, quantized] = &*bits else { panic!("{bits:?}") };
        // Guessing among 256 bytes takes 8 bits.
        assert!(start > 7.5 && trained < 6.0, "{bits:?}");
        assert!(quantized != trained && (quantized - trained).abs() < 0.1, "{bits:?}");
        Ok(())
    })
}
