//! Several queues and devices, replays in flight, time-outs and profiles.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use uopc::encode::QueueModel;
use uopc::exec::{Backend, Description, Driver, HostQueue, Kernel, Queue, QueueRequest};
use uopc::lower::Options;
use uopc::rewrite::PatternMatcher;
use uopc::uop::{DType, Graph, Id, Program};
use uopc::{Device, ErrorKind, Registry, Result};

use crate::common::{STEP, chain, fails, instance, instance_with, options, program};
use crate::counting::allocations_in;
use crate::random::Case;
use crate::simulated;
use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    tests![
        random_programs_give_what_running_them_in_order_gives,
        a_timeline_passes_32_bits,
        a_time_out_names_the_queue_and_the_command,
        a_time_out_blames_the_queue_that_holds_the_host_up,
        a_full_ring_times_out,
        all_may_be_dropped_while_work_is_in_flight,
        one_instance_feeds_another_without_a_wait,
        a_replay_allocates_nothing,
        calls_run_as_early_and_as_seldom_as_they_can,
        a_failed_call_is_named_and_ends_the_instance,
        a_command_with_no_rule_is_named,
        a_profile_has_a_track_for_each_queue,
        commands_round_trip_as_text,
    ]
}

fn random_programs_give_what_running_them_in_order_gives() {
    let mixes: [&[&str]; 6] = [
        &["cpu"],
        &["sim"],
        &["sim:tasks"],
        &["sim:1", "interp", "sim:2"],
        &["sim:peer1", "sim:peer2", "sim:peer tasks"],
        &["interp", "sim:tasks", "sim:peer1", "sim:peer2"],
    ];
    let (registry, _) = simulated::registry();
    for devices in mixes {
        for seed in 0..if devices == ["cpu"] { 5 } else { 30 } {
            Case::new(seed, devices, 10 + 4 * seed as usize)
                .check(&registry, &options(|options| options.signal_each = seed % 5 == 4));
        }
    }
}

fn a_timeline_passes_32_bits() {
    let options = options(|options| options.timeline_start = (1 << 32) - 3);
    Case::new(7, &["sim:peer1", "sim:peer2", "interp"], 40).check(&simulated::registry().0, &options);
}

fn a_time_out_names_the_queue_and_the_command() {
    for (signal_each, place) in
        [(false, "between command 1 (exec next) and command 2 (exec gather)"), (true, "at command 1 (exec next)")]
    {
        let (registry, panel) = simulated::registry();
        let mut instance =
            instance_with(&registry.open("sim").unwrap(), STEP, |options| options.signal_each = signal_each);
        instance.write("x", &[1; 8]).unwrap();
        instance.set_timeout(Duration::from_millis(30));
        panel.paused.store(true, SeqCst);
        instance.submit().unwrap();
        assert_eq!(instance.wait().unwrap_err().kind(), ErrorKind::Timeout);
        fails(instance.read::<i32>("y"), &format!("queue sim/compute stopped {place}"));
        panel.paused.store(false, SeqCst);
        instance.set_timeout(Duration::from_secs(60));
        assert_eq!(instance.read::<i32>("y").unwrap(), [2; 8]);
    }
}

const THERE_AND_BACK: &str = r#"
    input x: i32[8]
    output y: i32[8]
    temp there: i32[8] on "sim"
    temp back: i32[8]
    kernel next(to: i32[8], from: i32[8]) { for i in 8 { to[i] = from[i] + 1 } }
    copy(there, x)
    copy(back, there)
    next(y, back)
"#;

fn a_time_out_blames_the_queue_that_holds_the_host_up() {
    let (registry, panel) = simulated::registry();
    let mut instance = instance(&registry.open("interp").unwrap(), THERE_AND_BACK);
    instance.write("x", &[1; 8]).unwrap();
    instance.set_timeout(Duration::from_millis(30));
    panel.paused.store(true, SeqCst);
    fails(instance.run(), "queue sim/copy stopped between command 1 (copy_in there) and command 3 (copy_out back)");
    panel.paused.store(false, SeqCst);
}

fn a_full_ring_times_out() {
    let (registry, panel) = simulated::registry();
    let mut instance = instance(&registry.open("sim").unwrap(), STEP);
    instance.write("x", &[1; 8]).unwrap();
    instance.set_timeout(Duration::from_millis(30));
    panel.paused.store(true, SeqCst);
    (0..2).for_each(|_| instance.submit().unwrap());
    fails(instance.submit(), "timed out after 30ms");
    panel.paused.store(false, SeqCst);
}

