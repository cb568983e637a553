//! Copies, signals and rebinding: what a device's queue rules must get right.

use super::batch::TIMEOUT;
use super::{Conformance, Outcome};
use crate::error::{Result, ensure};
use crate::exec::{CompileOptions, Device, Instance};
use crate::uop::{DType, Program};

const SIZE: usize = 300;

/// `total` grows by `x * w + n` in each replay, and `y` is its copy.
const ACCUMULATE: &str = "\
var n in -1000..=1000
input x: i32[300]
weight w: i32[300]
temp product: i32[300]
state total: i32[300]
output y: i32[300]
kernel multiply(to: i32[300], a: i32[300], b: i32[300]) { for i in 300 { to[i] = a[i] * b[i] } }
kernel accumulate(to: i32[300], a: i32[300]) { for i in 300 { to[i] = to[i] + a[i] + cast<i32>(n) } }
multiply(product, x, w)
accumulate(total, product)
copy(y, total)
";

/// Copies and launches on spans that start at odd bytes, each reading what the one before it wrote.
const SPANS: &str = "\
input x: u8[300]
state y: u8[300]
kernel double(to: u8[131], from: u8[131]) { for i in 131 { to[i] = from[i] * 2 } }
copy(view<offset 1 size 131>(y), view<offset 3 size 131>(x))
double(view<offset 135 size 131>(y), view<offset 1 size 131>(y))
copy(view<offset 2 size 7>(y), view<offset 259 size 7>(y))
";

/// The kernel's buffers lie on the device, and the program's input and output on the host.
const STAGED: &str = "\
input x: i32[300] on \"cpu\"
output y: i32[300] on \"cpu\"
temp inside: i32[300]
temp negated: i32[300]
kernel negate(to: i32[300], from: i32[300]) { for i in 300 { to[i] = -from[i] } }
copy(inside, x)
negate(negated, inside)
copy(y, negated)
";

#[derive(Clone, Copy)]
pub(super) struct Scenario {
    pub name: &'static str,
    program: &'static str,
    prepare: fn(&mut CompileOptions),
    check: fn(&Device, &mut Instance) -> Result<()>,
}

const fn scenario(
    name: &'static str,
    program: &'static str,
    check: fn(&Device, &mut Instance) -> Result<()>,
) -> Scenario {
    Scenario { name, program, prepare: |_| {}, check }
}

pub(super) const SCENARIOS: &[Scenario] = &[
    scenario("queue/memory", ACCUMULATE, memory),
    scenario("queue/copy_spans", SPANS, spans),
    scenario("queue/copy_in_and_out", STAGED, staged),
    scenario("queue/replays_in_flight", ACCUMULATE, in_flight),
    Scenario { prepare: |options| options.signal_each = true, ..scenario("queue/signal_each", ACCUMULATE, in_flight) },
    Scenario {
        prepare: |options| options.timeline_start = (1 << 32) - 3,
        ..scenario("queue/signal_past_32_bits", ACCUMULATE, in_flight)
    },
    Scenario { prepare: |options| options.profile = true, ..scenario("queue/timestamps", ACCUMULATE, timestamps) },
    scenario("queue/rebind_in_flight", ACCUMULATE, rebind),
    scenario("queue/rebind_weight", ACCUMULATE, rebind_weight),
    scenario("queue/two_instances", ACCUMULATE, two_instances),
];

impl Scenario {
    pub fn run(&self, device: &Device, options: &CompileOptions) -> Outcome {
        let mut options = CompileOptions { lower: options.lower.clone().with_fuse(false), ..options.clone() };
        (self.prepare)(&mut options);
        let run = || {
            let mut instance =
                device.compile_with(&Program::parse(self.name, self.program)?, &options)?.instantiate()?;
            instance.set_timeout(TIMEOUT);
            (self.check)(device, &mut instance)
        };
        Outcome::new(self.name.into(), run().map_or_else(Conformance::from, |()| Conformance::Passed), || {
            self.program.into()
        })
    }
}

fn ramp(step: i32, start: i32) -> Vec<i32> {
    (0..SIZE as i32).map(|position| position * step + start).collect()
}

