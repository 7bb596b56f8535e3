//! `candle-gguf FILE PROMPT TOKENS` prints the ms of a quantized Llama's prompt of that length, and of each token after it.

use std::error::Error;
use std::fs::File;
use std::time::Instant;

use candle_core::Device::Cpu;
use candle_core::Tensor;
use candle_core::quantized::gguf_file::Content;
use candle_transformers::models::quantized_llama::ModelWeights;

fn main() -> Result<(), Box<dyn Error>> {
    let [path, prompt, tokens] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: candle-gguf FILE PROMPT TOKENS".into());
    };
    let (mut file, prompt, tokens): (_, u32, u32) = (File::open(path)?, prompt.parse()?, tokens.parse()?);
    let mut model = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Cpu)?;

    let start = Instant::now();
    model.forward(&Tensor::arange(1, prompt + 1, &Cpu)?.unsqueeze(0)?, 0)?;
    let prompted = start.elapsed();
    for token in 0..tokens {
        model.forward(&Tensor::new(&[[token]], &Cpu)?, (prompt + token) as usize)?;
    }
    let [prompt, rest] = [prompted, start.elapsed() - prompted].map(|time| time.as_secs_f64() * 1e3);
    println!("{prompt:.1} ms for the prompt, then {:.3} ms a token", rest / f64::from(tokens));
    Ok(())
}
