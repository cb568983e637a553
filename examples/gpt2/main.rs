//! GPT-2 from tensor operations: one compile, a KV cache, and greedy decoding.
//!
//! `cargo run --release --example gpt2 -- "a prompt" [TOKENS] [DEVICE]`

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use tokenizers::Tokenizer;
use uopc::Device;
use uopc::frontend::{Builder, HubFile, Inputs, Interface, Tensor, TensorFiles, Value};
use uopc::uop::{DType, Program};

const LAYERS: usize = 12;
const HEADS: u64 = 12;
const WIDTH: u64 = 768;
const HEAD_WIDTH: u64 = WIDTH / HEADS;
const CONTEXT: u64 = 1024;
const VOCABULARY: u64 = 50257;
const END_OF_TEXT: u32 = 50256;

/// One step of the model: from the token at `position` to the likeliest next one.
struct Gpt2<'b> {
    builder: &'b Builder,
    position: Value<'b>,
}

impl<'b> Gpt2<'b> {
    fn program() -> uopc::Result<Program> {
        let builder = Builder::new("gpt2");
        let model = Gpt2 { builder: &builder, position: builder.var("position", 0, CONTEXT as i64 - 1) };
        let token = builder.input("token", DType::I32, &[]).tensor();
        let embeddings = model.weight("wte.weight", &[VOCABULARY, WIDTH]);
        let mut x =
            embeddings.gather(0, token) + model.weight("wpe.weight", &[CONTEXT, WIDTH]).index(0, model.position);
        for layer in (0..LAYERS).map(|number| format!("h.{number}")) {
            x = x + model.attention(model.norm(x, &format!("{layer}.ln_1")), &format!("{layer}.attn"));
            x = x + model.feed_forward(model.norm(x, &format!("{layer}.ln_2")), &format!("{layer}.mlp"));
        }
        embeddings.matmul(model.norm(x, "ln_f")).argmax(0).output("next");
        builder.finish()
    }

    fn attention(&self, x: Tensor<'b>, name: &str) -> Tensor<'b> {
        let projected = self.linear(x, &format!("{name}.c_attn"), 3 * WIDTH).reshape([3, HEADS, 1, HEAD_WIDTH]);
        let cache = self.builder.state(&format!("{name}.cache"), DType::F32, &[2, HEADS, CONTEXT, HEAD_WIDTH]);
        cache.tensor().slice(2, self.position, 1).assign(projected.slice(0, 1, 2));

        let seen = cache.tensor().slice(2, 0, self.position + 1);
        let (query, keys, values) = (projected.index(0, 0), seen.index(0, 0), seen.index(0, 1));
        let scores = query.matmul(keys.transpose(1, 2)) * (HEAD_WIDTH as f64).sqrt().recip();
        self.linear(scores.softmax(-1).matmul(values).reshape([WIDTH]), &format!("{name}.c_proj"), WIDTH)
    }

    fn feed_forward(&self, x: Tensor<'b>, name: &str) -> Tensor<'b> {
        let hidden = self.linear(x, &format!("{name}.c_fc"), 4 * WIDTH).gelu();
        self.linear(hidden, &format!("{name}.c_proj"), WIDTH)
    }

    fn linear(&self, x: Tensor<'b>, name: &str, outputs: u64) -> Tensor<'b> {
        let weight = self.weight(&format!("{name}.weight"), &[x.max_shape().iter().product(), outputs]);
        x.matmul(weight) + self.weight(&format!("{name}.bias"), &[outputs])
    }

    fn norm(&self, x: Tensor<'b>, name: &str) -> Tensor<'b> {
        let [gain, bias] = ["weight", "bias"].map(|part| self.weight(&format!("{name}.{part}"), &[WIDTH]));
        x.layer_norm(1e-5) * gain + bias
    }

    fn weight(&self, name: &str, shape: &[u64]) -> Tensor<'b> {
        self.builder.weight(name, DType::F32, shape).tensor()
    }
}

fn fetch(file: &str) -> uopc::Result<PathBuf> {
    let mut shown = None;
    HubFile::new("openai-community/gpt2", file)?.fetch(|done, total| {
        let percent = done * 100 / total.max(1);
        if shown.replace(percent) != Some(percent) {
            eprint!("\rdownloading {file}: {percent}%{}", if percent == 100 { "\n" } else { "" });
        }
    })
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let mut args = std::env::args().skip(1);
    let prompt = args.next().ok_or("usage: gpt2 PROMPT [TOKENS] [DEVICE]")?;
    let count: usize = args.next().map_or(Ok(64), |count| count.parse()).map_err(|_| "TOKENS must be a number")?;
    let device = Device::open(args.next().as_deref().unwrap_or("cpu"))?;

    let tokenizer = Tokenizer::from_file(fetch("tokenizer.json")?)?;
    let mut tokens =
        if prompt.is_empty() { vec![END_OF_TEXT] } else { tokenizer.encode(&*prompt, false)?.get_ids().to_vec() };
    if tokens.len() > CONTEXT as usize {
        return Err(format!("the prompt has {} tokens, and GPT-2 sees at most {CONTEXT}", tokens.len()).into());
    }

    let program = Gpt2::program()?;
    let mut instance = device.compile(&program)?.instantiate()?;
    let weights = TensorFiles::open(fetch("model.safetensors")?)?;
    Inputs::default().with_tensors(weights).bind(&Interface::of(&program), &mut instance)?;
    let mut step = |position: usize, token: u32| {
        instance.set_var("position", position as i64)?;
        instance.write("token", &[token as i32])?;
        instance.run()?;
        instance.read::<i32>("next").map(|next| next[0] as u32)
    };

    let (mut out, mut text) = (std::io::stdout(), tokenizer.decode_stream(false));
    out.write_all(prompt.as_bytes())?;
    let mut next = END_OF_TEXT;
    for (position, &token) in tokens.iter().enumerate() {
        next = step(position, token)?;
    }
    let (start, given) = (Instant::now(), tokens.len());
    while next != END_OF_TEXT && tokens.len() - given < count && tokens.len() < CONTEXT as usize {
        out.write_all(text.step(next)?.unwrap_or_default().as_bytes())?;
        out.flush()?;
        tokens.push(next);
        next = step(tokens.len() - 1, next)?;
    }
    writeln!(out)?;
    let made = tokens.len() - given;
    eprintln!("{made} tokens, {:.1} a second", made as f64 / start.elapsed().as_secs_f64());
    Ok(())
}
