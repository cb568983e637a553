//! Parses, simplifies and prints long chains of nodes, to show that the cost grows no faster than they do.

use std::time::Instant;

use uopc::lower::{self, Options};
use uopc::uop::Graph;

/// Each link has two nodes of arithmetic over the one before, `@`; `#` is its number.
const CHAINS: [(&str, &str); 4] =
    [("f32", "@ * x + 0.5"), ("i32", "(@ ^ 7) + x"), ("index", "(@ + x) * 3"), ("index", "max(@, #)")];

fn peak_megabytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

fn main() -> uopc::Result<()> {
    let rules = lower::simplifier(&Options::default())?;
    for (dtype, link) in CHAINS {
        for nodes in [100_000, 1_000_000] {
            let mut text = format!("var x: {dtype}\nv0 = x\n");
            for at in 1..=nodes / 2 {
                text +=
                    &format!("v{at} = {}\n", link.replace('@', &format!("v{}", at - 1)).replace('#', &at.to_string()));
            }
            text += &format!("v{}", nodes / 2);
            let start = Instant::now();
            let (mut graph, root) = Graph::parse("chain.uop", &text)?;
            let simplified = rules.bottom_up(&mut graph, root, &mut (), &mut ())?;
            let (printed, seconds) = (graph.display(simplified).to_string().len(), start.elapsed().as_secs_f64());
            let peak = peak_megabytes().unwrap_or(0);
            println!(
                "{dtype:<6} {link:<12} {nodes:>8} nodes {seconds:>6.3} s, {printed:>9} bytes printed, peak so far {peak} MB"
            );
        }
    }
    Ok(())
}
