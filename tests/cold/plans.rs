//! Page plans, by the bytes and requests that reach the simulated device.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use slowdisk::{DEFAULT_READ_AHEAD_KIB, Disk, FileSystem, Model, Traffic, make_image};

use crate::Scratch;

const PAGE: u64 = 4096;
/// What `app touch` reads of the table and of the data file.
const PAGES: u64 = 64 + 8;
/// The program, the library's own code and tables, and the file system's inodes and directories.
const OTHER_PAGES: u64 = 48;

/// A program on a disk of its own at `mnt`. It names the loader's copy as its interpreter, so it
/// starts as on an enabled system.
struct Device {
    scratch: Scratch,
    system: FileSystem,
}

impl Device {
    fn new(system: FileSystem) -> Device {
        let scratch = Scratch::new();
        scratch.write("app.c", include_str!("app.c"));
        scratch.write("under.c", include_str!("under.c"));
        scratch.write(
            "table.c",
            r#"asm(".section .rodata; .balign 4096; bytes: .incbin \"noise\"; .text");
            __attribute__((visibility("hidden"))) extern const char bytes[];
            const char *table(void) { return bytes; }"#,
        );
        let mut noise = vec![0; 8 << 20];
        TestRng::deterministic_rng(RngAlgorithm::XorShift).fill_bytes(&mut noise);
        scratch.write("noise", noise);
        scratch.run(
            r#"loader=/lib64/ld-linux-x86-64.so.2
            mkdir -p tree mnt root/lib64
            cp --parents $(realpath $loader) $(dirname $(realpath $loader))/lib[cm].so.6 root
            ln -s $(realpath $loader) root$loader
            forelink enable --root root
            head -c 1M noise > tree/data; tail -c 1M noise > tree/input
            cc -shared -fPIC -o tree/libtable.so table.c
            cc -o under under.c
            cc -w -o tree/app app.c -DDATA="\"$PWD/mnt/data\"" -Ltree -ltable -Wl,-rpath,$PWD/mnt \
                -Wl,--dynamic-linker=$PWD/root$(readlink root$loader)"#,
        );
        let device = Device { scratch, system };
        device.pack();
        device
    }

    fn pack(&self) {
        make_image(self.system, &self.scratch.path("tree"), &self.scratch.path("image")).unwrap();
    }

    fn mount(&self) -> Disk {
        let (image, at) = (self.scratch.path("image"), self.scratch.path("mnt"));
        Disk::mount(&image, &at, Model::Instant, DEFAULT_READ_AHEAD_KIB).unwrap()
    }

    /// Runs a script on a fresh mount.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        let _disk = self.mount();
        self.scratch.run(script)
    }

    #[track_caller]
    fn cold(&self, script: &str) -> Traffic {
        let run = self.mount().run(&mut self.scratch.command(script)).unwrap();
        assert!(run.status.success(), "{script}: {}", run.status);
        run.traffic
    }

    #[track_caller]
    fn assert_reads_only(&self, pages: u64, script: &str) {
        let Traffic { bytes, requests } = self.cold(script);
        assert!((pages..pages + OTHER_PAGES).contains(&(bytes / PAGE)), "{script}: {bytes} bytes");
        assert!(requests <= pages + 24, "{script}: {requests} requests");
    }

    /// How many threads a cold start makes, going by the process ids that it uses up.
    fn submitters(&self, prefix: &str) -> u32 {
        let script = format!("{prefix} mnt/app touch; sh -c \"echo \\$\\$\"; true");
        let next: u32 = self.run(&format!("unshare -fp sh -ec '{script}'")).trim().parse().unwrap();
        next - 3
    }
}

