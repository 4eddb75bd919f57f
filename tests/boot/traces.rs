//! `function_graph` traces.

use serde_json::{Value, json};

use crate::{boot, column, data, entry, error_of, json_of, report, saved, succeed};

fn traced(name: &str) -> Value {
    let (log, trace) = (saved(data(&format!("{name}.log"))), saved(data(&format!("{name}.trace"))));
    json_of(boot("report").arg("--trace").args([trace.path(), log.path()]))
}

/// Booted with `tracing_thresh=200 trace_options=funcgraph-abstime,funcgraph-proc`.
#[test]
fn returns_alone_give_trees_and_delays() {
    let report = traced("threshold-6.12");
    let trace = &report["trace"];
    // The trace calls this module's freed init function `slow_down_io [floppy]`.
    assert_eq!(trace["initcalls"][0]["function"], "e1000_init_module [e1000]");
    assert_eq!(trace["initcalls"][0]["callees"][0]["function"], "__pci_register_driver");
    let jitter = entry(&trace["initcalls"], "function", "jent_mod_init");
    assert_eq!(entry(&jitter["callees"], "function", "jent_entropy_init")["duration_us"], 193_950);

    let sleeps = entry(&trace["delays"], "caller", "e1000_reset_hw [e1000]");
    assert_eq!((&sleeps["calls"], &sleeps["duration_us"]), (&json!(4), &json!(51_013)));
    let spins = entry(&trace["delays"], "caller", "init_acpi_pm_clocksource");
    assert_eq!((&spins["calls"], &spins["spins"]), (&json!(7), &json!(true)));
    assert_eq!(trace["delays"].as_array().unwrap().len(), 3, "nested delays count once");
    assert_eq!(entry(&report["advice"], "kind", "concurrent-probe")["saving_us"], 51_013);
}

/// Booted with `ftrace_graph_filter=do_one_initcall ftrace_graph_max_depth=3`.
#[test]
fn the_log_names_initcalls_that_the_trace_cannot() {
    let report = traced("depth-6.1");
    assert!(!data("depth-6.1.trace").contains("e1000_init_module"));
    assert_eq!(report["trace"]["initcalls"][0]["function"], "e1000_init_module [e1000]");
    let acpi = entry(&report["trace"]["initcalls"], "function", "acpi_init");
    assert_eq!(acpi["callees"][0]["function"], "acpi_scan_init");
    assert_eq!(acpi["callees"][0]["duration_us"], 118_521);
}

#[test]
fn a_trace_may_stand_alone_or_follow_the_log() {
    let (log, trace) = (data("depth-6.1.log"), data("depth-6.1.trace"));
    let together = report(format!("{log}{trace}").replace('\n', "\r\n"));
    assert_eq!(together["trace"], traced("depth-6.1")["trace"]);
    let alone = succeed(boot("report").arg(saved(&trace).path()));
    assert!(alone.contains("acpi_scan_init") && alone.contains("--trace"), "{alone}");
    let error = error_of(boot("report").arg("--trace").args([saved(&log).path(); 2]));
    assert!(error.contains("ftrace=function_graph"), "{error}");
}

#[test]
fn a_call_is_followed_across_task_switches_and_processors() {
    let report = report(
        " 0)               |  do_one_initcall() {
 0)               |    reset_chip() {
 0)               |      msleep() {
 0)   swapper-1    =>   kworker-7
 0)               |  poll() {
 0) ! 500.000 us  |    __const_udelay(); /* = 0x0 */
 0) ! 501.000 us  |  }
 1)    <idle>-0    =>   swapper-1
 1) # 9000.000 us |      } /* msleep = 0x0 */
 1) # 9001.000 us |    }
 1) # 9002.000 us |  }",
    );
    assert_eq!(column(&report["trace"]["delays"], "caller"), json!(["reset_chip", "poll"]));
    assert_eq!(column(&report["trace"]["delays"], "function"), json!(["msleep", "__const_udelay"]));
    assert_eq!(report["trace"]["initcalls"][0]["callees"][0]["duration_us"], 9001);
}
