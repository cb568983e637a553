//! Backends that are folders.

use std::path::Path;

use super::{Folder, finish};

const SCALE: &str = "input x: f32[5]; output y: f32[5]
    kernel scale(y: f32[5], x: f32[5]) { for i in 5 { y[i] = x[i] * 3.0 } }
    scale(y, x)";

/// A byte dot product on memory, whose operands have no starts.
const QUAD: &str = r#"op quad(sum: readwrite i32, a: read u8, b: read i8) "quad r{0}, r{1}, r{2}" {
      k = range(4)
      sum[0] = sum[0] + reduce<add>(cast<i32>(a[k]) * cast<i32>(b[k]), k)
    }"#;

/// `[batch, rows, depth]` times `[batch, depth, columns]`, and then `max(.., 1)`.
pub fn product([left, right, sum]: [&str; 3], [batch, rows, columns, depth]: [u32; 4]) -> String {
    let (a, b, c) = (batch * rows * depth, batch * depth * columns, batch * rows * columns);
    format!(
        "input a: {left}[{a}]; weight b: {right}[{b}]; output c: {sum}[{c}]
         kernel product(c: {sum}[{c}], a: {left}[{a}], b: {right}[{b}]) {{
           k = range({depth})
           for n in {batch}, i in {rows}, j in {columns} {{
             term = cast<{sum}>(a[(n * {rows} + i) * {depth} + k] - 50) * cast<{sum}>(b[(n * {depth} + k) * {columns} + j] - 50)
             c[(n * {rows} + i) * {columns} + j] = max(reduce<add>(term, k), 1)
           }}
         }}
         product(c, a, b)"
    )
}

