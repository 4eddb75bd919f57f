//! Call trees and delay loops from a `function_graph` trace.
//!
//! A line is `[time |] cpu) [task-pid |] [duration us] |  call`, with the call indented by two
//! spaces a level. Under `tracing_thresh` only returns are recorded, as `} /* name */`, so trees
//! are built from returns. An initcall's own function is often not traceable: its callees then
//! hang directly under `do_one_initcall`, and only the log can name it.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use crate::line::{parse_decimal, parse_timestamp};
use crate::memory::{push_bounded, retain_largest};
use crate::timeline::Initcall;

const DISPATCHER: &str = "do_one_initcall";
/// The kernel itself stops recording at a depth of 50, or somewhat more since Linux 6.11.
const DEEPEST: usize = 256;
const MAX_TREE_COUNT: usize = 1000;
const SPINS: [&str; 9] = [
    "__udelay",
    "__ndelay",
    "__const_udelay",
    "__delay",
    "udelay",
    "ndelay",
    "delay_tsc",
    "delay_halt",
    "delay_loop",
];
const SLEEPS: [&str; 4] = ["msleep", "msleep_interruptible", "usleep_range", "usleep_range_state"];

/// All calls of one function from one call site in the tree.
#[derive(Debug, Serialize)]
pub struct CallTree {
    pub function: String,
    pub calls: u64,
    pub duration_us: u64,
    /// Slowest first, without those under a hundredth of the initcall.
    pub callees: Vec<CallTree>,
}

#[derive(Debug, Serialize)]
pub struct Delay {
    pub caller: String,
    pub function: String,
    /// Whether it keeps the processor busy; otherwise it sleeps.
    pub spins: bool,
    pub initcall: Option<String>,
    pub calls: u64,
    pub duration_us: u64,
}

/// Both lists are slowest first.
#[derive(Debug, Serialize)]
pub struct Trace {
    /// The 1,000 slowest of those that took at least a millisecond.
    pub initcalls: Vec<CallTree>,
    pub delays: Vec<Delay>,
    /// Whether `tracing_thresh` hid the short calls.
    pub thresholded: bool,
}

type Callees<'a> = HashMap<&'a str, Node<'a>>;

#[derive(Default)]
struct Node<'a> {
    calls: u64,
    nanoseconds: u64,
    callees: Callees<'a>,
}

#[derive(Default)]
struct Frame<'a> {
    function: Option<&'a str>,
    callees: Callees<'a>,
}

/// One run of `do_one_initcall`.
struct Run<'a> {
    end: Option<u64>,
    /// Microseconds between the timestamps of its two lines in the log.
    span: u64,
    node: Node<'a>,
}

struct Event<'a> {
    time: Option<u64>,
    cpu: u64,
    pid: Option<u64>,
    depth: usize,
    function: Option<&'a str>,
    /// `None` for an entry.
    nanoseconds: Option<u64>,
}

/// A task is known by its processor until a line gives its pid. Idle tasks all have pid 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Task {
    Pid(u64),
    On(u64),
}

#[derive(Default)]
struct Reader<'a> {
    stacks: HashMap<Task, Vec<Frame<'a>>>,
    running: HashMap<u64, Task>,
    logged: &'a [Initcall<'a>],
    /// Built at the first run, as most logs hold no trace.
    names: OnceCell<Names<'a>>,
    initcalls: Vec<CallTree>,
    delays: Delays,
    /// The finished calls that are not part of an initcall.
    others: Callees<'a>,
    saw_entry: bool,
    saw_return: bool,
}

impl Trace {
    /// `None` if `text` holds no trace. `logged` are the initcalls in the log of the same boot.
    pub(crate) fn parse(text: &str, logged: &[Initcall]) -> Option<Self> {
        let mut reader = Reader { logged, ..Reader::default() };
        for line in text.lines() {
            if let Some(event) = Event::parse(line) {
                reader.record(event);
            } else {
                reader.switch_task(line);
            }
        }
        reader.saw_return.then(|| reader.finish())
    }

    pub(crate) fn sleeps_by_initcall(&self) -> HashMap<&str, u64> {
        let mut sleeps = HashMap::new();
        for delay in self.delays.iter().filter(|delay| !delay.spins) {
            if let Some(initcall) = &delay.initcall {
                *sleeps.entry(initcall.as_str()).or_default() += delay.duration_us;
            }
        }
        sleeps
    }
}

