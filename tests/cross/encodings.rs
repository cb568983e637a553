//! A disassembler reads from the machine code of device `x86` what its listing says, whatever the host can run.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use uopc::lower::{Options, Stage, listing};
use uopc::{CompileOptions, Registry};

use crate::harness::{parse, seeds};
use crate::{integer_products, loops, networks, vectors};

/// An instruction's offset, then its mnemonic and its registers.
fn gist(line: &str) -> Option<(u64, Vec<&str>)> {
    let mut words =
        line.split('#').next()?.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !["", "evex"].contains(word));
    let (offset, mnemonic) = (u64::from_str_radix(words.next()?, 16).ok()?, words.next()?);
    let is_register = |word: &&str| word.starts_with(['x', 'y', 'z', 'k', 'r', 'e']) && *word != "rip";
    let mnemonic = if mnemonic == "movabs" { "mov" } else { mnemonic };
    let mut gist: Vec<&str> = [mnemonic].into_iter().chain(words.filter(is_register)).collect();
    // `imul a, a, 3` can also be written `imul a, 3`.
    if mnemonic == "imul" {
        gist.dedup();
    }
    (mnemonic != "db").then_some((offset, gist))
}

pub fn read_back(objdump: PathBuf) {
    let (folder, mut mnemonics) = (tempfile::tempdir().unwrap(), BTreeSet::new());
    for seed in seeds(0..240) {
        let text = [vectors::program, integer_products::program, loops::program, networks::small_program]
            [seed as usize % 4](seed);
        let (program, device) = (parse(&text), ["x86:avx512", "x86:avx512vnni", "x86:avx2"][seed as usize % 3]);
        let target = Registry::new().target(device).unwrap().unwrap();
        let listed = listing(&program, &target, &Options::default(), Stage::Source).unwrap();
        let mut read = String::new();
        for (name, bytes) in Registry::new().build(&program, device, &CompileOptions::default()).unwrap().files() {
            if let Some(entry) = bytes.strip_prefix(b"uopcode1") {
                let (path, entry) = (folder.path().join(name), u32::from_le_bytes(*entry.first_chunk().unwrap()));
                std::fs::write(&path, &bytes).unwrap();
                let flags = format!("-D -b binary -m i386:x86-64 -M intel --no-show-raw-insn --start-address={entry}");
                let output = Command::new(&objdump).args(flags.split(' ')).arg(path).output().unwrap();
                read += str::from_utf8(&output.stdout).unwrap();
            }
        }
        let read: BTreeSet<_> = read.lines().filter_map(gist).collect();
        // A kernel that stores nothing is listed, but is not in the image.
        if read.is_empty() {
            continue;
        }
        for line in listed.lines().filter(|line| !line.starts_with(['#', ';', '/'])) {
            let Some(gist) = gist(line) else { continue };
            assert!(read.contains(&gist), "seed {seed}: {line}: {:?}", read.range(&(gist.0, vec![])..).next());
            mnemonics.insert(gist.1[0].to_owned());
        }
    }
    assert!(["vpblendmd", "vpdpbusd", "vgatherdps"].iter().all(|name| mnemonics.contains(*name)), "{mnemonics:?}");
}
