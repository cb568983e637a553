//! GPT-2's byte-pair encoding. Its whole vocabulary follows from the list of merges.

use std::collections::HashMap;
use std::error::Error;

use unicode_general_category::get_general_category;

const END_OF_TEXT: &str = "<|endoftext|>";

pub struct Tokenizer {
    /// The bytes of each token.
    pieces: Vec<Vec<u8>>,
    /// The token that two tokens make together. A lower one is merged first.
    merges: HashMap<(i32, i32), i32>,
}

impl Tokenizer {
    pub fn new(merges_txt: &str) -> Result<Self, Box<dyn Error>> {
        // The file spells a printable byte as itself, and the others as U+0100 and on.
        let (printable, others): (Vec<u8>, Vec<u8>) =
            (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
        let letters = printable.iter().map(|&byte| char::from(byte)).chain('\u{100}'..).take(256);
        let mut tokens: HashMap<String, i32> = letters.map(String::from).zip(0..).collect();
        let mut pieces: Vec<Vec<u8>> = printable.iter().chain(&others).map(|&byte| vec![byte]).collect();
        let mut merges = HashMap::new();
        for line in merges_txt.lines().filter(|line| !line.starts_with("#version")) {
            let pair = line.split_once(' ').and_then(|(left, right)| Some((*tokens.get(left)?, *tokens.get(right)?)));
            let (left, right) = pair.ok_or_else(|| format!("merges.txt: {line:?} is no pair of tokens"))?;
            merges.insert((left, right), pieces.len() as i32);
            tokens.insert(line.replace(' ', ""), pieces.len() as i32);
            pieces.push([&pieces[left as usize][..], &pieces[right as usize]].concat());
        }
        pieces.push(END_OF_TEXT.into());
        Ok(Self { pieces, merges })
    }

    pub fn encode(&self, text: &str) -> Vec<i32> {
        let parts: Vec<Vec<i32>> = text.split(END_OF_TEXT).map(|part| self.encode_plain(part)).collect();
        parts.join(&(self.pieces.len() as i32 - 1))
    }

    pub fn bytes(&self, token: i32) -> &[u8] {
        &self.pieces[token as usize]
    }

    fn encode_plain(&self, mut text: &str) -> Vec<i32> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let (word, rest) = text.split_at(first_word_length(text));
            tokens.extend(self.merge(word));
            text = rest;
        }
        tokens
    }

    fn merge(&self, word: &str) -> Vec<i32> {
        let single = |byte: u8| self.pieces.iter().position(|piece| *piece == [byte]).map(|token| token as i32);
        let mut tokens: Vec<i32> = word.bytes().filter_map(single).collect();
        while let Some((merged, at)) =
            tokens.windows(2).zip(0..).filter_map(|(pair, at)| Some((*self.merges.get(&(pair[0], pair[1]))?, at))).min()
        {
            tokens.splice(at..at + 2, [merged]);
        }
        tokens
    }
}

/// A word is an English contraction, or a run of one class of characters with at most one space before it.
fn first_word_length(text: &str) -> usize {
    if let Some(ending) = ["'s", "'t", "'m", "'d", "'re", "'ve", "'ll"].iter().find(|&ending| text.starts_with(ending))
    {
        return ending.len();
    }
    let class = |letter: char| {
        let category = get_general_category(letter).abbreviation();
        (letter.is_whitespace(), category.starts_with('L'), category.starts_with('N'))
    };
    let body = text.strip_prefix(' ').unwrap_or(text);
    let first = body.chars().next().map(class);
    let rest = body.trim_start_matches(|letter| Some(class(letter)) == first);
    let word = &text[..text.len() - rest.len()];
    match word.char_indices().last() {
        // The last of several spaces belongs to what follows.
        Some((last @ 1.., letter)) if letter.is_whitespace() && !rest.is_empty() => last,
        _ => word.len(),
    }
}