fn expect<T: PartialEq + std::fmt::Debug>(what: &str, got: &[T], want: &[T]) -> Result<()> {
    let at = got.iter().zip(want).take_while(|(got, want)| got == want).count();
    ensure!(got == want, Device, "{what} differs at {at}: got {:?}, expected {:?}", got.get(at), want.get(at));
    Ok(())
}

/// Gives `x` as 0, 1, 2, ..., and 2 for every weight.
fn start(instance: &mut Instance) -> Result<()> {
    instance.write("x", &ramp(1, 0))?;
    instance.write("w", &ramp(0, 2))?;
    instance.set_var("n", 0)
}

fn memory(device: &Device, _: &mut Instance) -> Result<()> {
    // The second round gets the memory that the first gave back.
    for _ in 0..2 {
        let buffer = device.allocate(DType::I32, SIZE as u64)?;
        expect("new memory", &buffer.read()?, &ramp(0, 0))?;
        buffer.write(&ramp(3, 1))?;
        buffer.view(1, 2)?.write(&[-1, -2])?;
        expect("a span of memory", &buffer.view(0, 4)?.read()?, &[1, -1, -2, 10])?;
    }
    expect("empty memory", &device.allocate(DType::I32, 0)?.read::<i32>()?, &[])
}

fn spans(_: &Device, instance: &mut Instance) -> Result<()> {
    let x: Vec<u8> = (0..SIZE).map(|position| (position * 7 + 1) as u8).collect();
    instance.write("x", &x)?;
    instance.run()?;
    let mut y = vec![0; SIZE];
    y[1..132].copy_from_slice(&x[3..134]);
    (0..131).for_each(|position| y[135 + position] = y[1 + position].wrapping_mul(2));
    y.copy_within(259..266, 2);
    expect("y", &instance.read("y")?, &y)
}

fn staged(_: &Device, instance: &mut Instance) -> Result<()> {
    (1..4).try_for_each(|step| {
        instance.write("x", &ramp(step, 5))?;
        instance.run()?;
        expect("y", &instance.read("y")?, &ramp(-step, -5))
    })
}

/// Each replay must see the value that `n` had when it was submitted.
fn in_flight(_: &Device, instance: &mut Instance) -> Result<()> {
    start(instance)?;
    for count in 1..=10 {
        instance.set_var("n", count * count)?;
        instance.submit()?;
    }
    instance.wait()?;
    expect("y", &instance.read("y")?, &ramp(20, 385))
}

fn timestamps(_: &Device, instance: &mut Instance) -> Result<()> {
    start(instance)?;
    instance.run()?;
    let events = instance.profile()?.events().len();
    ensure!(events == 3, Device, "the profile has {events} events for two launches and a copy");
    expect("y", &instance.read("y")?, &ramp(2, 0))
}

/// Each replay has an input and an output of its own, at some offset into a larger buffer.
fn rebind(device: &Device, instance: &mut Instance) -> Result<()> {
    start(instance)?;
    let mut outputs = Vec::new();
    for offset in [0, 1, 32, 5, 0, 64] {
        let span = || device.allocate(DType::I32, SIZE as u64 + 64)?.view(offset, SIZE as u64);
        let (input, output) = (span()?, span()?);
        input.write(&ramp(1, offset as i32))?;
        instance.bind("x", &input)?;
        instance.bind("y", &output)?;
        instance.submit()?;
        outputs.push(output);
    }
    let mut wanted = [0, 2, 66, 76, 76, 204].into_iter().zip(1..).map(|(start, replays)| ramp(2 * replays, start));
    outputs.iter().zip(&mut wanted).try_for_each(|(output, want)| expect("a rebound output", &output.read()?, &want))
}

fn rebind_weight(_: &Device, instance: &mut Instance) -> Result<()> {
    start(instance)?;
    instance.submit()?;
    instance.write("w", &ramp(0, 5))?;
    instance.run()?;
    expect("y", &instance.read("y")?, &ramp(7, 0))
}

fn two_instances(_: &Device, first: &mut Instance) -> Result<()> {
    start(first)?;
    let mut second = first.share_weights()?;
    second.write("x", &ramp(-1, 0))?;
    second.set_var("n", 1)?;
    for _ in 0..3 {
        first.submit()?;
        second.submit()?;
    }
    expect("the first y", &first.read("y")?, &ramp(6, 0))?;
    expect("the second y", &second.read("y")?, &ramp(-6, 3))
}