#[test]
fn a_cold_start_reads_only_its_pages_through_both_ways_in() {
    let device = Device::new(FileSystem::Ext4);
    assert!(device.cold("FORELINK=off mnt/app touch").bytes > 7 << 20);
    device.run("forelink learn -- mnt/app touch; forelink run -- mnt/app touch");
    device.assert_reads_only(PAGES, "FORELINK=require mnt/app touch");
    device.assert_reads_only(PAGES, "forelink run --require -- mnt/app touch");
    assert!(device.cold("FORELINK=off mnt/app touch").bytes > 7 << 20);

    // Several runs merge, and the job's own input stays out.
    device.run("forelink learn -- sh -c '$PWD/mnt/app touch 16 $PWD/mnt/input'");
    device.run("forelink learn -- sh -c 'cd mnt; ./app touch 16 input'");
    device.assert_reads_only(PAGES + 64, "FORELINK=require mnt/app touch 16");
    device.assert_reads_only(PAGES + 64, "FORELINK=require mnt/app touch 0");
}

#[test]
fn a_job_does_not_wait_for_what_only_another_job_loads() {
    let device = Device::new(FileSystem::Ext4);
    device.scratch.run("cp noise tree/module");
    device.pack();
    device.run("MODULE=$PWD/mnt/module forelink learn -- mnt/app script");
    device.assert_reads_only(PAGES, "FORELINK=require mnt/app touch");
    // This reads no module itself, so what is read of it comes from the plan.
    let read = device.cold("MODULE=/dev/null FORELINK=require mnt/app script");
    assert!(read.bytes > 8 << 20, "{read:?}");
}

#[test]
fn on_read_only_images_the_plan_covers_the_checks_too() {
    for system in [FileSystem::Squashfs, FileSystem::Erofs] {
        let device = Device::new(system);
        device.run("forelink learn -- mnt/app touch");
        // After the plan alone, the start has nothing left to read but the mount's first blocks.
        let disk = device.mount();
        let planned =
            disk.run(&mut device.scratch.command("forelink prefetch mnt/app >/dev/null")).unwrap();
        let before = disk.traffic();
        device.scratch.run("FORELINK=require mnt/app touch");
        assert_eq!(disk.traffic().bytes, before.bytes, "{system:?}");
        drop(disk);
        let (start, stock) = (
            device.cold("FORELINK=require mnt/app touch"),
            device.cold("FORELINK=off mnt/app touch"),
        );
        assert!(start.bytes.abs_diff(planned.traffic.bytes) < 512 << 10, "{system:?}: {start:?}");
        assert!(device.submitters("") > 1, "{system:?}");
        // Each page of squashfs costs its whole block, and the program touches one in every block.
        if matches!(system, FileSystem::Erofs) {
            assert!(start.bytes * 4 < stock.bytes, "{start:?} against {stock:?}");
        }
    }
}

#[test]
fn what_the_checks_hash_is_planned_unless_a_marker_spares_it() {
    let device = Device::new(FileSystem::Ext4);
    device.scratch.run(
        "echo 'char data[4 << 20] = {1};' >> table.c; cc -shared -fPIC -o tree/libtable.so table.c",
    );
    device.pack();
    let planned = |cache: &str| {
        let script = format!(
            "mount image mnt; export FORELINK_CACHE=$PWD/{cache}
            forelink learn mnt/app touch; forelink explain --json mnt/app; umount mnt"
        );
        device.scratch.json(&format!("unshare --mount sh -ec '{script}'"))["plan"]["bytes"]
            .as_u64()
            .unwrap()
    };
    assert!(planned("cache") > 4 << 20);
    assert!(planned("mnt/cache") < 3 << 20);
}

#[test]
fn a_plan_holds_in_a_repacked_image_without_its_snapshot() {
    let device = Device::new(FileSystem::Ext4);
    device.run("forelink learn -- mnt/app touch");
    device.scratch.run(
        "touch -d @1 tree/* tree/0 tree/1; tar cf cache.tar cache; rm -r cache; tar xf cache.tar",
    );
    device.pack();
    device.run("status=0; FORELINK=require mnt/app touch 2>&1 || status=$?; test $status = 125");
    device.assert_reads_only(PAGES, "mnt/app touch");
}

#[test]
fn a_plan_travels_with_a_portable_cache() {
    let device = Device::new(FileSystem::Ext4);
    device.run("forelink learn -- mnt/app touch; forelink prepare --portable mnt/app");
    device.scratch.run("touch -d @1 tree/* tree/0 tree/1");
    device.pack();
    device.assert_reads_only(PAGES, "FORELINK=require mnt/app touch");
}

