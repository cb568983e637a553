//! Why each kernel of a program is as fast as it is.

use std::fmt;
use std::time::{Duration, Instant};

use crate::error::{Result, bail};
use crate::frontend::{Inputs, Interface};
use crate::lower::{self, Estimate, Options, Scheduled, Target};
use crate::uop::Program;
use crate::{CompileOptions, Device, Instance};

/// The most that a device has been seen to do in a second.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Peaks {
    /// Bytes read and written by a copy that no cache holds.
    pub bytes: f64,
    /// Operations of a large product of `f32`.
    pub operations: f64,
    /// The same for `f16`, where there are tensor cores.
    pub matrix_operations: f64,
}

/// Runs an instance for a fraction of a second, and at least twice.
fn repeat(instance: &mut Instance, mut after: impl FnMut(&mut Instance, Duration) -> Result<()>) -> Result<()> {
    let start = Instant::now();
    for run in (0..200).take_while(|&run| run < 2 || start.elapsed() < Duration::from_millis(300)) {
        let before = Instant::now();
        instance.run().and_then(|()| if run > 0 { after(instance, before.elapsed()) } else { Ok(()) })?;
    }
    Ok(())
}

impl Peaks {
    /// Times a copy and products on the device.
    pub fn measure(device: &Device) -> Result<Self> {
        let rate = |text: String, amount: u64| {
            let program = Program::parse("peak.uop", &text)?;
            let (mut instance, mut least) = (device.compile(&program)?.instantiate()?, Duration::MAX);
            Inputs::default().with_random(0).bind(&Interface::of(&program), &mut instance)?;
            repeat(&mut instance, |_, time| {
                least = least.min(time);
                Ok(())
            })?;
            Result::Ok(amount as f64 / least.as_secs_f64())
        };
        let Some(target) = device.target() else { bail!(Unsupported, "device {} lowers nothing", device.name()) };
        let (size, n) = if target.work_group_items() > 1 { (1u64 << 26, 4096u64) } else { (1 << 24, 768) };
        let copy = format!(
            "input x: f32[{size}]; output y: f32[{size}]
             kernel moved(y: f32[{size}], x: f32[{size}]) {{ for i in {size} {{ y[i] = x[i] }} }}
             moved(y, x)"
        );
        let product = |dtype: &str| {
            let all = format!("{dtype}[{n}, {n}]");
            let text = format!(
                "input a: {all}; weight b: {all}; output c: {all}
                 kernel product(c: {all}, a: {all}, b: {all}) {{
                   k = range({n})
                   for i in {n}, j in {n} {{
                     c[i * {n} + j] = cast<{dtype}>(reduce<add>(cast<f32>(a[i * {n} + k]) * cast<f32>(b[j * {n} + k]), k))
                   }}
                 }}
                 product(c, a, b)"
            );
            rate(text, 2 * n * n * n)
        };
        let operations = product("f32")?;
        let matrix_operations = if target.matrix_unit().is_some() { product("f16")? } else { operations };
        Ok(Self { bytes: rate(copy, 8 * size)?, operations, matrix_operations })
    }

    /// The least time for some bytes and operations, by the roofline model.
    pub fn bound(&self, bytes: u64, operations: u64, uses_matrix_unit: bool) -> Duration {
        let rate = if uses_matrix_unit { self.matrix_operations } else { self.operations };
        Duration::from_secs_f64((bytes as f64 / self.bytes).max(operations as f64 / rate))
    }
}

/// A program's kernels, each with what it is made of, its schedule and its costs. It prints as `uopc explain` does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// Each with its least time for all its calls, once that is measured. The slowest then come first.
    pub kernels: Vec<(Scheduled, Option<Duration>)>,
    /// Present once the kernels are measured.
    pub peaks: Option<Peaks>,
}

impl Explanation {
    /// What can be said without a device.
    pub fn new(program: &Program, target: &Target, options: &Options) -> Result<Self> {
        Ok(Self {
            kernels: lower::schedules(program, target, options)?.into_iter().map(|kernel| (kernel, None)).collect(),
            peaks: None,
        })
    }

    /// Also times each kernel, and the device's peaks.
    pub fn measured(program: &Program, device: &Device, options: &CompileOptions, inputs: &Inputs) -> Result<Self> {
        let Some(target) = device.target() else { bail!(Unsupported, "device {} lowers nothing", device.name()) };
        let mut kernels = Self::new(program, target, &options.lower)?.kernels;
        let mut instance =
            device.compile_with(program, &CompileOptions { profile: true, ..options.clone() })?.instantiate()?;
        inputs.bind(&Interface::of(program), &mut instance)?;
        repeat(&mut instance, |instance, _| {
            let profile = instance.profile()?;
            for (kernel, least) in &mut kernels {
                let time = kernel.time_in(profile.launches());
                *least = Some(least.map_or(time, |least| least.min(time)));
            }
            Ok(())
        })?;
        kernels.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
        Ok(Self { kernels, peaks: Some(Peaks::measure(device)?) })
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Peaks { bytes, operations, matrix_operations }) = self.peaks {
            write!(f, "peaks: {:.0} GB/s, {:.0} GFLOP/s", bytes / 1e9, operations / 1e9)?;
            if matrix_operations != operations {
                write!(f, ", {:.0} GFLOP/s on tensor cores", matrix_operations / 1e9)?;
            }
            writeln!(f, "\n")?;
        }
        for (Scheduled { name, schedule, refusals, parts, calls, estimate, .. }, time) in &self.kernels {
            let Estimate { bytes, operations, uses_matrix_unit, share } = *estimate;
            writeln!(f, "{name}, {calls} call{}", if *calls == 1 { "" } else { "s" })?;
            writeln!(
                f,
                "  made of    {}",
                parts.iter().map(|part| format!("{part:?}")).collect::<Vec<_>>().join(", ")
            )?;
            writeln!(
                f,
                "  schedule   {}",
                if schedule.steps().is_empty() { "as written".into() } else { schedule.to_string() }
            )?;
            refusals.iter().try_for_each(|refusal| writeln!(f, "  refused    {refusal}"))?;
            writeln!(f, "  each call  {bytes} bytes, {operations} operations")?;
            writeln!(f, "  estimated  {:.0}% of the peak", 100.0 * share)?;
            match self.peaks.zip(*time) {
                Some((_, Duration::ZERO)) => writeln!(f, "  measured   not in a replay")?,
                Some((peaks, time)) => {
                    let bound = peaks.bound(bytes, operations, uses_matrix_unit).as_secs_f64() * *calls as f64;
                    let seconds = time.as_secs_f64();
                    writeln!(
                        f,
                        "  measured   {:.0}% of the peak, {:.1} µs in all",
                        100.0 * bound / seconds,
                        1e6 * seconds
                    )?
                }
                None => {}
            }
        }
        Ok(())
    }
}
