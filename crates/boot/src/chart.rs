//! The timeline as SVG: the phases, then the critical chain, then the longest other events.

use anyhow::{Context, Result};
use svg::node::element::{Rectangle, Text, Title};
use svg::{Document, Node};

use crate::report::Report;
use crate::timeline::Timeline;
use crate::user_space::Unit;
use crate::{milliseconds, select_largest, shorten};

const WIDTH: f64 = 1280.0;
const MARGIN: f64 = 16.0;
const PLOT_LEFT: f64 = 420.0;
const PLOT_WIDTH: f64 = 765.0;
const AXIS_TOP: f64 = 84.0;
const ROW: f64 = 19.0;
const LABEL_CHARACTERS: usize = 54;
const MOST_EVENTS: usize = 40;

#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    colour: &'static str,
}

// The colours stay distinct for the colour-blind.
const PHASE: Kind = Kind { name: "phase", colour: "#555555" };
const INITCALL: Kind = Kind { name: "initcall", colour: "#0072b2" };
const PROBE: Kind = Kind { name: "probe", colour: "#009e73" };
const MODULE: Kind = Kind { name: "module load", colour: "#cc79a7" };
const GAP: Kind = Kind { name: "silent gap", colour: "#e69f00" };
const UNIT: Kind = Kind { name: "unit", colour: "#56b4e9" };
const CHAIN: Kind = Kind { name: "critical chain", colour: "#d55e00" };

struct Bar {
    kind: Kind,
    label: String,
    /// Negative before the kernel's time 0.
    start: i64,
    duration: u64,
}

struct Chart {
    document: Document,
    start: i64,
    length: u64,
}

pub fn render(report: &Report) -> Result<String> {
    let timeline = &report.timeline;
    let length = timeline
        .total_us
        .with_context(|| {
            format!("{}: a timeline needs a log with timestamps; add printk.time=1", report.source)
        })?
        .max(1);
    let start = -(timeline.before_kernel_us.unwrap_or(0) as i64);
    let mut end = start;
    let kernel_phases =
        timeline.phases.iter().map(|phase| (phase.name.as_str(), phase.duration_us));
    let mut phases = Vec::new();
    for (name, duration) in timeline.get_loader_phases().into_iter().chain(kernel_phases) {
        phases.push(Bar { kind: PHASE, label: name.to_owned(), start: end, duration });
        end += duration as i64;
    }
    let chain =
        timeline.user_space.critical_chain.iter().filter_map(|unit| create_unit_bar(CHAIN, unit));
    let events =
        iterate_events(timeline).filter(|bar| bar.duration >= length / 400 && bar.start < end);
    let mut events = select_largest(events, MOST_EVENTS, |bar| bar.duration);
    events.sort_by_key(|bar| bar.start);

    // A blank row follows each group.
    let groups = [phases, chain.collect(), events].into_iter().filter(|group| !group.is_empty());
    let rows: Vec<_> = groups.flat_map(|group| group.into_iter().map(Some).chain([None])).collect();
    let bottom = AXIS_TOP + ROW * rows.len() as f64;
    let height = bottom + MARGIN;
    let document = Document::new()
        .set("viewBox", (0.0, 0.0, WIDTH, height))
        .set("width", WIDTH)
        .set("height", height)
        .set("font-family", "DejaVu Sans Mono, Menlo, Consolas, monospace")
        .set("font-size", 12)
        .add(rectangle(0.0, 0.0, WIDTH, height, "white"));
    let mut chart = Chart { document, start, length };
    chart.heading(report);
    for (index, bar) in rows.iter().enumerate() {
        if let Some(bar) = bar {
            chart.row(index, bar);
        }
    }
    chart.axis(bottom);
    Ok(chart.document.to_string() + "\n")
}

fn create_bar(kind: Kind, label: String, start: Option<u64>, duration: u64) -> Option<Bar> {
    Some(Bar { kind, label, start: start? as i64, duration })
}

fn create_unit_bar(kind: Kind, unit: &Unit) -> Option<Bar> {
    let mark = if unit.is_certain == Some(false) { "? " } else { "" };
    create_bar(kind, format!("{mark}{}", unit.label()), unit.start_us, unit.duration_us?)
}

