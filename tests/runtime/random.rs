//! Seeded programs of calls and copies over views on several devices, with what running them in order gives.

use std::fmt::Write;

use uopc::uop::Role;
use uopc::{CompileOptions, Registry};

use crate::common::program;

const SIZE: usize = 48;
const VIEW: usize = 8;
const REPLAYS: usize = 6;

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % count
    }
}

/// A buffer and the first element.
type View = (usize, usize);

enum Call {
    Mix { to: View, a: View, b: View },
    Bump(View),
    Copy { to: View, from: View, size: usize },
}

pub struct Case {
    /// The role and the device of each.
    buffers: Vec<(Role, &'static str)>,
    calls: Vec<Call>,
}

impl Case {
    pub fn new(seed: u64, devices: &[&'static str], calls: usize) -> Self {
        let roles = [Role::Input, Role::State, Role::Output, Role::Temp, Role::Temp, Role::Temp];
        let buffers: Vec<_> = devices.iter().flat_map(|&device| roles.map(|role| (role, device))).collect();
        let mut defined: Vec<_> =
            buffers.iter().map(|&(role, _)| [matches!(role, Role::Input | Role::State); SIZE]).collect();
        let (mut random, mut this) = (Random(seed), Self { buffers, calls: Vec::new() });
        while this.calls.len() < calls {
            let (kind, device) = (random.below(5), random.below(devices.len()));
            let size = if kind < 3 { VIEW } else { 1 + random.below(SIZE) };
            // Each temporary has a third of the program to live in, so that they come to share memory.
            let temporary = 3 + 3 * this.calls.len() / calls;
            let mut view = |device: usize| {
                ([0, 1, 2, temporary][random.below(4)] + roles.len() * device, random.below(SIZE - size + 1))
            };
            let (to, a, b) =
                (view(device), view(if kind < 3 { device } else { (device + size) % devices.len() }), view(device));
            let readable = |(buffer, first): View| defined[buffer][first..first + size].iter().all(|&defined| defined);
            let source = |other: View| readable(other) && (other.0 != to.0 || other.1.abs_diff(to.1) >= size);
            this.calls.push(match kind {
                _ if this.buffers[to.0].0 == Role::Input => continue,
                0 | 1 if source(a) && source(b) => Call::Mix { to, a, b },
                2 if readable(to) => Call::Bump(to),
                3 | 4 if source(a) => Call::Copy { to, from: a, size },
                _ => continue,
            });
            defined[to.0][to.1..to.1 + size].fill(true);
        }
        this
    }

    pub fn text(&self) -> String {
        let mut text = String::from("var n in 0..=100\n");
        for (number, (role, device)) in self.buffers.iter().enumerate() {
            writeln!(text, "{} b{number}: i32[{SIZE}] on {device:?}", role.name()).unwrap();
        }
        text += "kernel mix(to: i32[8], a: i32[8], b: i32[8]) { for i in 8 { to[i] = a[i] * 3 + b[7 - i] } }\n";
        text += "kernel bump(to: i32[8]) { for i in 8 { to[i] = to[i] * 5 + cast<i32>(n) } }\n";
        let view = |(buffer, first): View, size: usize| format!("view<offset {first} size {size}>(b{buffer})");
        for call in &self.calls {
            text += &match *call {
                Call::Mix { to, a, b } => format!("mix({}, {}, {})\n", view(to, VIEW), view(a, VIEW), view(b, VIEW)),
                Call::Bump(to) => format!("bump({})\n", view(to, VIEW)),
                Call::Copy { to, from, size } => format!("copy({}, {})\n", view(to, size), view(from, size)),
            };
        }
        text
    }

    fn run_in_order(&self, memory: &mut [[i32; SIZE]], n: i32) {
        for call in &self.calls {
            let at = |(buffer, first): View, element: usize| memory[buffer][first + element];
            let (to, values): (View, Vec<i32>) = match *call {
                Call::Mix { to, a, b } => {
                    (to, (0..VIEW).map(|i| at(a, i).wrapping_mul(3).wrapping_add(at(b, 7 - i))).collect())
                }
                Call::Bump(to) => (to, (0..VIEW).map(|i| at(to, i).wrapping_mul(5).wrapping_add(n)).collect()),
                Call::Copy { to, from, size } => (to, (0..size).map(|i| at(from, i)).collect()),
            };
            memory[to.0][to.1..to.1 + values.len()].copy_from_slice(&values);
        }
    }

    /// Submits replays without waiting, each with new input buffers that are dropped at once, and compares the end.
    pub fn check(&self, registry: &Registry, options: &CompileOptions) {
        let device = registry.open(self.buffers[0].1).unwrap();
        let mut instance = device.compile_with(&program(&self.text()), options).unwrap().instantiate().unwrap();
        let (mut memory, mut random) = (vec![[0; SIZE]; self.buffers.len()], Random(1));
        for _ in 0..REPLAYS {
            for (number, &(_, device)) in self.buffers.iter().enumerate().filter(|(_, buffer)| buffer.0 == Role::Input)
            {
                memory[number] = std::array::from_fn(|_| random.below(1000) as i32);
                let whole = registry.open(device).unwrap().allocate(uopc::uop::DType::I32, 2 * SIZE as u64).unwrap();
                let part = whole.view(random.below(SIZE) as u64, SIZE as u64).unwrap();
                part.write(&memory[number]).unwrap();
                instance.bind(&format!("b{number}"), &part).unwrap();
            }
            let n = random.below(100) as i32;
            instance.set_var("n", n.into()).unwrap();
            instance.submit().unwrap();
            self.run_in_order(&mut memory, n);
        }
        for (number, _) in self.buffers.iter().enumerate().filter(|(_, buffer)| buffer.0 != Role::Temp) {
            assert_eq!(
                instance.read::<i32>(&format!("b{number}")).unwrap(),
                memory[number],
                "b{number} of\n{}",
                self.text()
            );
        }
    }
}
