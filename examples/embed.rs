//! How alike some sentences are, by a published ONNX model.
//!
//! `cargo run --release --example embed -- "a sentence" "another" ...`

use std::error::Error;

use tokenizers::Tokenizer;
use uopc::Device;
use uopc::frontend::HubFile;
use uopc::frontend::onnx::{Array, Model, Session};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";

/// The mean of its tokens' states, at length 1.
fn embed(session: &mut Session, tokens: &[u32]) -> Result<Vec<f32>> {
    let row =
        |of: fn(u32) -> i64| Array::new(&[1, tokens.len() as u64], &tokens.iter().copied().map(of).collect::<Vec<_>>());
    let inputs = [("input_ids", row(i64::from)?), ("attention_mask", row(|_| 1)?), ("token_type_ids", row(|_| 0)?)];
    let states: Vec<f32> = session.run(inputs)?["last_hidden_state"].tensor()?.to_vec()?;
    let width = states.len() / tokens.len();
    let sums: Vec<f32> = (0..width).map(|column| states[column..].iter().step_by(width).sum()).collect();
    let length = sums.iter().map(|sum| sum * sum).sum::<f32>().sqrt();
    Ok(sums.into_iter().map(|sum| sum / length).collect())
}

fn main() -> Result<()> {
    let sentences: Vec<String> = std::env::args().skip(1).collect();
    let [first, _, ..] = &sentences[..] else { return Err("give two or more sentences".into()) };
    let fetch = |file: &HubFile| file.fetch(|_, _| {});
    let mut tokenizer = Tokenizer::from_file(fetch(&HubFile::new(REPOSITORY, "tokenizer.json")?)?)?;
    let model = Model::open_published(&HubFile::new(REPOSITORY, "onnx/model.onnx")?, fetch)?;
    let mut session = model.session(&Device::open("cpu")?)?;
    tokenizer.with_padding(None);

    let mut vector = |sentence: &str| embed(&mut session, tokenizer.encode(sentence, true)?.get_ids());
    let own = vector(first)?;
    for other in &sentences[1..] {
        let cosine: f32 = vector(other)?.iter().zip(&own).map(|(a, b)| a * b).sum();
        println!("{cosine:.3}  {other}");
    }
    Ok(())
}
