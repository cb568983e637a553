//! A spelling, cut at its holes.

use crate::error::{Result, bail};

/// What a hole says of a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Register,
    Type,
    Constant,
    Bytes,
    Lanes,
}

pub(super) enum Piece {
    Text(String),
    /// Of an operand, or else of the result.
    Value(Option<usize>, Form),
    Word(&'static str),
}

/// What a spelling can mention.
#[derive(Clone, Copy)]
pub(super) struct Scope {
    pub operands: usize,
    pub has_result: bool,
    /// Whether operand 0 is a statement that runs inside it.
    pub encloses: bool,
    /// Beside `label` and `operands`, which all can.
    pub words: &'static [&'static str],
}

pub(super) struct Spelling {
    /// What stands before the statement that it encloses.
    pub opening: Vec<Piece>,
    pub pieces: Vec<Piece>,
}

fn piece(hole: &str, scope: Scope) -> Option<Piece> {
    if let Some(word) = scope.words.iter().chain(&["label", "operands"]).find(|word| **word == hole) {
        return Some(Piece::Word(word));
    }
    let digits = hole.bytes().take_while(u8::is_ascii_digit).count();
    let (subject, letter) = match hole.strip_prefix('r') {
        Some(letter) if scope.has_result => (None, letter),
        _ => (Some(hole[..digits].parse().ok().filter(|&position| position < scope.operands)?), &hole[digits..]),
    };
    let form = match letter {
        "" => Form::Register,
        _ if scope.encloses && subject == Some(0) => return None,
        "t" => Form::Type,
        "c" if subject.is_some() => Form::Constant,
        "z" => Form::Bytes,
        "n" => Form::Lanes,
        _ => return None,
    };
    Some(Piece::Value(subject, form))
}

impl Spelling {
    /// Braces are a hole only if they hold one word.
    pub fn parse(mut rest: &str, scope: Scope) -> Result<Self> {
        let (mut opening, mut pieces) = (None, Vec::new());
        while let Some((text, after)) = rest.split_once('{') {
            let length = after.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count();
            let Some(later) = after[length..].strip_prefix('}').filter(|_| length > 0) else {
                pieces.push(Piece::Text(format!("{text}{{")));
                rest = after;
                continue;
            };
            pieces.extend((!text.is_empty()).then(|| Piece::Text(text.into())));
            match piece(&after[..length], scope) {
                Some(Piece::Value(Some(0), _)) if scope.encloses && opening.is_none() => {
                    opening = Some(std::mem::take(&mut pieces))
                }
                Some(Piece::Value(Some(0), _)) if scope.encloses => bail!(Parse, "its statement `{{0}}` stands twice"),
                Some(piece) => pieces.push(piece),
                None => {
                    let numbers = (0..scope.operands.min(16)).map(|position| position.to_string());
                    let words = scope.has_result.then_some("r").into_iter().chain(scope.words.iter().copied());
                    let known = numbers.chain(words.chain(["label"]).map(String::from));
                    let known: Vec<String> = known.map(|word| format!("{{{word}}}")).collect();
                    bail!(Parse, "`{{{}}}` stands for nothing; there are {}", &after[..length], known.join(" "))
                }
            }
            rest = later;
        }
        pieces.extend((!rest.is_empty()).then(|| Piece::Text(rest.into())));
        if scope.encloses && opening.is_none() {
            bail!(Parse, "it must say with `{{0}}` where its statement goes");
        }
        Ok(Self { opening: opening.unwrap_or_default(), pieces })
    }

    /// The operand that it is nothing but, so that its result is that operand's register.
    pub fn alias(&self) -> Option<usize> {
        if let [Piece::Value(operand, Form::Register)] = self.pieces[..] { operand } else { None }
    }

    /// Whether it has a value's register, or its constant, in one of these forms.
    pub fn mentions(&self, value: Option<usize>, forms: &[Form]) -> bool {
        self.opening.iter().chain(&self.pieces).any(|piece| match piece {
            Piece::Value(own, form) => *own == value && forms.contains(form),
            Piece::Word(word) => *word == "operands" && value.is_some(),
            Piece::Text(_) => false,
        })
    }
}