impl<'a> Event<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (columns, indented) = line.rsplit_once('|')?;
        let call = indented.trim();
        let depth = (indented.len() - indented.trim_start().len()).checked_sub(2)? / 2;
        let (before_cpu, after_cpu) = columns.split_once(')')?;
        let cpu = parse_decimal(before_cpu.rsplit(' ').next()?)?;
        let last_column = after_cpu.rsplit('|').next()?.trim_end();
        let nanoseconds = last_column.strip_suffix(" us").and_then(|number| {
            let microseconds: f64 = number.rsplit(' ').next()?.parse().ok()?;
            (0.0..1e10).contains(&microseconds).then(|| (microseconds * 1000.0).round() as u64)
        });
        let function = match call.strip_prefix('}') {
            // The name may be followed by a return value.
            Some(tail) => tail.strip_prefix(" /* ").and_then(|name| name.split(['=', '*']).next()),
            None => Some(call.split_once('(')?.0),
        };
        let is_entry = call.split(" /*").next()?.ends_with('{');
        (depth < DEEPEST && is_entry == nanoseconds.is_none()).then(|| Self {
            time: before_cpu.split_once(" |").and_then(|(time, _)| parse_timestamp(time.trim())),
            cpu,
            pid: after_cpu.split_once('|').and_then(|(task, _)| pid_of(task)),
            depth,
            function: function.map(|name| name.trim_end_matches(" ret").trim_end()),
            nanoseconds,
        })
    }
}

fn pid_of(task: &str) -> Option<u64> {
    parse_decimal(task.trim().rsplit_once('-')?.1)
}

impl Task {
    fn new(cpu: u64, pid: u64) -> Self {
        if pid == 0 { Self::On(cpu) } else { Self::Pid(pid) }
    }
}

impl<'a> Reader<'a> {
    /// ` 0)   swapper-1    =>   insmod-85`
    fn switch_task(&mut self, line: &str) -> Option<()> {
        let (cpu, tasks) = line.split_once(')')?;
        let cpu = parse_decimal(cpu.trim())?;
        let (old, new) = tasks.split_once("=>")?;
        let (old, new) = (Task::new(cpu, pid_of(old)?), Task::new(cpu, pid_of(new)?));
        if self.running.insert(cpu, new).is_none() {
            let stack = self.stacks.remove(&Task::On(cpu))?;
            self.stacks.insert(old, stack);
        }
        Some(())
    }

    fn record(&mut self, event: Event<'a>) {
        let current = || self.running.get(&event.cpu).copied().unwrap_or(Task::On(event.cpu));
        let task = event.pid.map_or_else(current, |pid| Task::new(event.cpu, pid));
        let stack = self.stacks.entry(task).or_default();
        let Some(nanoseconds) = event.nanoseconds else {
            stack.resize_with(event.depth, Frame::default);
            stack.push(Frame { function: event.function, ..Frame::default() });
            self.saw_entry = true;
            return;
        };
        self.saw_return = true;
        stack.resize_with(event.depth + 1, Frame::default);
        let frame = stack.pop().expect("the stack was just filled");
        let function = event.function.or(frame.function).unwrap_or("?");
        let node = Node { calls: 1, nanoseconds, callees: frame.callees };
        if function == DISPATCHER {
            self.add_run(&Run::new(event.time, node));
        } else {
            let siblings = stack.last_mut().map_or(&mut self.others, |caller| &mut caller.callees);
            merge(siblings, function, node);
        }
    }

    fn add_run(&mut self, run: &Run) {
        let call = self.names.get_or_init(|| Names::of(self.logged)).find(run);
        let label = call.map(Initcall::label);
        let node = call.and_then(|call| run.own_function(call)).unwrap_or(&run.node);
        let function = label.as_deref().unwrap_or(DISPATCHER);
        find_delays(function, &node.callees, label.as_deref(), &mut self.delays);
        if node.nanoseconds >= 1_000_000 {
            let tree = node.to_tree(function, node.nanoseconds / 100);
            push_bounded(&mut self.initcalls, tree, MAX_TREE_COUNT, |tree| tree.duration_us);
        }
    }

    fn finish(self) -> Trace {
        let (mut initcalls, mut delays) = (self.initcalls, self.delays);
        for frame in self.stacks.values().flatten() {
            find_delays(frame.function.unwrap_or("?"), &frame.callees, None, &mut delays);
        }
        find_delays("?", &self.others, None, &mut delays);
        retain_largest(&mut initcalls, MAX_TREE_COUNT, |tree| tree.duration_us);
        let delays = delays.into_iter().map(|((caller, function, initcall), (calls, total))| {
            let spins = SPINS.contains(&function.as_str());
            Delay { caller, function, spins, initcall, calls, duration_us: total / 1000 }
        });
        let mut delays: Vec<_> = delays.collect();
        delays.sort_by_key(|delay| Reverse(delay.duration_us));
        Trace { initcalls, delays, thresholded: !self.saw_entry }
    }
}