fn all_may_be_dropped_while_work_is_in_flight() {
    let (registry, panel) = simulated::registry();
    let device = registry.open("sim").unwrap();
    let mut instance = instance(&device, STEP);
    panel.paused.store(true, SeqCst);
    for value in [1, 20] {
        let input = device.allocate(DType::I32, 8).unwrap();
        input.write(&[value; 8]).unwrap();
        instance.bind("x", &input).unwrap();
        instance.submit().unwrap();
    }
    // This would get the memory of the first input, if that had been given back.
    device.allocate(DType::I32, 8).unwrap().write(&[300; 8]).unwrap();
    let total = instance.buffer("total").unwrap();
    let dropping = std::thread::spawn(move || drop((instance, device, registry)));
    panel.paused.store(false, SeqCst);
    dropping.join().unwrap();
    assert_eq!(total.read::<i32>().unwrap(), [21; 8]);
    drop(total);
    assert_eq!(panel.bytes_in_use.load(SeqCst), 0);
}

fn one_instance_feeds_another_without_a_wait() {
    for name in ["sim", "cpu"] {
        let device = simulated::registry().0.open(name).unwrap();
        let (mut first, mut second) = (instance(&device, STEP), instance(&device, STEP));
        first.write("x", &[0; 8]).unwrap();
        second.bind("x", &first.buffer("y").unwrap()).unwrap();
        first.bind("x", &second.buffer("y").unwrap()).unwrap();
        for _ in 0..100 {
            first.submit().unwrap();
            second.submit().unwrap();
        }
        assert_eq!(second.read::<i32>("y").unwrap(), [200; 8]);
    }
}

fn a_replay_allocates_nothing() {
    let device = Device::open("cpu").unwrap();
    let text = "var n in 0..=1000000\ninput x: f32[1000000]\noutput y: f32[1000000]
        kernel root(to: f32[1000000], from: f32[1000000]) { for i in n { to[i] = sqrt(from[i]) } }\nroot(y, x)";
    let mut instance = instance_with(&device, text, |options| options.threads = Some(3));
    let inputs = [0, 1].map(|_| device.allocate(DType::F32, 1_000_000).unwrap());
    let mut replay = |round: usize| {
        instance.set_var("n", 1_000_000 - round as i64).unwrap();
        instance.bind("x", &inputs[round % 2]).unwrap();
        if round.is_multiple_of(7) { instance.run() } else { instance.submit() }.unwrap();
    };
    (0..20).for_each(&mut replay);
    assert_eq!(allocations_in(|| (20..60).for_each(&mut replay)), 0);
}

/// Runs no kernels, but counts the calls that its rules make: 0 once, 1 for each `n`, 2 always, 3 for each release.
#[derive(Clone)]
struct Counter(Arc<[AtomicU64; 4]>, &'static str);

const COUNTING: &str = r#"
    rule launch:
      exec(q, _, _, _, words(n), ...) => ccall(symbol<"count">(q), q, u64(2), n,
        with(u64(0), prepare(symbol<"count">(q), q, u64(0), 0, 0),
          owned(with(symbol<"releases">(q), prepare(symbol<"count">(q), q, u64(1), 0, n)), symbol<"release">(q))))
"#;

extern "C" fn count(queue: &HostQueue<Counter>, which: usize, n: i64, _: u64) -> i32 {
    queue.state.0[which].fetch_add(1, SeqCst);
    if n == 8 { 13 } else { 0 }
}

extern "C" fn release(releases: &AtomicU64) {
    releases.fetch_add(1, SeqCst);
}

// SAFETY: the rules fit the two functions above.
unsafe impl Backend for Counter {
    fn name(&self) -> &str {
        "counter"
    }

    fn describe(&self, _: Option<&str>) -> Result<Description> {
        Ok(self.description())
    }

    fn open(&self, _: Option<&str>) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Kernel for Counter {
    fn handle(&self) -> u64 {
        0
    }
}

impl Driver for Counter {
    fn description(&self) -> Description {
        let rules = PatternMatcher::parse("counter.rules", self.1).unwrap() + HostQueue::rules().unwrap();
        Description::new("counts", None, QueueModel::on_host(rules))
    }

    fn load_unlowered(&self, _: &Graph, _: Id) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(self.clone()))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        let symbols = [
            ("count", count as *const () as u64),
            ("release", release as *const () as u64),
            ("releases", self.0[3].as_ptr() as u64),
        ];
        Ok(Arc::new(HostQueue::new(request, self.clone(), &symbols)))
    }
}

