//! A model's sizes, weights and tokenizer, from the files of transformers or of llama.cpp.

use std::f64::consts::TAU;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::Tokenizer;
use uopc::frontend::{HubFile, TensorFiles};

use crate::{Result, vocabulary};

pub struct Checkpoint {
    /// By their names in GGUF.
    pub tensors: TensorFiles,
    pub layers: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_width: u64,
    pub context: u64,
    pub epsilon: f64,
    /// Whether the embeddings also give the logits.
    pub is_tied: bool,
    /// The angle by which each pair of a head's elements turns from one token to the next.
    frequencies: Vec<f64>,
    /// GGUF orders the rows of queries and keys so that a pair is neighbours, not half a head apart.
    pub pairs_are_adjacent: bool,
    pub tokenizer: Option<Tokenizer>,
    pub end_tokens: Vec<u32>,
}

/// From the parts of a name in transformers to those in GGUF.
pub const NAMES: [(&str, &str); 13] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

impl Checkpoint {
    /// A folder, a GGUF file, or either on the hub: `OWNER/NAME` or `OWNER/NAME/FILE.gguf`.
    pub fn open(model: &str) -> Result<Self> {
        let path = Path::new(model);
        let checkpoint = match model.splitn(3, '/').collect::<Vec<_>>()[..] {
            _ if path.is_dir() => Self::from_folder(|file| Ok(path.join(file))),
            _ if path.exists() => Self::from_gguf(path),
            [owner, name, file] if !matches!(owner, "" | "." | "..") => {
                Self::from_gguf(&fetch(&format!("{owner}/{name}"), file)?)
            }
            [_, _] if !model.starts_with(['.', '/']) && !model.ends_with(".gguf") => {
                Self::from_folder(|file| fetch(model, file))
            }
            _ => Err(format!("there is no file or folder {model:?}").into()),
        }?;
        let Self { heads, kv_heads, head_width, .. } = checkpoint;
        if heads == 0 || !heads.is_multiple_of(kv_heads) {
            return Err(format!("{heads} heads of {head_width} cannot share {kv_heads} heads of keys").into());
        }
        Ok(checkpoint)
    }

    /// A frequency for each element of a head, which is negative for the first of a pair.
    pub fn signed_frequencies(&self) -> Vec<f32> {
        let pairs = self.frequencies.iter().map(|&frequency| frequency as f32);
        match self.pairs_are_adjacent {
            true => pairs.flat_map(|frequency| [-frequency, frequency]).collect(),
            false => pairs.clone().map(|frequency| -frequency).chain(pairs).collect(),
        }
    }