#[test]
fn refresh_keeps_the_pages_of_unchanged_files() {
    let device = Device::new(FileSystem::Ext4);
    device.run("forelink learn -- mnt/app touch");
    device.scratch.run("echo upgraded >> tree/app; echo upgraded >> tree/data; rm cache/*/*.plan");
    device.pack();
    device.run("forelink refresh");
    device.assert_reads_only(64, "forelink prefetch mnt/app >/dev/null");
    device.assert_reads_only(PAGES, "FORELINK=require mnt/app touch");
    device.run("forelink prepare mnt/app; forelink refresh");
    device.assert_reads_only(PAGES, "FORELINK=require mnt/app touch");
}

#[test]
fn the_program_sees_no_trace_of_a_replay() {
    let device = Device::new(FileSystem::Ext4);
    let look = |prefix| device.run(&format!("./under lock mnt/data {prefix} mnt/app look"));
    let stock = look("env FORELINK=off");
    assert!(stock.ends_with("\nlocked\n"), "{stock}");
    assert_eq!(device.run("forelink learn -- ./under lock mnt/data mnt/app look"), stock);
    assert!(device.submitters("") > 1);
    for _ in 0..3 {
        assert_eq!(look("env FORELINK=require"), stock);
        assert_eq!(look("forelink run --require --"), stock);
    }
}

#[test]
fn under_an_unknown_filter_only_the_loaders_calls_are_made() {
    let device = Device::new(FileSystem::Ext4);
    device.run("forelink learn -- ./under strict mnt/app touch");
    device.run("rm cache/recipes/*.learned; forelink learn -- mnt/app touch");
    device.assert_reads_only(PAGES, "./under strict env FORELINK=require mnt/app touch");
    assert_eq!(device.submitters("./under lenient"), 0);
    assert!(device.submitters("FORELINK_OPTIONAL_CALLS=allow ./under lenient") > 1);
}

/// A start compares the times of its calls. With this delay on each, preemption cannot make one of
/// them eight times as slow as another.
const UNIFORM_DELAY: &str = "inject=newfstatat,read,pread64:delay_exit=50ms";

fn trace_start(scratch: &Scratch, injection: &str, command: &str) -> String {
    scratch.run(&format!("FORELINK=require strace -o calls -e {injection} {command}; cat calls"))
}

#[test]
fn a_warm_start_only_samples_and_one_without_a_plan_does_nothing() {
    let device = Device::new(FileSystem::Ext4);
    let _disk = device.mount();
    device.scratch.run("forelink prepare mnt/app");
    let without = trace_start(&device.scratch, UNIFORM_DELAY, "mnt/app touch");
    assert!(!without.contains(".plan"), "{without}");
    device.scratch.run("forelink learn -- mnt/app touch");
    let with = trace_start(&device.scratch, UNIFORM_DELAY, "mnt/app touch");
    assert!(with.contains(".plan"), "{with}");
    assert!(with.lines().count() <= without.lines().count() + 18, "{with}");
}

#[test]
fn a_small_plan_is_opened_only_after_a_slow_read_of_the_snapshot() {
    let scratch = Device::new(FileSystem::Ext4).scratch;
    scratch.run(
        "echo 'int main(void) {}' | cc -xc -o small - \
            -Wl,--dynamic-linker=$PWD/root$(readlink root/lib64/ld-linux-x86-64.so.2)
        forelink prepare ./small",
    );
    let count_warm_calls = || trace_start(&scratch, UNIFORM_DELAY, "./small").lines().count();
    let prepared_count = count_warm_calls();
    scratch.run("forelink learn -- ./small");
    assert_eq!(count_warm_calls(), prepared_count);
    let cold = trace_start(&scratch, "inject=read:delay_exit=2s:when=1", "./small");
    assert!(cold.contains("FLNKPLAN"), "{cold}");
    scratch.run("forelink learn -- true; forelink run --require -- true");
    let launched = trace_start(&scratch, "trace=pread64", "forelink run -- true");
    assert!(launched.contains("FLNKPLAN"), "{launched}");
}

