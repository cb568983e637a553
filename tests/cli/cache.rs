//! The cache folder: kernels within their bound, and the usual tuning file.

use std::fs::File;
use std::time::{Duration, SystemTime};

use crate::{Folder, finish};

const RUN: &str = "run accumulate.json --data in.safetensors --var n=1 --device cc";

#[test]
fn the_kernels_that_were_used_longest_ago_make_room() {
    let folder = Folder::new();
    let age = |name: &str, hours: u64| {
        let time = SystemTime::now() - Duration::from_secs(3600 * hours);
        File::open(folder.path(&format!("cache/kernels/{name}"))).unwrap().set_modified(time).unwrap();
    };
    let run = |line: &str| finish(folder.command(line).env("UOPC_CACHE_MIB", "1")).succeeds();
    run(RUN);
    let used = folder.list("cache/kernels");
    used.iter().for_each(|name| age(name, 100));
    // As an earlier release left it: full, and with no tally.
    std::fs::remove_file(folder.path("cache/kernels.tally")).unwrap();
    let filler = |hours: u64| format!("{hours:040x}");
    for hours in 1..=20 {
        folder.write(&format!("cache/kernels/{}", filler(hours)), vec![0; 100 << 10]);
        age(&filler(hours), hours);
    }
    run(RUN);
    let compile_another = |seed: usize| {
        let body = format!("{{ for i in 4 {{ y[i] = cast<i32>(i) * {} }} }}", seed + 2);
        folder.write("other.uop", format!("output y: i32[4]\nkernel k(y: i32[4]) {body}\nk(y)"));
        run("run other.uop --device cc");
    };
    compile_another(0);
    let kept = folder.list("cache/kernels");
    assert!(used.iter().chain([&filler(1)]).all(|name| kept.contains(name)) && !kept.contains(&filler(9)), "{kept:?}");

    let size = |name: &String| folder.read(&format!("cache/kernels/{name}")).len().next_multiple_of(4096);
    for seed in 1..70 {
        compile_another(seed);
        let kept = folder.list("cache/kernels");
        assert!(kept.iter().map(size).sum::<usize>() <= 1 << 20);
        if !kept.contains(&filler(6)) {
            return;
        }
    }
    panic!("the cache was never trimmed again");
}

#[test]
fn clearing_removes_kernels_and_nothing_else() {
    let folder = Folder::new();
    assert!(folder.uopc("cache clear").succeeds().ends_with("kernels  0, 0 B of 256.00 MiB\n"));
    folder.uopc(RUN).succeeds();
    let count = folder.list("cache/kernels").len();
    folder.write("cache/schedules.tuning", "tuning 1\n");
    folder.write("cache/kernels/mine.cu", "");
    let shown = folder.uopc("cache").succeeds();
    assert!(
        count > 0 && shown.contains(&format!("kernels  {count}, ")) && shown.contains("schedules.tuning"),
        "{shown}"
    );
    assert!(folder.uopc("cache clear").succeeds().contains("kernels  0, "));
    assert_eq!(folder.list("cache/kernels"), ["mine.cu"]);
    assert_eq!(folder.read("cache/schedules.tuning"), b"tuning 1\n");
    finish(folder.command(RUN).env("UOPC_CACHE_MIB", "1G")).fails(1, r#"UOPC_CACHE_MIB is "1G""#);
}

#[test]
fn a_tuning_file_may_be_empty_but_one_that_is_named_must_exist() {
    let folder = Folder::new();
    folder.write("cache/schedules.tuning", "");
    folder.uopc("check accumulate.json --against interp").succeeds();
    let named = |line: &str| finish(folder.command(line).env("UOPC_TUNING", "my.tuning"));
    named(RUN).fails(1, "UOPC_TUNING: my.tuning: No such file");
    named(&format!("{RUN} --no-tuning")).succeeds();
    named("tune accumulate.json --budget 0").succeeds();
    named(RUN).succeeds();
}