    fn from_folder(locate: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        let json = |file: &str| -> Result<Value> {
            let read = |path| -> Result<Value> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
            read(locate(file)?).map_err(|error| format!("{file}: {error}").into())
        };
        let config = json("config.json")?;
        let size = |key: &str| config[key].as_u64().ok_or_else(|| format!("config.json has no size {key:?}"));
        let rope =
            if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
        let number =
            |key: &str| rope[key].as_f64().or(config[key].as_f64()).ok_or(format!("config.json has no {key:?}"));
        require("model_type", config["model_type"].as_str(), &["llama", "mistral"])?;
        require("hidden_act", config["hidden_act"].as_str(), &["silu"])?;
        require("quant_method", config["quantization_config"]["quant_method"].as_str(), &[])?;
        require("partial_rotary_factor", number("partial_rotary_factor").ok(), &[1.0])?;

        let heads = size("num_attention_heads")?;
        let head_width = size("head_dim").unwrap_or(size("hidden_size")? / heads.max(1));
        let mut frequencies = frequencies(number("rope_theta").unwrap_or(1e4), head_width)?;
        let scaling = rope["rope_type"].as_str().or(rope["type"].as_str());
        require("rope_type", scaling, &["default", "linear", "llama3"])?;
        for frequency in frequencies.iter_mut().filter(|_| matches!(scaling, Some("linear" | "llama3"))) {
            // Llama 3 leaves alone the pairs that turned often within the context that it was trained on.
            let mut kept = 0.0;
            if scaling == Some("llama3") {
                let (few, many) = (number("low_freq_factor")?, number("high_freq_factor")?);
                let turns = number("original_max_position_embeddings")? * *frequency / TAU;
                kept = ((turns - few) / (many - few)).clamp(0.0, 1.0);
            }
            *frequency *= kept + (1.0 - kept) / number("factor")?;
        }

        let weights = match locate("model.safetensors") {
            Ok(whole) if whole.exists() => whole,
            whole => locate("model.safetensors.index.json").or_else(|error| whole.and(Err(error)))?,
        };
        let (mut tensors, is_tied) = (TensorFiles::default(), config["tie_word_embeddings"] == true);
        for (name, tensor) in TensorFiles::open(weights)?.iter() {
            if !(name.ends_with("rotary_emb.inv_freq") || is_tied && name == "lm_head.weight") {
                let name = NAMES.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new));
                tensors.insert(name, tensor.clone());
            }
        }
        let ends =
            [&config, &json("generation_config.json").unwrap_or_default()].map(|file| file["eos_token_id"].clone());
        let ends = ends.iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let tokenizer = Some(locate("tokenizer.json")?).filter(|path| path.exists());
        let mut tokenizer = tokenizer.map(Tokenizer::from_file).transpose()?;
        if let Some(tokenizer) = &mut tokenizer {
            tokenizer.with_padding(None).with_truncation(None)?;
        }
        Ok(Self {
            tensors,
            layers: size("num_hidden_layers")?,
            heads,
            kv_heads: size("num_key_value_heads").unwrap_or(heads),
            head_width,
            // Within its length, a sliding window hides nothing.
            context: size("max_position_embeddings")?.min(size("sliding_window").unwrap_or(u64::MAX)),
            epsilon: number("rms_norm_eps").unwrap_or(1e-6),
            is_tied,
            frequencies,
            pairs_are_adjacent: false,
            tokenizer,
            end_tokens: ends.filter_map(|id| u32::deserialize(id).ok()).collect(),
        })
    }

    fn from_gguf(path: &Path) -> Result<Self> {
        let file = TensorFiles::open(path)?;
        require("general.architecture", Some(required::<&str>(&file, "general.architecture")?), &["llama"])?;
        require("llama.expert_count", file.metadata("llama.expert_count")?, &[0])?;
        let heads: u64 = required(&file, "llama.attention.head_count")?;
        let width: u64 = required(&file, "llama.embedding_length")?;
        let head_width = file.metadata("llama.attention.key_length")?.unwrap_or(width / heads.max(1));
        for key in ["llama.attention.value_length", "llama.rope.dimension_count"] {
            require(key, file.metadata(key)?, &[head_width])?;
        }

        let mut frequencies = frequencies(file.metadata("llama.rope.freq_base")?.unwrap_or(1e4), head_width)?;
        let scaling = file.metadata("llama.rope.scaling.type")?;
        require("llama.rope.scaling.type", scaling, &["none", "linear"])?;
        let factor = file.metadata("llama.rope.scaling.factor")?.or(file.metadata::<f64>("llama.rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0 && scaling != Some("none")).unwrap_or(1.0);
        frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        let mut tensors = TensorFiles::default();
        for (name, tensor) in file.iter() {
            if name != "rope_freqs.weight" {
                tensors.insert(name, tensor.clone());
                continue;
            }
            // Llama 3's scaling comes worked out, as a divisor for each pair.
            let kind = format!("{}{:?}", tensor.dtype()?, tensor.shape());
            require(name, Some(kind), &[format!("f32[{}]", head_width / 2)])?;
            for (frequency, bits) in frequencies.iter_mut().zip(tensor.read()?.lanes()) {
                *frequency /= f64::from(f32::from_bits(bits as u32));
            }
        }
        let window = file.metadata("llama.attention.sliding_window")?.filter(|&tokens| tokens > 0);
        Ok(Self {
            is_tied: tensors.get("output.weight").is_none(),
            tensors,
            layers: required(&file, "llama.block_count")?,
            heads,
            kv_heads: file.metadata("llama.attention.head_count_kv")?.unwrap_or(heads),
            head_width,
            context: required::<u64>(&file, "llama.context_length")?.min(window.unwrap_or(u64::MAX)),
            epsilon: required(&file, "llama.attention.layer_norm_rms_epsilon")?,
            frequencies,
            pairs_are_adjacent: true,
            tokenizer: vocabulary::tokenizer(&file)?,
            end_tokens: vocabulary::end_tokens(&file)?,
        })
    }
}

fn frequencies(theta: f64, head_width: u64) -> Result<Vec<f64>> {
    if !(2..=4096).contains(&head_width) || head_width % 2 == 1 {
        return Err(format!("heads of {head_width} elements are not supported").into());
    }
    Ok((0..head_width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_width as f64)).collect())
}

/// Refuses a setting that would change the text, unless it is absent or has one of these values.
pub fn require<T: PartialEq + std::fmt::Debug>(key: &str, value: Option<T>, known: &[T]) -> Result<()> {
    match value {
        Some(value) if !known.contains(&value) => Err(format!("{key} is {value:?}, which is not supported").into()),
        _ => Ok(()),
    }
}

pub fn required<'a, T: Deserialize<'a>>(file: &'a TensorFiles, key: &str) -> Result<T> {
    Ok(file.metadata(key)?.ok_or_else(|| format!("the file has no GGUF metadata {key:?}"))?)
}

fn fetch(repository: &str, file: &str) -> Result<PathBuf> {
    let mut shown = None;
    Ok(HubFile::new(repository, file)?.fetch(|done, total| {
        let percent = done * 100 / total.max(1);
        if shown.replace(percent) != Some(percent) {
            eprint!("\rdownloading {file}: {percent}%{}", if percent == 100 { "\n" } else { "" });
        }
    })?)
}
