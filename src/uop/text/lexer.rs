//! Tokens, read one at a time.

use std::hash::BuildHasher;

use super::source::{Fault, Parsed, Source, Span};
use crate::uop::{DType, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Word,
    Number,
    String,
    Symbol,
    End,
}

/// A position in a text, with the token that stands there.
#[derive(Clone)]
pub(crate) struct Lexer<'a> {
    pub source: Source<'a>,
    pub token: Token,
    pub text: &'a str,
    pub span: Span,
    pub previous: Span,
    /// Whether a line break comes before the token.
    pub starts_line: bool,
    nesting: usize,
}

fn word_length(bytes: &[u8]) -> usize {
    let inner = |at: usize| bytes.get(at).is_some_and(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    (0..).find(|&at| !(inner(at) || bytes.get(at) == Some(&b'.') && inner(at + 1))).unwrap_or(0)
}

/// Whether the text is one word, and so can be a name without quotes.
pub(super) fn is_word(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && word_length(text.as_bytes()) == text.len()
}

fn number_length(bytes: &[u8]) -> usize {
    let length = word_length(bytes);
    let has_signed_exponent = matches!(bytes[length - 1..], [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..]);
    if has_signed_exponent && !bytes.starts_with(b"0x") {
        length + 1 + word_length(&bytes[length + 1..])
    } else {
        length
    }
}

fn string_length(bytes: &[u8]) -> Option<usize> {
    let mut at = 1;
    loop {
        match bytes.get(at..)? {
            [b'"', ..] => return Some(at + 1),
            [] | [b'\n', ..] | [b'\\', b'\n', ..] => return None,
            [b'\\', ..] => at += 2,
            _ => at += 1,
        }
    }
}

fn symbol_length(bytes: &[u8]) -> Option<usize> {
    match bytes {
        [b'.', b'.', b'.' | b'=', ..] => Some(3),
        [b'=' | b'!' | b'<' | b'>', b'=', ..] | [b'=' | b'-', b'>', ..] => Some(2),
        [first @ (b'.' | b'/' | b'<' | b'>' | b'&' | b'|'), second, ..] if first == second => Some(2),
        _ => b"()[]{}<>,;:=+-*/%&|^!~@".contains(bytes.first()?).then_some(1),
    }
}

impl<'a> Lexer<'a> {
    pub fn new(source: Source<'a>) -> Parsed<Self> {
        let span = Span::default();
        let mut lexer =
            Self { source, token: Token::End, text: "", span, previous: span, starts_line: true, nesting: 0 };
        lexer.advance()?;
        if source.text.len() > limits::NODES {
            lexer.clone().limit_nodes()?;
        }
        Ok(lexer)
    }

    /// Counts operators, loads, calls and distinct numbers, so that a text with too many is refused before anything is built.
    fn limit_nodes(mut self) -> Parsed<()> {
        let (mut nodes, mut after_value) = (0, false);
        // A bit for each hash of a number. Numbers that share one count once, so the count is never too high.
        let mut seen = vec![0u64; limits::NODES / 4];
        while self.token != Token::End {
            // `<` and `>` may be brackets, and what follows no value may be a sign or a plain bracket.
            let is_symbol = self.token == Token::Symbol;
            let first = self.text.as_bytes()[0];
            nodes += usize::from(is_symbol && after_value && b"+-*/%&|^!([".contains(&first));
            if self.token == Token::Number {
                let hash = foldhash::quality::FixedState::default().hash_one(self.text) as usize;
                let (word, bit) = (&mut seen[hash / 64 % (limits::NODES / 4)], 1 << (hash % 64));
                nodes += usize::from(*word & bit == 0);
                *word |= bit;
            }
            if nodes > limits::NODES {
                return Err(self.span.limit(format!("the text has more than {} nodes", limits::NODES)));
            }
            after_value = !is_symbol || matches!(first, b')' | b']' | b'>');
            // The parser reports a bad token, unless it meets an earlier fault.
            if self.advance().is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Moves to the next token, and returns the span of the one that it leaves.
    pub fn advance(&mut self) -> Parsed<Span> {
        let bytes = self.source.text.as_bytes();
        let mut at = self.span.end as usize;
        (self.previous, self.starts_line) = (self.span, false);
        loop {
            match bytes.get(at) {
                Some(b'\r') if bytes.get(at + 1).is_some_and(|&next| next != b'\n') => {
                    let here = Span { start: at as u32, end: at as u32 };
                    return Err(here.fault("a carriage return stands alone; lines must end with LF or CRLF"));
                }
                Some(b' ' | b'\t' | b'\r') => at += 1,
                Some(b'\n') => (at, self.starts_line) = (at + 1, true),
                Some(b'#') => at += bytes[at..].iter().take_while(|&&byte| byte != b'\n' && byte != b'\r').count(),
                _ => break,
            }
        }
        let (rest, here) = (&bytes[at..], Span { start: at as u32, end: at as u32 });
        let unknown = || {
            let letter = self.source.text[at..].chars().next().unwrap_or_default();
            here.fault(format!("unexpected character `{}`", letter.escape_debug()))
        };
        let (token, length) = match rest.first() {
            None => (Token::End, 0),
            Some(b'a'..=b'z' | b'A'..=b'Z' | b'_') => (Token::Word, word_length(rest)),
            Some(b'0'..=b'9') => (Token::Number, number_length(rest)),
            Some(b'"') => (Token::String, string_length(rest).ok_or_else(|| here.fault("this string never ends"))?),
            Some(_) => (Token::Symbol, symbol_length(rest).ok_or_else(unknown)?),
        };
        (self.token, self.span) = (token, Span { end: (at + length) as u32, ..here });
        self.text = self.source.slice(self.span);
        Ok(self.previous)
    }

    /// The lexer one token on.
    pub fn peek(&self) -> Parsed<Self> {
        let mut next = self.clone();
        next.advance()?;
        Ok(next)
    }

    /// Whether no space comes before the token.
    pub fn is_attached(&self) -> bool {
        self.span.start == self.previous.end
    }

    #[inline]
    pub fn eat(&mut self, text: &str) -> Parsed<bool> {
        if self.text == text { self.advance().map(|_| true) } else { Ok(false) }
    }

    pub fn expect(&mut self, text: &str) -> Parsed<Span> {
        if self.text == text { self.advance() } else { Err(self.expected(&format!("`{text}`"))) }
    }

    pub fn expected(&self, what: &str) -> Fault {
        match self.token {
            Token::End => {
                let end = Span { start: self.previous.end, ..self.previous };
                end.fault(format!("expected {what}, found the end of the text"))
            }
            _ => self.span.fault(format!("expected {what}, found `{:.40}`", self.text)),
        }
    }

    /// Reads an opening bracket.
    pub fn open(&mut self, bracket: &str) -> Parsed<()> {
        self.nesting += 1;
        if self.nesting > limits::TEXT_NESTING {
            return Err(self.span.limit(format!("brackets nest past the limit of {}", limits::TEXT_NESTING)));
        }
        self.expect(bracket).map(drop)
    }

    /// Reads a closing bracket.
    pub fn close(&mut self, bracket: &str) -> Parsed<()> {
        self.nesting -= 1;
        self.expect(bracket).map(drop)
    }

    /// Reads items between brackets, with commas between them.
    pub fn list(&mut self, [open, close]: [&str; 2], mut item: impl FnMut(&mut Self) -> Parsed<()>) -> Parsed<()> {
        self.open(open)?;
        while self.text != close {
            item(self)?;
            if !self.eat(",")? {
                break;
            }
        }
        self.close(close)
    }

    pub fn word(&mut self, what: &str) -> Parsed<&'a str> {
        let text = self.text;
        if self.token == Token::Word { self.advance().map(|_| text) } else { Err(self.expected(what)) }
    }

    /// A word, and the real name: the string after it, or else the word.
    pub fn declared_name(&mut self) -> Parsed<(Span, String)> {
        let word = self.word("a name")?;
        Ok((self.previous, if self.token == Token::String { self.string()? } else { word.into() }))
    }

    /// A word that `lookup` knows.
    pub fn word_of<T>(&mut self, what: &str, lookup: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
        let value = lookup(self.text).ok_or_else(|| self.expected(what))?;
        self.advance().map(|_| value)
    }

    pub fn dtype(&mut self) -> Parsed<DType> {
        self.word_of("a dtype", |word| word.parse().ok())
    }

    /// An integer that fits `T`.
    pub fn integer<T: TryFrom<i128>>(&mut self, what: &str) -> Parsed<T> {
        let sign = if self.eat("-")? { -1 } else { 1 };
        let value = super::literal::parse_integer(self.text).ok_or_else(|| self.expected(what))?;
        let span = self.advance()?;
        T::try_from(sign * value).map_err(|_| span.fault(format!("{} is out of range for {what}", sign * value)))
    }

    /// One string, without its quotes and escapes.
    pub fn string(&mut self) -> Parsed<String> {
        if self.token != Token::String {
            return Err(self.expected("a string"));
        }
        let value = unescape(&self.text[1..self.text.len() - 1]);
        let span = self.advance()?;
        value.ok_or_else(|| span.fault(r#"unknown escape; there are \\ \" \n \r \t \0 and \u{HEX}"#))
    }

    /// Strings in a row, joined.
    pub fn strings(&mut self) -> Parsed<String> {
        let mut joined = self.string()?;
        while self.token == Token::String {
            joined += &self.string()?;
        }
        Ok(joined)
    }

    /// Reads `format VERSION`, if that comes next.
    pub fn version(&mut self, format: &str) -> Parsed<()> {
        if self.text == format && self.peek().is_ok_and(|next| next.token == Token::Number && !next.starts_line) {
            self.advance()?;
            let (version, known) = (self.integer::<u64>("a version")?, super::VERSION);
            if version != known {
                return Err(self.previous.fault(format!("this is version {version}, and uopc reads version {known}")));
            }
        }
        Ok(())
    }
}

fn unescape(mut rest: &str) -> Option<String> {
    let mut value = String::with_capacity(rest.len());
    while let Some((plain, escape)) = rest.split_once('\\') {
        value += plain;
        let mut letters = escape.chars();
        let first = letters.next()?;
        rest = letters.as_str();
        value.push(match first {
            '\\' | '"' | '\'' => first,
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            '0' => '\0',
            'u' => {
                let digits;
                (digits, rest) = rest.strip_prefix('{')?.split_once('}')?;
                char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
            }
            _ => return None,
        });
    }
    Some(value + rest)
}
