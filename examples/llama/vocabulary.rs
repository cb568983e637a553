//! The tokenizer that a GGUF file describes, stated as a `tokenizer.json`.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenizers::Tokenizer;
use uopc::frontend::TensorFiles;

use crate::Result;
use crate::checkpoint::{require, required};

/// Some of `tokenizer.ggml.token_type`.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

const LLAMA_3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub fn tokenizer(file: &TensorFiles) -> Result<Option<Tokenizer>> {
    let Some(model) = file.metadata("tokenizer.ggml.model")?.filter(|model| !matches!(*model, "none" | "no_vocab"))
    else {
        return Ok(None);
    };
    require("tokenizer.ggml.model", Some(model), &["gpt2", "llama"])?;
    let tokens: Vec<&str> = required(file, "tokenizer.ggml.tokens")?;
    let ids: HashMap<&str, usize> = tokens.iter().copied().zip(0..).collect();
    let mut parts = if model == "gpt2" { of_bytes(file)? } else { of_pieces(file, &tokens, &ids)? };
    parts["model"]["vocab"] = json!(ids);

    let kinds: Vec<i32> = file.metadata("tokenizer.ggml.token_type")?.unwrap_or_default();
    let added = tokens.iter().zip(kinds).filter(|(_, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED));
    parts["added_tokens"] = Value::from_iter(added.map(|(token, kind)| {
        json!({"id": ids[token], "content": token, "special": kind != USER_DEFINED,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    }));
    let usually_starts = model == "llama" || parts["model"]["ignore_merges"] == true;
    if file.metadata("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_starts) {
        let id: usize = required(file, "tokenizer.ggml.bos_token_id")?;
        let template =
            json!([{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        parts["post_processor"] = json!({"type": "TemplateProcessing", "single": template, "pair": template,
            "special_tokens": {"start": {"id": "start", "ids": [id], "tokens": ["start"]}}});
    }
    Ok(Some(parts.to_string().parse()?))
}

/// Byte-level BPE. The file only names the way in which text is first cut into words.
fn of_bytes(file: &TensorFiles) -> Result<Value> {
    let bytes =
        |cuts: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts});
    let name = required(file, "tokenizer.ggml.pre")?;
    require("tokenizer.ggml.pre", Some(name), &["gpt-2", "smollm", "llama-bpe", "llama-v3", "llama3"])?;
    let words = json!({"type": "Split", "pattern": {"Regex": LLAMA_3_WORDS}, "behavior": "Isolated", "invert": false});
    let steps = match name {
        "gpt-2" => json!([bytes(true)]),
        "smollm" => json!([{"type": "Digits", "individual_digits": true}, bytes(true)]),
        _ => json!([words, bytes(false)]),
    };
    let merges: Vec<&str> = required(file, "tokenizer.ggml.merges")?;
    let merges: Vec<_> = merges.iter().map(|merge| merge.split_once(' ')).collect();
    Ok(json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "merges": merges, "ignore_merges": name.starts_with("llama")},
        "decoder": bytes(false),
    }))
}

/// SentencePiece's BPE, which lists no merges: it joins the neighbours that make the token of the highest score.
fn of_pieces(file: &TensorFiles, tokens: &[&str], ids: &HashMap<&str, usize>) -> Result<Value> {
    let mut ranked: Vec<(f64, &&str)> =
        required::<Vec<_>>(file, "tokenizer.ggml.scores")?.into_iter().zip(tokens).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let cuts = ranked.iter().flat_map(|(_, token)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges: Vec<_> = cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect();
    let replace = |old: &str, new: &str| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let prefix = if file.metadata("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) { "▁" } else { "" };
    let prepend = (!prefix.is_empty()).then(|| json!({"type": "Prepend", "prepend": prefix}));
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": Value::from_iter(prepend.into_iter().chain([replace(" ", "▁")]))},
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }))
}

/// Those that the file lists, and the usual ones, of which converters keep only one.
pub fn end_tokens(file: &TensorFiles) -> Result<Vec<u32>> {
    let tokens: Vec<&str> = file.metadata("tokenizer.ggml.tokens")?.unwrap_or_default();
    let is_end = |token: &str| matches!(token, "<|eot_id|>" | "<|eom_id|>" | "<|end_of_text|>" | "<|im_end|>");
    let mut ends: Vec<u32> = (0..).zip(tokens).filter_map(|(id, token)| is_end(token).then_some(id)).collect();
    for key in ["eos", "eot", "eom"] {
        ends.extend(file.metadata::<u32>(&format!("tokenizer.ggml.{key}_token_id"))?);
    }
    Ok(ends)
}
