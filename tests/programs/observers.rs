//! What the kernel and other processes see of a hit: executable mappings, record locks, USDT
//! semaphores and memory accounting.

use crate::support::{Case, Way};

#[test]
fn code_becomes_executable_only_by_mapping_its_file() {
    let case = Case::new();
    case.sh("forelink prepare ffprobe");
    let list_executable_files = |way, launch: &str| {
        let script = format!(
            r"strace -y -e mmap,mprotect -o calls {launch} ffprobe -version >/dev/null &&
            grep PROT_EXEC calls | sed 's/.*<\(.*\)>.*/\1/' | sort -u"
        );
        case.attempt(way, &script).success()
    };
    let expected = list_executable_files(Way::Stock, "");
    assert!(expected.lines().count() > 100 && !expected.contains("mprotect"), "{expected}");
    assert_eq!(list_executable_files(Way::Enabled, "-E FORELINK=require"), expected);
}

#[test]
fn a_process_that_may_not_gain_executable_memory_hits() {
    let case = Case::with_versions();
    case.add_large();
    let source = "#include <sys/prctl.h>
        #include <unistd.h>
        enum { SET_MDWE = 65, REFUSE_EXEC_GAIN = 1 };
        int main(int count, char **arguments) {
            /* Linux has this from 6.3 on. The allow-lists in other tests have the same rule. */
            prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0L, 0L, 0L);
            execvp(arguments[1], arguments + 1);
        }";
    case.compile("mdwe", source, "-static");
    case.sh("forelink prepare ./large; forelink run -- ./large");
    assert_eq!(case.assert_hits("./mdwe $LAUNCH ./large").stdout, "1 1\n");
}

#[test]
fn an_inherited_record_lock_on_the_program_survives() {
    let case = Case::new();
    let source = r#"
        #define _GNU_SOURCE
        #include <fcntl.h>
        #include <stdio.h>
        #include <unistd.h>
        /* With arguments it locks its file and executes them. Without, it reports the lock. */
        int main(int count, char **arguments) {
            struct flock lock = {.l_type = count > 1 ? F_RDLCK : F_WRLCK};
            if (count == 1) return fcntl(open("prog", O_RDONLY), F_OFD_GETLK, &lock) || printf("locked: %d\n", lock.l_type != F_UNLCK) < 0;
            if (fcntl(open("prog", O_RDONLY), F_SETLK, &lock)) return 99;
            execvp(arguments[1], arguments + 1);
        }"#;
    case.compile("prog", source, "");
    let start = "./prog $LAUNCH ./prog";
    assert_eq!(case.assert_same(start).stdout, "locked: 1\n");
    case.sh("forelink prepare ./prog");
    case.assert_hits(start);
    // The content is compared now.
    case.sh("ln prog other-name");
    case.assert_hits(start);
    case.sh("forelink learn -- ./prog");
    case.assert_hits(start);
}

const TRACE_WITH_UPROBE: &str = "
    #include <linux/perf_event.h>
    #include <stdlib.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    /* usage: trace TYPE FILE PROBE_OFFSET SEMAPHORE_OFFSET COMMAND */
    int main(int count, char **arguments) {
        struct perf_event_attr event = {
            .type = atoi(arguments[1]), .size = sizeof event, .config = strtoul(arguments[4], 0, 16) << 32,
            .config1 = (long)arguments[2], .config2 = strtoul(arguments[3], 0, 16),
        };
        if (syscall(SYS_perf_event_open, &event, -1, 0, -1, PERF_FLAG_FD_CLOEXEC) < 0) return 99;
        return system(arguments[5]) != 0;
    }";

#[test]
fn a_usdt_semaphore_is_raised_only_while_a_tracer_is_attached() {
    let case = Case::new();
    case.compile("trace", TRACE_WITH_UPROBE, "");
    let probes = r#"unsigned short semaphore __attribute__((section(".probes")));
        void probe_site(void) {}
        int get_semaphore(void) { return semaphore; }"#;
    case.compile("libprobes.so", probes, "");
    let main = r#"int get_semaphore(void), printf(const char *, ...);
        int main(void) { printf("%d", get_semaphore()); }"#;
    case.compile("prog", main, "-lprobes");
    let with_tracer = |command: &str| {
        format!(
            r#"./trace $(cat /sys/bus/event_source/devices/uprobe/type) $PWD/libprobes.so \
                $(nm libprobes.so | awk '/ probe_site/ {{ print $1 }}') \
                $(objdump -h libprobes.so | awk '/\.probes/ {{ print $6 }}') "{command}""#
        )
    };
    for preparation in ["forelink prepare ./prog".into(), with_tracer("forelink prepare ./prog")] {
        case.sh(&preparation);
        assert_eq!(case.assert_hits("$LAUNCH ./prog").stdout, "0");
        assert_eq!(case.assert_hits(&with_tracer("$LAUNCH ./prog")).stdout, "1");
    }
}

/// Prints how many pages of huge pages the process holds without mapping them.
#[cfg(target_arch = "x86_64")]
const COUNT_HIDDEN_PAGES: &str = "
import os, struct, sys
pagemap, flags = os.open(f'/proc/{sys.argv[1]}/pagemap', 0), os.open('/proc/kpageflags', 0)
huge_pages = []
for fields in map(str.split, open(f'/proc/{sys.argv[1]}/maps')):
    start, end = (int(it, 16) for it in fields[0].split('-'))
    if fields[4] == '0' and fields[1][0] == 'r':
        for entry, in struct.iter_unpack('Q', os.pread(pagemap, (end - start) // 512, start // 512)):
            frame = entry % (1 << 55)
            if entry >> 63 and struct.unpack('Q', os.pread(flags, 8, 8 * frame))[0] >> 22 & 1:
                huge_pages.append(frame >> 9)
print(512 * len(set(huge_pages)) - len(huge_pages))";

#[cfg(target_arch = "x86_64")]
#[test]
fn no_part_of_a_huge_page_is_hidden_from_rss() {
    let case = Case::new();
    case.write("count.py", COUNT_HIDDEN_PAGES);
    let main = r#"#include <dlfcn.h>
        #include <stdlib.h>
        int main(int count, char **arguments) {
            if (count > 1 && !dlopen(arguments[1], RTLD_NOW)) return 1;
            unsetenv("FORELINK");
            return system("python3 count.py $PPID");
        }"#;
    for word_count in [80_000, 200_000, 300_000, 450_000] {
        let table = format!(
            "int one; int *const table[{word_count}] = {{[0 ... {word_count} - 1] = &one}};"
        );
        case.compile("libtable.so", &table, "");
        case.compile("linked", main, "-Wl,--no-as-needed -ltable");
        case.compile("loading", main, "");
        case.sh("forelink prepare ./linked; forelink learn -- ./loading ./libtable.so");
        for command in ["./linked", "./loading ./libtable.so"] {
            let outcome = case.require(Way::Enabled, &format!("$LAUNCH {command}"));
            assert_eq!(outcome.success(), "0\n", "{word_count} words, {command}");
        }
    }
}