impl Folder {
    /// One with a copy of each accelerator, and `scale.uop`.
    fn with_backends() -> Self {
        let folder = Self::new();
        for (name, from) in [("npu", "examples/npu"), ("halves", "tests/cli/halves")] {
            for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join(from).read_dir().unwrap().map(Result::unwrap) {
                folder.write(&format!("{name}/{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap());
            }
        }
        folder.write("scale.uop", SCALE);
        folder
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    #[track_caller]
    fn edit(&self, name: &str, old: &str, new: &str) {
        assert!(self.text(name).contains(old), "{name} lacks {old:?}");
        self.write(name, self.text(name).replacen(old, new, 1));
    }

    /// The program's source has this text, and each device gives the evaluator's results.
    #[track_caller]
    fn runs_with(&self, program: &str, text: &str, devices: &[&str]) {
        self.write("program.uop", program);
        let source = self.uopc(&format!("lower program.uop -d {}", devices[0])).succeeds();
        assert!(source.contains(text), "no {text:?} for\n{program}\nin\n{source}");
        for device in devices {
            self.uopc(&format!("check program.uop --against interp -d {device}")).succeeds();
        }
    }
}

#[test]
fn the_npu_is_short() {
    let folder = Folder::with_backends();
    let files = folder.list("npu").into_iter().filter(|name| name != "simulator.c");
    assert!(files.map(|name| folder.text(&format!("npu/{name}")).lines().count()).sum::<usize>() <= 200);
}

#[test]
fn the_npu_conforms_on_its_simulator_and_on_the_evaluator() {
    let folder = Folder::with_backends();
    for (filter, device) in
        ["queue/", "variable/", "product/u8", "i16x3/"].map(|own| [(own, "npu --trusted"), (own, "npu")]).concat()
    {
        let report = folder.uopc(&format!("conform {filter} -d {device}")).succeeds();
        assert!(report.ends_with(" 0 failed, 0 unsupported\n"), "{report}");
    }
}

#[test]
fn products_of_any_size_run_on_the_matrix_unit() {
    let folder = Folder::with_backends();
    let sizes =
        [[1, 8, 8, 8], [1, 1, 1, 2], [1, 1, 19, 16], [1, 9, 1, 23], [1, 13, 7, 100], [3, 5, 17, 41], [1, 2, 3, 1031]];
    for (size, dtypes) in
        sizes.into_iter().zip([["u8", "i8", "i32"], ["i8", "i8", "i16"], ["i16", "u8", "i32"]].into_iter().cycle())
    {
        folder.runs_with(&product(dtypes, size), " mma ", &["npu", "npu --trusted"]);
    }
    // Counts that change between replays, a padded window, sums in several stores, and a sum that is folded again.
    for body in [
        "k = range(n); for i in n, j in 9 { c[i * 9 + j] = reduce<add>(cast<i32>(a[i * 20 + k]) * cast<i32>(a[k * 9 + j]), k) }",
        "k = range(3); l = range(5)
         for i in 30, j in 4 { c[i * 4 + j] = reduce<add>(cast<i32>(a[(i + k - 1) * 5 + l if (0 < i + k) & (i + k < 31)]) * cast<i32>(a[j * 15 + k * 5 + l]), k, l) }",
        "k = range(11); for i in 5, j in 6 { s = reduce<add>(cast<i32>(a[i * 11 + k]) * cast<i32>(a[k * 6 + j]), k); c[i * 6 + j] = s; c[100 + j * 5 + i] = -s }",
        "k = range(11); j = range(6); for i in 5 { c[i] = reduce<max>(reduce<add>(cast<i32>(a[i * 11 + k]) * cast<i32>(a[k * 6 + j]), k), j) + cast<i32>(n) }",
    ] {
        let program = format!("var n in 0..=20; input a: u8[400]; state c: i32[200]\nkernel sums(c: i32[200], a: u8[400]) {{ {body} }}\nsums(c, a)");
        folder.runs_with(&program, " mma ", &["npu", "npu --trusted"]);
    }
    let chain = "input a: u8[256]; temp t: u8[256]; output c: u8[256]
        kernel times(to: u8[256], a: u8[256], b: u8[256]) {
          k = range(16)
          for i in 16, j in 16 { to[i * 16 + j] = cast<u8>(reduce<add>(cast<i32>(a[i * 16 + k]) * cast<i32>(b[k * 16 + j]), k) >> 9) }
        }
        times(t, a, a); times(c, t, a)";
    folder.runs_with(chain, " mma ", &["npu --trusted"]);
    assert!(!folder.uopc("explain program.uop -d npu").succeeds().contains("refused"));
    folder.runs_with(&product(["i32", "i8", "i32"], [1, 9, 9, 9]), " mac ", &["npu --trusted"]);
    assert!(
        folder.uopc("explain program.uop -d npu").succeeds().contains("`mma` adds products of i16 and i16 into i32")
    );
}

#[test]
fn dma_runs_a_turn_ahead_of_the_products() {
    let folder = Folder::with_backends();
    folder.write("deep.uop", product(["u8", "i8", "i32"], [1, 8, 8, 512]));
    let source = folder.uopc("lower deep.uop -d npu").succeeds();
    let names = source.lines().filter_map(|line| line.split_whitespace().nth(1));
    let engines: Vec<&str> = names.filter(|name| ["dma", "async.start", "async.wait", "mma"].contains(name)).collect();
    assert_eq!(engines.join(" "), "dma dma async.start dma dma async.start async.wait mma async.wait mma");
    // A wait that leaves one batch too many shows on the simulator.
    folder.edit("npu/backend.toml", "50:{0c}", "50:{0c}+{0c}");
    assert!(folder.uopc("check deep.uop -d npu --trusted --against interp").fails(1, "").contains("FAIL"));
}

#[test]
fn a_second_accelerator_has_its_own_tiles_and_packets() {
    let folder = Folder::with_backends();
    for size in [[1, 4, 16, 2], [1, 5, 33, 37], [2, 9, 3, 64]] {
        let program = product(["f16", "f16", "f32"], size).replace(" - 50", "");
        folder.runs_with(&program, " tile ", &["halves"]);
        assert!(folder.uopc("lower program.uop -d halves").succeeds().contains(" fetch "));
    }
    let schedule = folder.uopc("lower scale.uop -d halves --stage schedule").succeeds();
    assert!(schedule.starts_with("# scale: split r0 2 mask; unroll r1\n"), "{schedule}");

    folder.write("fill.uop", "output y: f32[3]; kernel fill(y: f32[3]) { for i in 3 { y[i] = 1.0 } }; fill(y)");
    finish(folder.command("encode fill.uop -d halves -o out").args(["--schedule", ""])).succeeds();
    let packets: [&[u8]; 7] = [
        &[0xca, 0xfe, 1, 0, 0, 0, 0, 0],
        &[0x14, 0, 0, 0, 0, 3],
        &[0x00, 1, 0],
        &[0x12, 2, 0x3f, 0x80, 0, 0],
        &[0x30, 3, 0, 0, 9],
        &[0x62, 1, 3, 2],
        &[0x31, 3, 0, 0xff, 0xf7],
    ];
    assert_eq!(folder.read("out/0-uop_fill.bin"), packets.concat());
}

#[test]
fn a_new_backend_conforms_and_takes_dot_products() {
    let folder = Folder::with_backends();
    folder.uopc("new backend my-chip").succeeds();
    folder.uopc("new backend my-chip").fails(1, "exists, and is no empty folder");
    folder.uopc("new backend 9").fails(1, "cannot name a backend");
    for filter in ["queue/", "loops/", "f16x3/"] {
        assert!(
            folder.uopc(&format!("conform {filter} -d my-chip")).succeeds().ends_with(" 0 failed, 0 unsupported\n")
        );
    }
    assert!(folder.uopc("encode scale.uop -d my-chip").succeeds().contains("my_chip_launch"));

    let (rules, bytes) = (folder.text("my-chip/select.rules"), product(["i8", "u8", "i32"], [1, 9, 16, 22]));
    folder.write("my-chip/select.rules", rules.clone() + QUAD);
    folder.runs_with(&bytes, "quad r", &["my-chip"]);

    let dot = r#"op dot(sum: i32x4, a: u8x16, b: i8x16) -> i32x4 "r{r} = dot r{0}, r{1}, r{2}" {
          x = bitcast<i32x4>(a); y = bitcast<i32x4>(b)
          sum + ((x & 255) * (y << 24 >> 24) + (x >> 8 & 255) * (y << 16 >> 24) + (x >> 16 & 255) * (y << 8 >> 24) + (x >> 24 & 255) * (y >> 24))
        }
        rule across: n @ across(_) => by_halves(n)"#;
    let vectors = "[spellings]\nsplat = \"r{r} = splat r{0}\"\niota = \"r{r} = iota\"\nconcat = \"r{r} = join {operands}\"\n\
                   pick = \"r{r} = pick r{0}, {lanes}\"\nthread = \"r{r} = core\"";
    folder.write("my-chip/select.rules", rules + dot);
    folder.edit("my-chip/backend.toml", "[target]", "[target]\nvector_bytes = 16");
    folder.edit("my-chip/backend.toml", "[spellings]", vectors);
    folder.runs_with(&bytes, "= dot r", &["my-chip"]);
    folder.runs_with(&SCALE.replace('5', "99999"), "= core", &["my-chip"]);
    // With one sign wrong, its meaning is no dot product.
    folder.edit("my-chip/select.rules", "(x >> 24 & 255)", "(x >> 24)");
    folder.write("bytes.uop", bytes);
    assert!(!folder.uopc("lower bytes.uop -d my-chip").succeeds().contains("= dot r"));
}

#[test]
fn a_library_is_loaded_only_when_it_is_trusted() {
    let folder = Folder::with_backends();
    folder.uopc("build scale.uop -d npu -o scale.saved").succeeds();
    folder.save("x.safetensors", &[("x", &[1.0, 2.0, 3.0, 4.0, 5.0])]);
    let saved = "run scale.saved --data x.safetensors --trusted -d npu";
    assert_eq!(folder.uopc(saved).succeeds(), "y: f32[5] = [3.0, 6.0, 9.0, 12.0, 15.0]\n");
    folder.uopc(&format!("{saved}:interp")).fails(1, "not on the evaluator");

    let check = "check scale.uop --against interp -d npu";
    folder.edit("npu/backend.toml", "mul = \"6:20", "mul = \"6:63");
    folder.uopc(&format!("{check} --trusted")).fails(1, "npu_run failed: a packet is malformed");
    folder.edit("npu/backend.toml", "simulator.c", "absent.so");
    folder.uopc(check).fails(0, "npu runs on the evaluator; with --trusted it runs on absent.so");
    folder.uopc(&format!("{check}:interp --trusted")).succeeds();
    folder.uopc(&format!("{check} --trusted")).fails(1, "cannot open absent.so");
}

#[test]
fn a_library_can_have_memory_of_its_own() {
    let folder = Folder::with_backends();
    let functions = "int get(uint64_t bytes, uint64_t *at) { return !(*at = (uintptr_t)malloc(bytes)) * NO_MEMORY; }
        void give(uint64_t at) { free((void *)at); }
        int move(void *to, const void *from, uint64_t bytes) { memcpy(to, from, bytes); return OK; }";
    folder.write("npu/simulator.c", folder.text("npu/simulator.c") + functions);
    let names = "memory = { allocate = \"get\", free = \"give\", write = \"move\", read = \"move\" }";
    folder.write("npu/backend.toml", folder.text("npu/backend.toml") + names);
    assert!(folder.uopc("conform queue/ -d npu --trusted").succeeds().contains("no queue rule rewrites `copy_in`"));
    let copies = "transfer(_, to, from, bytes) || copy_in(_, to, from, bytes) || copy_out(_, to, from, bytes)";
    folder.edit("npu/queue.rules", "transfer(_, to, from, bytes)", copies);
    assert!(folder.uopc("conform queue/ -d npu --trusted").succeeds().ends_with(" 0 failed, 0 unsupported\n"));
}

#[test]
fn faults_in_a_folder_are_named() {
    for (file, old, new, cause) in [
        (
            "backend.toml",
            "version = 1",
            "version = 2\nnovel = 1",
            "backend.toml:2:11: this release reads backends of version 1",
        ),
        ("backend.toml", "registers =", "register =", "backend.toml:8:1: unknown field `register`"),
        ("backend.toml", "name = \"npu\"", "name = \"a:b\"", "a name is a letter"),
        ("backend.toml", "fma = [", "fmadd = [", "`fmadd` is no op"),
        ("backend.toml", "queue = [", "guard = [", "stage guard takes no rules"),
        ("backend.toml", "\"queue.rules\"", "\"../scale.uop\"", "lie inside its folder"),
        ("backend.toml", "\"queue.rules\"", "\"absent.rules\"", "absent.rules"),
        ("backend.toml", "f32 = 9", "f33 = 9", "f33"),
        ("backend.toml", "f32 = 9\n", "", "op `const`: `[types]` has no f32"),
        ("backend.toml", "f32 = 9", "f32 = 16", "op `const`: 16 does not fit 4 bits"),
        ("backend.toml", "mul = ", "# mul = ", "no rule selects `mul` on f32"),
        ("backend.toml", "mul = ", "times = ", "`times` is no op or step"),
        ("backend.toml", "10:{1} 10:{3} 10:0", "10:{1} 20:0", "the spelling of `gated_store`: it leaves out `{3}`"),
        ("backend.toml", "6:0 58:0", "6:0 57:0", "63 bits, which are not whole bytes"),
        ("backend.toml", "@again{label}", "@agian{label}", "op `end`: `@agian"),
        ("backend.toml", "registers = 1024", "registers = 2", "registers, and npu has 2"),
        (
            "backend.toml",
            "[types]",
            "[[schedule]]\nfor = \"map\"\nsteps = \"unroll {last}\"\n[types]",
            "`{last}` is no axis",
        ),
        ("select.rules", "10:{2} 10:0", "10:{3} 10:0", "op `mac`, which rule mac gives: `{3}` stands for nothing"),
        (
            "select.rules",
            "4:{0t} 10:{r}",
            "4:{0t} 10:0",
            "op `mac`, which rule mac gives: its spelling leaves out its result",
        ),
        ("units.rules", "sums: readwrite", "sums: read", "the meaning writes `sums`, so declare it `readwrite`"),
        ("units.rules", "sums: readwrite", "sums: write", "the meaning reads `sums`"),
        ("backend.toml", "\"async.wait\"", "# ", "`async.start` and `async.wait` need each other"),
        ("units.rules", "10:{4}\" {\n  k", "10:{r}\" {\n  k", "op `mma`: `{r}` stands for nothing"),
    ] {
        let folder = Folder::with_backends();
        folder.edit(&format!("npu/{file}"), old, new);
        folder.uopc("lower scale.uop -d npu").fails(1, cause);
    }
    let folder = Folder::with_backends();
    folder.uopc("lower scale.uop -d ./absent").fails(1, "it has no backend.toml");
    let clean = folder.uopc("lower scale.uop -d npu").succeeds();
    for file in ["backend.toml", "units.rules", "select.rules"].map(|file| format!("npu/{file}")) {
        folder.write(&file, format!("\u{feff}{}", folder.text(&file).replace('\n', "\r\n")));
    }
    assert_eq!(folder.uopc("lower scale.uop -d npu").succeeds(), clean);
}

#[test]
fn a_unit_that_schedules_cannot_use_is_named() {
    for (old, new, op) in [("sums[i * 8 + j] + reduce", "reduce", "mma"), ("from[start + i]", "from[start]", "dma")] {
        let folder = Folder::with_backends();
        folder.edit("npu/units.rules", old, new);
        folder.uopc("lower scale.uop -d npu").fails(0, &format!("op `{op}` is never used"));
    }
}

#[test]
fn schedules_leave_room_to_align_their_locals() {
    for (bytes, alignment, unit) in [(8192, 1024, true), (1024, 512, false)] {
        let folder = Folder::with_backends();
        folder.edit(
            "npu/backend.toml",
            "local_bytes = 65536",
            &format!("local_bytes = {bytes}\nlocal_alignment = {alignment}"),
        );
        folder.write("long.uop", product(["i16", "i16", "i32"], [1, 5, 3, 208]));
        assert_eq!(folder.uopc("lower long.uop -d npu").succeeds().contains("mma"), unit);
    }
}

#[test]
fn a_product_that_misses_the_unit_is_far_from_the_peak() {
    let folder = Folder::with_backends();
    let shares = [["i16", "i16", "i32"], ["f32"; 3]].map(|dtypes| {
        folder.write("square.uop", product(dtypes, [1, 256, 256, 256]));
        let text = folder.uopc("explain square.uop -d npu").succeeds();
        text.split("estimated").nth(1).unwrap().split('%').next().unwrap().trim().parse::<u32>().unwrap()
    });
    assert!(shares[0] > 4 * shares[1].max(1), "{shares:?}");
}

#[test]
fn the_tools_see_a_folders_rules() {
    let folder = Folder::with_backends();
    folder.write("bytes.uop", product(["u8", "i8", "i32"], [1, 9, 9, 32]));
    assert!(folder.uopc("explain bytes.uop -d npu").succeeds().contains(" mma 2"));
    assert!(folder.uopc("encode bytes.uop -d npu --trace").succeeds().contains("npu/queue.rules"));
    folder.uopc("viz bytes.uop -d npu -o page.html").succeeds();
    for part in ["(commands of npu)", "\"rule\":\"ring\"", "\"rule\":\"mac\"", "\"stage\":\"rewritten\""] {
        assert!(folder.text("page.html").contains(part), "{part}");
    }
    folder.uopc("prove -d npu --only left").succeeds();
    folder.edit("npu/select.rules", "rule remainder:  cmod(a, b)  =>  a -", "rule remainder:  cmod(a, b)  =>  a +");
    assert!(folder.uopc("prove -d npu --only remainder").fails(1, "").contains("refuted"));

    folder.write("own.rules", "rule own: a * b + c => mac(b, a, c) if a: int");
    folder.uopc("prove own.rules -d npu --only own").succeeds();
    let trace = folder.uopc("lower bytes.uop -d npu --rules select=own.rules --trusted --trace").succeeds();
    assert!(trace.contains("own.rules:1"), "{trace}");
}

#[test]
#[cfg(feature = "testing")]
fn a_snapshot_names_a_folder_and_any_stage_of_encoding() {
    let folder = Folder::with_backends();
    folder.write("cases/quiet.rules", "rule quiet: signal(_, value) => words(u64(7777), value)");
    for (name, header) in [
        ("source", "# run: source\n# schedule: unroll r0"),
        ("queued", "# run: stage queued"),
        ("rewritten", "# run: stage rewritten\n# rules: queue=quiet.rules"),
    ] {
        folder.write(&format!("cases/{name}.uop"), format!("{header}\n# device: ../npu\n{SCALE}"));
    }
    folder.uopc("snapshot cases --bless").succeeds();
    assert_eq!(folder.text("cases/source.snap").matches(" store ").count(), 5);
    assert!(folder.text("cases/queued.snap").contains("npu/compute"));
    assert!(folder.text("cases/rewritten.snap").contains("7777"));
    folder.write("cases/queued.snap", format!("\u{feff}{}", folder.text("cases/queued.snap").replace('\n', "\r\n")));
    folder.uopc("snapshot cases").succeeds();
    folder.edit("npu/backend.toml", "mul = \"6:20", "mul = \"6:63");
    assert!(folder.uopc("snapshot cases").fails(1, "").contains("FAILED  cases/source.uop"));
}