#[test]
fn a_damaged_or_stale_plan_costs_only_time() {
    let device = Device::new(FileSystem::Ext4);
    device.run("forelink learn -- mnt/app touch");
    let path = device.scratch.path(device.scratch.run("ls cache/*/*.plan | head -1").trim());
    let (sound, mut random) =
        (std::fs::read(&path).unwrap(), TestRng::deterministic_rng(RngAlgorithm::XorShift));
    for round in 0..12 {
        let (mut bytes, at) = (sound.clone(), random.next_u32() as usize % sound.len());
        match round % 3 {
            0 => bytes.truncate(at),
            _ => bytes[at] ^= 1 << (round % 8),
        }
        device.scratch.write("damaged", bytes);
        let told = device.run(
            "for plan in cache/*/*.plan; do cp damaged $plan; done
            FORELINK=require mnt/app touch; forelink explain mnt/app",
        );
        assert!(told.contains("its page plan is not used"), "{told}");
    }
    device.run("forelink refresh");
    device.assert_reads_only(PAGES, "FORELINK=require mnt/app touch");
    device.scratch.run("rm tree/data");
    device.pack();
    device.assert_reads_only(64, "mnt/app touch");
}

#[test]
fn a_public_plan_names_no_private_file() {
    let scratch = Scratch::new();
    scratch.run("echo true > secret; chmod 600 secret");
    scratch.run("FILE=$PWD/secret forelink learn -- sh -c '. $FILE'");
    let naming = |text| scratch.run(&format!("grep -rl {text} cache | xargs stat -c %a | sort -u"));
    assert_eq!(naming("/secret"), "600\n");
    assert_eq!(scratch.run("stat -c %a cache/*/*.plan | sort"), "600\n644\n");
}

#[test]
fn the_boot_unit_reads_what_the_marked_programs_need() {
    let device = Device::new(FileSystem::Ext4);
    let unit = include_str!("../../packaging/systemd/forelink-prefetch.service");
    let setting = |prefix| unit.lines().find_map(|line| line.strip_prefix(prefix)).unwrap();
    let list =
        device.scratch.path("cache").join(setting("ConditionPathExists=/var/cache/forelink/"));
    device.run("forelink learn -- mnt/app touch");
    assert!(!list.exists());
    device.run("forelink learn --boot -- sh -c 'mnt/app touch; true'; forelink refresh");
    assert!(list.exists());

    let disk = device.mount();
    let replay =
        format!("{} >/dev/null; FORELINK=off mnt/app touch", setting("ExecStart=/usr/bin/"));
    let read = disk.run(&mut device.scratch.command(&replay)).unwrap().traffic;
    assert!((PAGES..PAGES + OTHER_PAGES).contains(&(read.bytes / PAGE)), "{read:?}");
    device.scratch.run("forelink clean");
    assert!(!list.exists());
}

#[test]
fn bench_and_explain_count_bytes_and_requests() {
    let device = Device::new(FileSystem::Ext4);
    let _disk = device.mount();
    let report = device.scratch.json("forelink bench --cold --runs 3 --json -- mnt/app touch");
    let read = |way: &str, what: &str| report[way][what].as_u64().unwrap();
    assert!(read("stock_read", "bytes") > 7 << 20, "{report}");
    assert!((PAGES * PAGE..3 << 20).contains(&read("accelerated_read", "bytes")), "{report}");
    assert!(read("accelerated_read", "requests") >= PAGES, "{report}");

    let plan = &device.scratch.json("forelink explain --json mnt/app")["plan"];
    assert!((PAGES * PAGE..3 << 20).contains(&plan["bytes"].as_u64().unwrap()), "{plan}");
    assert!((PAGES..2 * PAGES).contains(&plan["requests"].as_u64().unwrap()), "{plan}");
    assert!(plan["emmc_ms"].as_f64() > plan["network_disk_ms"].as_f64(), "{plan}");
}