const FILL: &str = "var n in 0..=8\noutput y: i32[8]\nkernel fill(to: i32[8]) { for i in n { to[i] = 1 } }\nfill(y)";

fn counter(rules: &'static str) -> (Device, impl Fn() -> [u64; 4]) {
    let counter = Counter(Arc::default(), rules);
    (Registry::empty().register(counter.clone()).open("counter").unwrap(), move || {
        counter.0.each_ref().map(|count| count.load(SeqCst))
    })
}

fn calls_run_as_early_and_as_seldom_as_they_can() {
    let (device, counts) = counter(COUNTING);
    let mut instance = instance(&device, FILL);
    assert_eq!(counts(), [1, 0, 0, 0]);
    for n in [0, 0, 3, 3, 3, 4] {
        instance.set_var("n", n).unwrap();
        instance.bind("y", &device.allocate(DType::I32, 8).unwrap()).unwrap();
        instance.run().unwrap();
    }
    assert_eq!(counts(), [1, 3, 6, 2]);
    drop(instance);
    assert_eq!(counts(), [1, 3, 6, 3]);
}

fn a_failed_call_is_named_and_ends_the_instance() {
    let mut instance = instance(&counter(COUNTING).0, FILL);
    instance.set_var("n", 8).unwrap();
    instance.submit().unwrap();
    let cause = "queue counter/compute, command 0 (exec fill): count failed: status 13";
    fails(instance.wait(), cause);
    fails(instance.read::<i32>("y"), cause);
    instance.set_var("n", 1).unwrap();
    fails(instance.run(), cause);
}

fn a_command_with_no_rule_is_named() {
    fails(counter("").0.compile(&program(FILL)), "no queue rule rewrites `exec` on counter/compute");
    fails(
        counter("rule bytes: exec(...) => words(u32(1))").0.compile(&program(FILL)),
        "no queue rule hands these `words`",
    );
    let compiled = counter(r#"rule lost: exec(q, ...) => ccall(symbol<"lost">(q))"#).0.compile(&program(FILL)).unwrap();
    fails(compiled.instantiate(), "queue counter/compute supplies no lost");
}

fn a_profile_has_a_track_for_each_queue() {
    let device = Device::open("cpu").unwrap();
    let mut instance = instance_with(&device, &chain(3), |options| {
        (options.profile, options.lower) = (true, Options::default().with_fuse(false))
    });
    instance.write("x", &[0; 8]).unwrap();
    fails(instance.profile(), "no replay to profile");
    instance.run().unwrap();
    let profile = instance.profile().unwrap();
    assert_eq!(profile.events().len(), 3);
    assert!(profile.events().windows(2).all(|pair| pair[0].start + pair[0].duration <= pair[1].start));
    assert!(profile.events().iter().all(|event| event.bytes == 64 && event.operations > 0));
    assert!(profile.to_string().contains("GFLOP/s"));
    let trace: serde_json::Value = serde_json::from_str(&profile.chrome_trace()).unwrap();
    assert_eq!(trace["traceEvents"][0]["args"]["name"], "cpu/compute");
    assert_eq!(trace["traceEvents"][3]["tid"], trace["traceEvents"][0]["tid"]);
    let mut plain = self::instance(&device, STEP);
    plain.write("x", &[0; 8]).unwrap();
    plain.run().unwrap();
    fails(plain.profile(), "compiled without profiling");
}

fn commands_round_trip_as_text() {
    let (registry, _) = simulated::registry();
    let opencl: &[&str] = if cfg!(feature = "opencl") { &["opencl:groups", "cpu:avx2"] } else { &["cpu:avx2"] };
    for devices in [&["sim:tasks", "sim:peer1", "sim:peer2", "interp"], opencl] {
        let encoded =
            registry.encode(&program(&Case::new(3, devices, 30).text()), devices[0], &options(|_| {})).unwrap().replay;
        for stage in [encoded.queued(), encoded.rewritten()] {
            let again = Program::parse("commands.uop", &stage.to_string()).unwrap();
            assert_eq!(again.graph().fingerprint(again.root()), stage.graph().fingerprint(stage.root()));
        }
    }
}
