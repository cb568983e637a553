//! Looks for cliffs: times programs that nobody has tuned for, and ranks them by their time over their roofline bound.
//!
//!     cargo bench --bench cliffs -- [--device D] [--seeds FIRST..END] [--scale N] [--captures FOLDER] [--keep FOLDER] [--against D]
//!
//! The seeds draw programs through the builder, `--scale` times as large for a GPU. `draw_captures.py` fills a folder with captures. `--keep` writes the text
//! of each program that is listed, and `--against` compares every result with another device's.

mod layers;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use uopc::frontend::{Capture, Inputs, Interface, compare};
use uopc::uop::{Program, Role, Scalar};
use uopc::{Device, Peaks};

/// Programs that take less time than this are mostly launches.
const SHORT: Duration = Duration::from_micros(100);
/// A cliff takes more than this many times its bound.
const CLIFF: f64 = 10.0;
const LISTED: usize = 40;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

struct Draw {
    name: String,
    program: Program,
    /// The arithmetic of its products, as its layers define them.
    operations: u64,
}

impl Draw {
    /// The time for its operations, or for moving each of its own buffers once.
    fn bound(&self, peaks: &Peaks) -> Duration {
        let graph = self.program.graph();
        let own =
            || self.program.buffers().filter(|&id| graph.buffer_decl(id).is_some_and(|decl| decl.role != Role::Temp));
        let has_halves = own().any(|id| matches!(graph.dtype(id).scalar(), Scalar::F16 | Scalar::BF16));
        peaks.bound(own().map(|id| graph.size(id) * graph.dtype(id).bytes() as u64).sum(), self.operations, has_halves)
    }

    fn time(&self, device: &Device) -> uopc::Result<Duration> {
        let mut instance = device.compile(&self.program)?.instantiate()?;
        Inputs::default().with_random(0).bind(&Interface::of(&self.program), &mut instance)?;
        let (start, mut least) = (Instant::now(), Duration::MAX);
        for _ in (0..20).take_while(|&run| run < 2 || start.elapsed() < Duration::from_millis(40)) {
            let before = Instant::now();
            instance.run()?;
            least = least.min(before.elapsed());
        }
        Ok(least)
    }
}

fn captures(folder: &Path) -> Outcome<Vec<Draw>> {
    let list = std::fs::read_to_string(folder.join("draws.txt"))?;
    let draw = |line: &str| {
        let [file, operations, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { return Err(line.into()) };
        let program = Capture::load_any(folder.join(file))?.program().clone();
        Ok(Draw { name: format!("{file} {name}"), program, operations: operations.parse()? })
    };
    list.lines().map(draw).collect()
}

fn main() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let option = |name: &str| arguments.iter().skip_while(|&word| word != name).nth(1).map(String::as_str);
    let device = Device::open(option("--device").unwrap_or("cpu"))?;
    let (first, end) = option("--seeds").unwrap_or("0..300").split_once("..").ok_or("--seeds takes FIRST..END")?;
    let scale = option("--scale").unwrap_or("1").parse::<std::num::NonZeroU64>()?.get();
    let mut draws =
        (first.parse()?..end.parse()?).map(|seed| layers::draw(seed, scale)).collect::<uopc::Result<Vec<_>>>()?;
    draws.extend(option("--captures").map_or(Ok(Vec::new()), |folder| captures(folder.as_ref()))?);

    let (peaks, mut ranked) = (Peaks::measure(&device)?, Vec::new());
    let reference = option("--against").map(Device::open).transpose()?;
    for draw @ Draw { name, program, .. } in &draws {
        if let Some(reference) = &reference {
            let (tested, inputs) = (device.compile(program)?, Inputs::default().with_random(0));
            let results = compare(program, &tested, &reference.compile(program)?, &inputs)?;
            results
                .iter()
                .flat_map(|result| &result.differences)
                .for_each(|difference| println!("{name}: {difference}"));
        }
        let time = draw.time(&device).map_err(|error| format!("{}: {error}", draw.name))?;
        ranked.extend((time > SHORT).then(|| (time.as_secs_f64() / draw.bound(&peaks).as_secs_f64(), time, draw)));
    }
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (ratio, time, draw) in ranked.iter().take(LISTED) {
        println!("{ratio:7.1}x {:9.0} µs  {}", time.as_secs_f64() * 1e6, draw.name);
        if let Some((folder, stem)) = option("--keep").zip(draw.name.split(['.', ' ']).next()) {
            std::fs::write(PathBuf::from(folder).join(format!("{stem}.uop")), draw.program.to_string())?;
        }
    }
    let cliffs = ranked.iter().filter(|entry| entry.0 > CLIFF).count();
    println!(
        "{} draws, {} over {SHORT:?}, {cliffs} of those over {CLIFF} times their bound",
        draws.len(),
        ranked.len()
    );
    println!("peaks: {:.0} GB/s, {:.0} GFLOP/s", peaks.bytes / 1e9, peaks.operations / 1e9);
    Ok(())
}