fn iterate_events(timeline: &Timeline) -> impl Iterator<Item = Bar> {
    let initcalls = timeline
        .built_in()
        .map(|call| create_bar(INITCALL, call.label(), call.start_us, call.duration_us));
    let probes = timeline.probes.iter().map(|probe| {
        create_bar(PROBE, format!("probe {}", probe.label()), probe.start_us, probe.duration_us)
    });
    let modules = timeline.modules.iter().map(|load| {
        create_bar(MODULE, format!("module {}", load.name), load.start_us, load.duration_us())
    });
    let gaps = timeline.gaps.iter().map(|gap| {
        create_bar(GAP, format!("until {}", gap.until.text), Some(gap.start_us), gap.duration_us)
    });
    let is_on_chain = |unit: &Unit| {
        let mut chain = timeline.user_space.critical_chain.iter();
        chain.any(|other| (other.start_us, other.name) == (unit.start_us, unit.name))
    };
    let units = timeline.user_space.units.iter().filter(move |unit| !is_on_chain(unit));
    let units = units.map(|unit| create_unit_bar(UNIT, unit));
    initcalls.chain(probes).chain(modules).chain(gaps).chain(units).flatten()
}

impl Chart {
    fn x(&self, time: i64) -> f64 {
        let share = (time - self.start) as f64 / self.length as f64;
        (PLOT_LEFT + PLOT_WIDTH * share.min(1.0)).round()
    }

    fn heading(&mut self, report: &Report) {
        let timeline = &report.timeline;
        let kernel = shorten(timeline.kernel.as_deref().unwrap_or("of unknown version"), 40);
        let title =
            shorten(&format!("Linux {kernel}: {}", timeline.describe_times().join(", ")), 120);
        self.document
            .append(text(MARGIN, 28.0, &title).set("font-size", 17).set("font-weight", "bold"));
        self.document.append(text(MARGIN, 50.0, &shorten(&report.source, LABEL_CHARACTERS)));
        for (kind, column) in
            [PHASE, INITCALL, PROBE, MODULE, GAP, UNIT, CHAIN].into_iter().zip(0..)
        {
            let left = PLOT_LEFT + 118.0 * f64::from(column);
            self.document.append(rectangle(left, 40.0, 12.0, 12.0, kind.colour));
            self.document.append(text(left + 18.0, 50.0, kind.name));
        }
    }

    fn row(&mut self, index: usize, bar: &Bar) {
        let top = AXIS_TOP + ROW * index as f64;
        let baseline = top + 14.0;
        if index.is_multiple_of(2) {
            self.document.append(rectangle(MARGIN, top, WIDTH - 2.0 * MARGIN, ROW, "#f3f3f3"));
        }
        let label = text(PLOT_LEFT - 8.0, baseline, &shorten(&bar.label, LABEL_CHARACTERS));
        self.document.append(label.set("text-anchor", "end"));
        let left = self.x(bar.start);
        let width = (self.x(bar.start + bar.duration as i64) - left).max(1.0);
        let tooltip =
            Title::new(format!("{}, from {:.1} ms", bar.label, bar.start as f64 / 1000.0));
        self.document
            .append(rectangle(left, top + 3.0, width, ROW - 6.0, bar.kind.colour).add(tooltip));
        self.document.append(
            text(left + width + 4.0, baseline, &milliseconds(bar.duration)).set("font-size", 11),
        );
    }

    fn axis(&mut self, bottom: f64) {
        let decade = 10u64.pow((self.length / 10).max(1).ilog10());
        let steps = [1, 2, 5, 10].map(|factor| factor * decade);
        let step =
            steps.into_iter().find(|step| self.length / step <= 10).unwrap_or(steps[3]) as i64;
        for tick in self.start / step..=(self.start + self.length as i64) / step {
            let x = self.x(tick * step);
            let line = rectangle(x, AXIS_TOP - 4.0, 1.0, bottom - AXIS_TOP + 4.0, "black");
            self.document.append(line.set("opacity", 0.1));
            let label = format!("{} s", (tick * step) as f64 / 1e6);
            self.document.append(text(x, AXIS_TOP - 8.0, &label).set("text-anchor", "middle"));
        }
    }
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> Rectangle {
    Rectangle::new()
        .set("x", x)
        .set("y", y)
        .set("width", width)
        .set("height", height)
        .set("fill", colour)
}

fn text(x: f64, y: f64, content: &str) -> Text {
    Text::new(content).set("x", x).set("y", y)
}
