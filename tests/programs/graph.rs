//! Makes up a program and a graph of libraries from a seed.
//!
//! All objects define and use names from one small pool, so they interpose on each other. Each has
//! a `report` function that prints which definitions it got. Objects are built in order and the
//! program is last; needing a later library makes a cycle. What the program does not need, directly
//! or not, is left for `dlopen`.

use std::collections::BTreeSet;
use std::fmt::Write;

use fastrand::Rng;

use crate::support::Case;

pub const LINKERS: [&str; 4] = ["bfd", "gold", "lld", "mold"];
const NAMES_OF_EACH_KIND: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Function,
    Data,
    ThreadLocal,
}

type Symbol = (Kind, usize);

pub struct Object {
    pub name: String,
    pub linker: &'static str,
    /// Indices of libraries.
    pub needs: Vec<usize>,
    /// With whether the definition is weak.
    defines: Vec<(Symbol, bool)>,
    uses: Vec<Symbol>,
    has_resolver: bool,
    version: Option<&'static str>,
    flags: Vec<&'static str>,
}

pub struct Graph {
    pub libraries: Vec<Object>,
    pub program: Object,
    /// C statements that `main` runs before its last reports. Add `dlopen` scenarios here.
    pub steps: Vec<String>,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Object {
    fn random(random: &mut Rng, index: usize, libraries: usize) -> Object {
        let (is_program, linker) = (index == libraries, pick(random, &LINKERS));
        let mut needs: Vec<usize> = (0..libraries)
            .filter(|&other| {
                other != index && random.u8(..100) < if other < index { 45 } else { 10 }
            })
            .collect();
        random.shuffle(&mut needs);
        let has_resolver = random.u8(..4) == 0;
        let (mut defines, mut uses) = (Vec::new(), Vec::new());
        for kind in [Kind::Function, Kind::Data, Kind::ThreadLocal] {
            for symbol in (0..NAMES_OF_EACH_KIND).map(|number| (kind, number)) {
                // Copying data from an object with resolvers is declined.
                if random.u8(..3) == 0 && !(has_resolver && (kind == Kind::Data || is_program)) {
                    defines.push((symbol, random.u8(..4) == 0));
                }
                uses.extend(random.bool().then_some(symbol));
            }
        }
        // What gold makes of them crashes on the stock loader too.
        let descriptors = if linker == "gold" { "" } else { "-mtls-dialect=gnu2" };
        let tls_models = ["", "", "-ftls-model=initial-exec", descriptors];
        let mut choices: Vec<&[&str]> = vec![
            &["-O0", "-O1"],
            &["", "", "-fno-plt"],
            &["-Wl,-z,lazy", "-Wl,-z,now"],
            &["-Wl,-z,relro", "-Wl,-z,relro", "-Wl,-z,norelro"],
            &["-Wl,--hash-style=gnu", "-Wl,--hash-style=sysv", "-Wl,--hash-style=both"],
            &["-Wl,--enable-new-dtags", "-Wl,--disable-new-dtags"],
            &["-Wl,--build-id", "-Wl,--build-id=none"],
            &["", "", "", "-Wl,-z,max-page-size=0x10000"],
        ];
        match is_program {
            true => choices.push(&["-fPIE -pie", "-fPIC -pie", "-fno-pie -no-pie"]),
            false => choices.extend::<[&[&str]; 2]>([
                &tls_models,
                &["", "", "", "-Wl,-Bsymbolic", "-Wl,-Bsymbolic-functions"],
            ]),
        }
        if linker == "bfd" {
            choices.push(&["", "-Wl,-z,pack-relative-relocs", "-Wl,-z,noseparate-code"]);
        }
        Object {
            name: if is_program { "prog".into() } else { format!("lib{index}") },
            version: pick(random, &[None, None, Some("V1"), Some("V2")]).filter(|_| !is_program),
            flags: choices.iter().map(|choice| pick(random, choice)).collect(),
            linker,
            needs,
            defines,
            uses,
            has_resolver,
        }
    }

    /// A library's path from the case's directory.
    pub fn path(&self) -> String {
        format!("{0}/{0}.so", self.name)
    }

    fn has(&self, symbol: Symbol) -> bool {
        self.defines.iter().any(|&(defined, _)| defined == symbol)
    }

    /// `earlier` are the libraries that are built already.
    fn source(&self, earlier: &[Object]) -> String {
        let name = &self.name;
        let mut source = "#define _GNU_SOURCE\n#include <stdio.h>\n".to_owned();
        let mut report = format!("printf(\"{name}:\");\n");
        for &((kind, number), is_weak) in &self.defines {
            source += if is_weak { "__attribute__((weak)) " } else { "" };
            source += &match kind {
                Kind::Function => format!("const char *f{number}(void) {{ return \"{name}\"; }}\n"),
                Kind::Data => format!("const char *d{number} = \"{name}\";\n"),
                Kind::ThreadLocal => format!("__thread const char *t{number} = \"{name}\";\n"),
            };
        }
        for &symbol @ (kind, number) in &self.uses {
            let mut linked = self.needs.iter().filter_map(|&index| earlier.get(index));
            let is_sure = self.has(symbol) || linked.any(|library| library.has(symbol));
            let weak = if is_sure { "" } else { "__attribute__((weak))" };
            let (f, d, t) = (format!("f{number}"), format!("d{number}"), format!("t{number}"));
            let (declaration, values) = match kind {
                Kind::Function => (
                    format!(
                        "{weak} const char *{f}(void);
                        static const char *(*const volatile to_{f})(void) = {f};"
                    ),
                    format!("\" {f}=%s,%s\", {f} ? {f}() : \"-\", to_{f} ? to_{f}() : \"-\""),
                ),
                Kind::Data => (
                    format!(
                        "{weak} extern const char *{d}; static const char **volatile to_{d} = &{d};"
                    ),
                    format!("\" {d}=%s,%d\", to_{d} ? *to_{d} : \"-\", to_{d} == &{d}"),
                ),
                Kind::ThreadLocal if is_sure => {
                    (format!("extern __thread const char *{t};"), format!("\" {t}=%s\", {t}"))
                }
                Kind::ThreadLocal => continue,
            };
            // Linkers disagree on what an undefined weak name means in a program.
            if is_sure || name != "prog" {
                writeln!(source, "{declaration}").unwrap();
                writeln!(report, "printf({values});").unwrap();
            }
        }
        if self.has_resolver {
            source += "static int resolutions;
                static int chosen(void) { return resolutions; }
                static void *resolve(void) { resolutions++; return chosen; }
                static int indirect(void) __attribute__((ifunc(\"resolve\")));\n";
            report += "printf(\" resolutions=%d\", indirect());\n";
        }
        source
            + &format!(
                "void report_{name}(void) {{ {report} puts(\"\"); }}
                __attribute__((constructor)) static void first(void) {{ puts(\"{name} begins\"); }}
                __attribute__((destructor)) static void last(void) {{ puts(\"{name} ends\"); }}\n"
            )
    }
}

impl Graph {
    pub fn random(random: &mut Rng) -> Graph {
        let count = random.usize(2..=6);
        let libraries = (0..count).map(|index| Object::random(random, index, count)).collect();
        Graph { libraries, program: Object::random(random, count, count), steps: Vec::new() }
    }

    /// The libraries that only `dlopen` would load.
    pub fn plugins(&self) -> Vec<&Object> {
        let (mut loaded, mut waiting) = (BTreeSet::new(), self.program.needs.clone());
        while let Some(index) = waiting.pop() {
            if loaded.insert(index) {
                waiting.extend(&self.libraries[index].needs);
            }
        }
        let indices = (0..self.libraries.len()).filter(|index| !loaded.contains(index));
        indices.map(|index| &self.libraries[index]).collect()
    }

    /// Builds `./prog` and its libraries.
    pub fn build(&self, case: &Case) {
        let mut script = "mkdir stubs\n".to_owned();
        let mut stubs = BTreeSet::new();
        for (index, object) in self.libraries.iter().chain([&self.program]).enumerate() {
            let (name, is_program) = (&object.name, index == self.libraries.len());
            let main = if is_program { self.main() } else { String::new() };
            case.write(&format!("{name}.c"), object.source(&self.libraries[..index]) + &main);

            let (origin, mut command) = match is_program {
                true => ("$ORIGIN", "cc -o prog -rdynamic -Wl,--allow-shlib-undefined".into()),
                false => {
                    let (path, soname) = (object.path(), format!("-Wl,-soname,{name}.so"));
                    ("$ORIGIN/..", format!("mkdir {name}; cc -shared -fPIC -o {path} {soname}"))
                }
            };
            let (linker, flags) = (object.linker, object.flags.join(" "));
            write!(command, " -w {name}.c -fuse-ld={linker} {flags} -Wl,--no-as-needed").unwrap();
            if let Some(version) = object.version {
                case.write(version, format!("{version} {{ global: f?; d?; t?; report_*; }};"));
                write!(command, " -Wl,--version-script={version}").unwrap();
            }
            for &needed in &object.needs {
                let library = &self.libraries[needed];
                let other = &library.name;
                let file =
                    if needed < index { library.path() } else { format!("stubs/{other}.so") };
                if needed > index && stubs.insert(needed) {
                    writeln!(script, "ld -shared -soname {other}.so -o {file} -lc").unwrap();
                }
                write!(command, " {file} -Wl,-rpath,'{origin}/{other}'").unwrap();
            }
            writeln!(script, "{command}").unwrap();
        }
        case.sh(&script);
    }

    fn main(&self) -> String {
        let steps = self.steps.join("\n");
        format!("#define STEPS() do {{ {} }} while (0)\n", steps.replace('\n', " \\\n"))
            + include_str!("graph_main.c")
    }
}
