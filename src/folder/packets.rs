//! Assembles lines of bit fields, such as `8:0x21 4:3 20:@loop7/4  # name`, into bytes.

use std::fmt::Write;

use hashbrown::HashMap;

use super::manifest::Format;
use crate::error::{Error, ErrorKind, Result, bail, ensure};

const WIDEST: u32 = 64;

/// One line: its labels and fields, the name in its comment, and its bytes.
pub(super) struct Packet<'a> {
    text: &'a str,
    name: &'a str,
    pub bytes: Vec<u8>,
}

enum Item<'a> {
    Label(&'a str),
    Field(u32, &'a str),
}

fn items(line: &str) -> impl Iterator<Item = Result<Item<'_>>> {
    line.split_whitespace().map(|word| match word.split_once(':').map(|(left, right)| (left, left.parse(), right)) {
        Some((_, Ok(width @ 1..=WIDEST), value)) if !value.is_empty() => Ok(Item::Field(width, value)),
        Some((label, Err(_), "")) if !label.is_empty() => Ok(Item::Label(label)),
        _ => bail!(Compile, "`{word}` is neither `BITS:VALUE`, with 1 to {WIDEST} bits, nor `LABEL:`"),
    })
}

/// The value of `TERM+TERM-TERM/DIVISOR`, where a term is a number or `@LABEL`, and the divisor is that of the whole.
fn value(text: &str, label: impl Fn(&str) -> Option<usize>) -> Result<i128> {
    let number = |word: &str| {
        let (digits, radix) = word.strip_prefix("0x").map_or((word, 10), |digits| (digits, 16));
        let found =
            word.strip_prefix('@').map_or(u64::from_str_radix(digits, radix).ok(), |name| Some(label(name)? as u64));
        found
            .map(i128::from)
            .ok_or_else(|| Error::new(ErrorKind::Compile, format!("`{word}` in `{text}` is no number or label")))
    };
    let (mut rest, divisor) = text.split_once('/').unwrap_or((text, "1"));
    let (mut total, divisor) = (0, number(divisor)?);
    loop {
        let term = rest.trim_start_matches(['+', '-']);
        let (is_negative, end) = (rest[..rest.len() - term.len()].matches('-').count() % 2 == 1, term.find(['+', '-']));
        let own = number(&term[..end.unwrap_or(term.len())])?;
        total += if is_negative { -own } else { own };
        let Some(end) = end else { break };
        rest = &term[end..];
    }
    ensure!(divisor > 0 && total % divisor == 0, Compile, "{total} is no multiple of {divisor}, in `{text}`");
    Ok(total / divisor)
}

/// The bytes of a line. Each of its labels is told to `found`, with its place in them.
fn measure<'a>(line: &'a str, mut found: impl FnMut(&'a str, usize) -> Result<()>) -> Result<usize> {
    let mut bits = 0;
    for item in items(line) {
        match item? {
            Item::Field(width, _) => bits += width as usize,
            Item::Label(label) if bits % 8 == 0 => found(label, bits / 8)?,
            Item::Label(label) => bail!(Compile, "label `{label}` stands inside a byte"),
        }
    }
    ensure!(bits % 8 == 0, Compile, "a packet has {bits} bits, which are not whole bytes");
    Ok(bits / 8)
}

/// Fails if a line is not made of fields that fill whole bytes, whatever its labels stand for.
pub(super) fn check(line: &str) -> Result<()> {
    measure(line, |_, _| Ok(()))?;
    items(line).try_for_each(|item| match item? {
        Item::Field(_, text) => text.split('/').try_for_each(|part| value(part, |_| Some(0)).map(drop)),
        Item::Label(_) => Ok(()),
    })
}

fn encode(line: &str, format: Format, labels: &HashMap<&str, usize>) -> Result<Vec<u8>> {
    let (mut bytes, mut at, is_big) = (Vec::new(), 0, format == Format::BigEndian);
    for item in items(line) {
        let Item::Field(width, text) = item? else { continue };
        let value = value(text, |label| labels.get(label).copied())?;
        ensure!((-(1 << (width - 1))..1 << width).contains(&value), Unsupported, "{value} does not fit {width} bits");
        for bit in 0..width {
            let (from, to) = if is_big { (width - 1 - bit, 7 - at % 8) } else { (bit, at % 8) };
            bytes.resize(at / 8 + 1, 0);
            bytes[at / 8] |= ((value >> from & 1) as u8) << to;
            at += 1;
        }
    }
    Ok(bytes)
}

/// The packets of a kernel. `blame` gets an error with the name on its line.
pub(super) fn assemble<'a>(
    source: &'a str,
    format: Format,
    blame: impl Fn(&str, Error) -> Error,
) -> Result<Vec<Packet<'a>>> {
    let lines =
        || source.lines().map(|line| line.split_once('#').unwrap_or((line, ""))).map(|(a, b)| (a.trim(), b.trim()));
    let (mut labels, mut start) = (HashMap::new(), 0);
    for (text, name) in lines() {
        let bytes = measure(text, |label, at| {
            ensure!(
                labels.insert(label, start + at).is_none(),
                Compile,
                "label `{label}` stands twice; put `{{label}}` in it"
            );
            Ok(())
        });
        start += bytes.map_err(|error| blame(name, error))?;
    }
    let packet = |(text, name)| {
        Ok(Packet { text, name, bytes: encode(text, format, &labels).map_err(|error| blame(name, error))? })
    };
    lines().map(packet).collect()
}

/// Each packet's place, name, fields and bytes.
pub(super) fn listing(packets: &[Packet]) -> String {
    let widest = |part: fn(&Packet) -> usize| {
        packets.iter().filter(|packet| !packet.bytes.is_empty()).map(part).max().unwrap_or(0)
    };
    let (names, fields) = (widest(|packet| packet.name.len()), widest(|packet| packet.text.len()));
    let (mut listed, mut at) = (String::new(), 0);
    for Packet { text, name, bytes } in packets {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        _ = match (*text, bytes.len()) {
            ("", _) => writeln!(listed, "# {name}"),
            (labels, 0) => writeln!(listed, "{labels}"),
            _ => writeln!(listed, "  {at:#06x}  {name:names$}  {text:fields$}  {hex}"),
        };
        at += bytes.len();
    }
    listed
}