fn merge<'a>(siblings: &mut Callees<'a>, function: &'a str, mut node: Node<'a>) {
    let merged = siblings.entry(function).or_default();
    merged.calls += node.calls;
    merged.nanoseconds = merged.nanoseconds.saturating_add(node.nanoseconds);
    if merged.callees.len() < node.callees.len() {
        std::mem::swap(&mut merged.callees, &mut node.callees);
    }
    for (function, callee) in node.callees {
        merge(&mut merged.callees, function, callee);
    }
}

/// Calls and nanoseconds by caller, delay function and initcall.
type Delays = BTreeMap<(String, String, Option<String>), (u64, u64)>;

/// Counts the outermost delay function only: `__udelay` calls `__const_udelay`, and so on.
fn find_delays(caller: &str, callees: &Callees, initcall: Option<&str>, delays: &mut Delays) {
    for (&function, node) in callees {
        if SPINS.contains(&function) || SLEEPS.contains(&function) {
            let key = (caller.to_owned(), function.to_owned(), initcall.map(str::to_owned));
            let (calls, total) = delays.entry(key).or_default();
            (*calls, *total) = (*calls + node.calls, total.saturating_add(node.nanoseconds));
        } else {
            find_delays(function, &node.callees, initcall, delays);
        }
    }
}

impl<'a> Run<'a> {
    /// Leaves out the printing of the two `initcall_debug` lines.
    fn new(end: Option<u64>, mut node: Node<'a>) -> Self {
        let mut leave_out = |function| {
            let printing = node.callees.remove(function).map_or(0, |callee| callee.nanoseconds);
            node.nanoseconds = node.nanoseconds.saturating_sub(printing);
            node.nanoseconds
        };
        let span = leave_out("trace_initcall_finish_cb") / 1000;
        leave_out("trace_initcall_start_cb");
        Self { end, span, node }
    }

    fn slowest_callee(&self) -> Option<(&'a str, &Node<'a>)> {
        let callees = self.node.callees.iter().map(|(name, node)| (*name, node));
        callees.max_by_key(|(name, node)| (node.nanoseconds, *name))
    }

    /// The initcall's own function, if it was traced. A module's is freed before the trace is
    /// read, so it prints as an address, or under the name of a module that was loaded later.
    fn own_function(&self, call: &Initcall) -> Option<&Node<'a>> {
        let (name, node) = self.slowest_callee()?;
        let is_freed = call.module.is_some() && (name.ends_with(']') || name.starts_with("0x"));
        (name == call.name || is_freed).then_some(node)
    }
}

impl Node<'_> {
    fn to_tree(&self, function: &str, shortest: u64) -> CallTree {
        let mut kept: Vec<_> =
            self.callees.iter().filter(|(_, node)| node.nanoseconds >= shortest).collect();
        kept.sort_by_key(|(function, node)| (Reverse(node.nanoseconds), **function));
        CallTree {
            function: function.to_owned(),
            calls: self.calls,
            duration_us: self.nanoseconds / 1000,
            callees: kept.iter().map(|(function, node)| node.to_tree(function, shortest)).collect(),
        }
    }
}

/// Finds the log's initcall for a run of `do_one_initcall`.
struct Names<'l> {
    by_name: HashMap<&'l str, &'l Initcall<'l>>,
    /// Sorted by the time between the initcall's two lines.
    by_span: Vec<(u64, &'l Initcall<'l>)>,
}

impl<'l> Names<'l> {
    fn of(logged: &'l [Initcall<'l>]) -> Self {
        let span = |call: &Initcall| Some(call.end_us?.saturating_sub(call.start_us?));
        let mut by_span: Vec<_> =
            logged.iter().map(|call| (span(call).unwrap_or(call.duration_us), call)).collect();
        by_span.sort_by_key(|(span, _)| *span);
        let built_in = logged.iter().filter(|call| call.module.is_none());
        Self { by_name: built_in.map(|call| (call.name, call)).collect(), by_span }
    }

    /// By its own function if that was traced, or else by its duration. The trace's clock and the
    /// log's differ by an offset, so the time only chooses among initcalls of the same duration.
    fn find(&self, run: &Run) -> Option<&'l Initcall<'l>> {
        if let Some(call) = run.slowest_callee().and_then(|(name, _)| self.by_name.get(name)) {
            return Some(call);
        }
        let margin = run.span / 100 + 300;
        let first = self.by_span.partition_point(|(span, _)| span + margin < run.span);
        let alike = self.by_span[first..].iter().take_while(|(span, _)| *span <= run.span + margin);
        let alike: Vec<_> = alike.take(9).map(|(_, call)| *call).collect();
        match (alike.as_slice(), run.end) {
            ([only], _) => Some(only),
            (few, Some(end)) if few.len() < 9 => {
                alike.into_iter().min_by_key(|call| call.end_us.map(|time| time.abs_diff(end)))
            }
            _ => None,
        }
    }
}
