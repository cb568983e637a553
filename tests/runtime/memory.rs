//! The memory plan, the allocator and files.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;

use uopc::uop::DType;
use uopc::{Device, ErrorKind};

use crate::common::{STEP, chain, fails, instance, options, program};
use crate::simulated::{self, CAPACITY};
use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    tests![
        temporaries_share_an_arena,
        no_arena_passes_the_largest_allocation,
        freed_memory_is_used_again_and_cleared,
        the_cache_is_given_back_when_memory_runs_out,
        memory_that_cannot_be_had_is_an_error,
        a_file_loads_in_pieces_from_any_offset,
        a_mapped_file_is_copied_from_and_never_written,
    ]
}

fn temporaries_share_an_arena() {
    let encoding = simulated::registry().0.encode(&program(&chain(100)), "sim", &options(|_| {})).unwrap();
    assert!(encoding.replay.command_buffer().to_string().contains("arena \"arena on sim\": 128 bytes"));
}

fn no_arena_passes_the_largest_allocation() {
    let mut model = simulated::registry().0.describe("sim").unwrap().queues;
    model.largest_allocation = 100;
    let encoding = uopc::encode::encode(&program(&chain(100)), "sim", &|_| Ok(model.clone()), &Default::default());
    let listing = encoding.unwrap().replay.command_buffer().to_string();
    let arenas: Vec<&str> = listing.lines().filter(|line| line.contains("arena \"")).collect();
    assert!(arenas.len() == 2 && arenas.iter().all(|line| line.contains(": 64 bytes")), "{arenas:?}");
}

fn freed_memory_is_used_again_and_cleared() {
    let (registry, panel) = simulated::registry();
    let device = registry.open("sim").unwrap();
    for size in 990..1000 {
        let buffer = device.allocate(DType::I32, size).unwrap();
        assert_eq!(buffer.read::<i32>().unwrap(), vec![0; size as usize]);
        buffer.write(&vec![7; size as usize]).unwrap();
    }
    assert!(panel.allocations.load(SeqCst) <= 2);
    device.release_cached_memory();
    assert_eq!(panel.bytes_in_use.load(SeqCst), 0);
}

fn the_cache_is_given_back_when_memory_runs_out() {
    let (registry, panel) = simulated::registry();
    let device = registry.open("sim").unwrap();
    drop(device.allocate(DType::U8, CAPACITY as u64 / 2).unwrap());
    assert_eq!(panel.bytes_in_use.load(SeqCst), CAPACITY / 2);
    let large = device.allocate(DType::U8, CAPACITY as u64 * 3 / 4).unwrap();
    assert_eq!(device.allocate(DType::U8, CAPACITY as u64 / 2).unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop(large);
    instance(&device, STEP);
}

fn memory_that_cannot_be_had_is_an_error() {
    let compiled = Device::open("cpu").unwrap().compile(&program("output y: f64[281474976710656]")).unwrap();
    fails(compiled.instantiate(), r#"output "y": out of memory: cannot allocate 2251799813685248 bytes"#);
}

fn file_of(bytes: &[u8]) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn a_file_loads_in_pieces_from_any_offset() {
    let bytes: Vec<u8> = (0..13_000_003u32).map(|at| (at.wrapping_mul(2654435761) >> 24) as u8).collect();
    let (file, (registry, panel)) = (file_of(&bytes), simulated::registry());
    for name in ["sim", "cpu"] {
        let whole = registry.open(name).unwrap().allocate(DType::U8, 13_000_000).unwrap();
        let part = whole.view(5, 12_999_990).unwrap();
        part.load(file.as_file(), 13).unwrap();
        assert!(whole.read_bytes().unwrap() == [&[0; 5], &bytes[13..], &[0; 5]].concat());
        fails(part.load(file.as_file(), 14), "cannot read");
    }
    assert_eq!(panel.largest_write.load(SeqCst), 4 << 20);
}

fn a_mapped_file_is_copied_from_and_never_written() {
    let file = file_of(&[9, 1, 0, 0, 0, 2, 0, 0, 0]);
    let (registry, _) = simulated::registry();
    let disk = registry.open("disk").unwrap();
    let mapped = disk.map(file.path()).unwrap().view(1, 8).unwrap().bitcast(DType::I32).unwrap();
    for name in ["sim", "cpu"] {
        let mut instance =
            instance(&registry.open(name).unwrap(), "input x: i32[2] on \"disk\"\noutput y: i32[2]\ncopy(y, x)");
        instance.bind("x", &mapped).unwrap();
        instance.run().unwrap();
        assert_eq!(instance.read::<i32>("y").unwrap(), [1, 2]);
    }
    let cpu = registry.open("cpu").unwrap();
    fails(mapped.write(&[0, 0]), "read-only");
    fails(instance(&cpu, "output y: i32[2]").bind("y", &mapped), "read-only");
    fails(cpu.compile(&program("input x: i32[2]\noutput y: i32[2] on \"disk\"\ncopy(y, x)")), "disk is read-only");
    fails(disk.compile(&program(STEP)), "disk is read-only");
    fails(disk.map("/no/such/file"), "cannot map /no/such/file");
}
