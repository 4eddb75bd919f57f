//! Recognizes a recorded load while ld.so carries it out.
//!
//! The hooks stand in ld.so's list of auditors, though none is loaded. With only these two set, it
//! touches the audit state of no object but those that it maps from then on, which have room for it.
//!
//! Nothing here is unmapped: ld.so may not need `munmap`, so a seccomp filter may kill for it.
//!
//! No hook comes between a load's last mapping and its first relocation. But once every name that
//! the load needs leads to a loaded object, nothing more can be mapped, and the scope is settled.

use forelink_check::arch::page_size;
use forelink_check::system;
use forelink_format::activity::{Event, Outcome};
use forelink_format::bindings::*;
use forelink_format::name::Name;
use forelink_format::{Reason, name};
use linux_raw_sys::auxvec::AT_SYSINFO_EHDR;
use linux_raw_sys::general::MAP_FIXED;

use crate::arch;
use crate::bindings_file::BindingsFile;
use crate::call_log::CallLog;
use crate::link_map::LinkMap;
use crate::loader::Loader;
use crate::memory::WRITABLE;
use crate::output::print;
use crate::policy::CallPolicy;
use crate::replay::Replay;
use crate::scope::{LiveLoad, Match, Matcher, list_new_members};
use crate::stack::Stack;

/// Counting a load with fewer slots would cost a noticeable part of what it saves.
const MIN_LOGGED_SLOTS: u64 = 1000;

/// Distinguishes the cookie of an object that `dlopen` was asked for. An object from before the hooks
/// has no cookie, and `on_close` then gets the address of unrelated bytes.
const ROOT_MARK: u64 = 0xf07e_11c4_0000_0000;

/// A load that is under way, and that may be a recorded one.
#[derive(Clone, Copy)]
struct Progress {
    root: LinkMap,
    shape: u64,
    /// The newest object that was counted, and how many that makes.
    last: LinkMap,
    count: usize,
    /// No recorded load can be complete with fewer objects.
    min_count: usize,
}

/// What is known of a load after one more object.
enum LoadState {
    Undecided,
    /// With `is_partial`, ld.so relocates some objects that could be recorded too.
    Hit {
        is_partial: bool,
    },
    Unrecorded,
    /// It cannot be replayed, whatever is recorded.
    Unsupported,
}

/// What the hooks do at each `dlopen` call.
pub struct DlopenWatch {
    pub offsets: Offsets,
    pub file: Option<BindingsFile>,
    pub log: Option<CallLog>,
}

/// The content of the spare page.
#[repr(C)]
struct SparePage {
    replay: Replay,
    interface: Interface,
    hooks: Hooks,
}

const _: () = assert!(size_of::<SparePage>() <= 4096);

fn get_spare_page() -> *mut SparePage {
    arch::spare_page() as *mut SparePage
}

pub struct Hooks {
    watch: DlopenWatch,
    cache: Name<1024>,
    /// Created when the first load begins.
    matcher: Option<Result<Matcher, Reason>>,
    vdso: u64,
    is_start: bool,
    reports: bool,
    progress: Option<Progress>,
    /// The object that was closed last. ld.so passes over it, though it may still be listed.
    closed: u64,
    /// Of the latest replay.
    slot_count: u64,
}

impl Hooks {
    /// # Safety
    /// They must be active, and only the holder of ld.so's lock may use them.
    unsafe fn get() -> &'static mut Hooks {
        // SAFETY: guaranteed by the caller.
        unsafe { &mut (*get_spare_page()).hooks }
    }

    /// Gives ld.so an auditor that has no hooks yet. Returns false if there is no memory for it.
    ///
    /// # Safety
    /// There must be one thread, and ld.so's RELRO range must still be writable.
    pub unsafe fn register(loader: Loader, offsets: &Offsets) -> bool {
        let (page, list) = (get_spare_page(), (loader.base + offsets.auditors) as *mut u64);
        // SAFETY: the page is there for this, and `offsets` were observed in this loader.
        unsafe {
            let is_mapped =
                system::map(page as u64, page_size(), WRITABLE, MAP_FIXED, None).is_ok();
            if is_mapped {
                list.write(&raw const (*page).interface as u64);
                list.add(1).cast::<u32>().write(1);
            }
            is_mapped
        }
    }

    fn new(watch: DlopenWatch, cache: &[u8], stack: &Stack, is_start: bool) -> Hooks {
        let reports = !is_start && stack.values(name::REPORT_VARIABLE).any(|it| it == b"dlopen");
        let vdso = stack.auxiliary(AT_SYSINFO_EHDR);
        Hooks {
            watch,
            cache: *Name::default().push(cache),
            matcher: None,
            vdso,
            is_start,
            reports,
            progress: None,
            closed: 0,
            slot_count: 0,
        }
    }

    /// # Safety
    /// [`Hooks::register`] must have succeeded, and there must be one thread.
    unsafe fn activate(self) {
        let mut interface = Interface::default();
        interface[ON_OPEN] = on_open as *const () as u64;
        interface[ON_CLOSE] = on_close as *const () as u64;
        // SAFETY: the spare page is writable by now.
        unsafe {
            get_spare_page().write(SparePage { replay: Replay::default(), interface, hooks: self })
        }
    }

    /// Replays the bindings in `file` during the start.
    ///
    /// # Safety
    /// ld.so must not have begun.
    #[inline(never)]
    pub unsafe fn install_for_start(
        mut file: BindingsFile,
        cache: &[u8],
        loader: Loader,
        stack: &Stack,
    ) -> Result<(), Reason> {
        let (offsets, matcher) = (file.offsets, Some(Ok(Matcher::read(&mut file, cache)?)));
        let watch = DlopenWatch { offsets, file: Some(file), log: None };
        let hooks = Hooks { matcher, ..Hooks::new(watch, cache, stack, true) };
        // SAFETY: guaranteed by the caller.
        unsafe { Hooks::register(loader, &offsets).then(|| hooks.activate()) }
            .ok_or(Reason::CallFailed)
    }

    /// Ends a start. If it hit, returns the number of slots that were written. ld.so is left with an
    /// auditor that has no hooks.
    ///
    /// # Safety
    /// [`Hooks::install_for_start`] must have succeeded, and ld.so must have finished.
    pub unsafe fn finish_start(policy: &CallPolicy) -> Option<u64> {
        // SAFETY: guaranteed by the caller. Without hooks, nothing reads the file's copy again.
        unsafe {
            (*get_spare_page()).interface = Interface::default();
            if let Some(file) = &mut Hooks::get().watch.file {
                file.release_copy(policy);
            }
            Replay::get().has_begun().then_some(Hooks::get().slot_count)
        }
    }

    /// # Safety
    /// As for [`Hooks::activate`], and ld.so must have loaded the start's objects.
    #[inline(never)]
    pub unsafe fn watch_dlopen(watch: DlopenWatch, cache: &[u8], stack: &Stack) {
        // SAFETY: guaranteed by the caller.
        unsafe { Hooks::new(watch, cache, stack, false).activate() }
    }

    fn handle_open(&mut self, replay: &mut Replay, map: LinkMap, cookie: *mut u64) {
        let offsets = &{ self.watch.offsets };
        if self.closed == map.address() {
            self.closed = 0;
        }
        if let Some(Ok(matcher)) = &mut self.matcher {
            matcher.forget_address(map);
        }
        let is_root = match self.is_start {
            true => self.progress.is_none() && !replay.has_begun(),
            false => map.own_scope_position(offsets).is_some(),
        };
        if is_root {
            let root = if self.is_start { map.head() } else { map };
            let shape = shape(root.segments(offsets));
            self.progress = Some(Progress { root, shape, last: root, count: 1, min_count: 1 });
            if let Some(log) = &mut self.watch.log {
                log.add_open(root, offsets);
                // SAFETY: the cookie of an object that ld.so has just mapped is the auditor's to set.
                unsafe { cookie.write(map.address() ^ ROOT_MARK) };
            }
        }
        if self.progress.is_none() {
            return;
        }
        match self.advance_load(replay).unwrap_or(LoadState::Unrecorded) {
            LoadState::Undecided => return,
            // The next object would count as the first of another start.
            LoadState::Unrecorded | LoadState::Unsupported if self.is_start => return,
            LoadState::Unrecorded | LoadState::Hit { is_partial: true } => {
                self.watch.log.iter_mut().for_each(CallLog::report_miss)
            }
            LoadState::Hit { .. } | LoadState::Unsupported => {}
        }
        self.progress = None;
    }

    /// Counts the newest objects, and begins the replay if they complete a recorded load.
    fn advance_load(&mut self, replay: &mut Replay) -> Option<LoadState> {
        let (offsets, cache) = (&{ self.watch.offsets }, self.cache.as_c_str().to_bytes());
        let (file, progress) = (self.watch.file.as_mut()?, self.progress.as_mut()?);
        let matcher =
            self.matcher.get_or_insert_with(|| Matcher::read(file, cache)).as_mut().ok()?;
        let (bindings, vdso, is_start) = (matcher.bindings, self.vdso, self.is_start);
        let is_file =
            move |map: &LinkMap| (map.segments(offsets).as_ptr() as u64).wrapping_sub(vdso) >= 4096;
        for newer in progress.last.onwards().skip(1).filter(is_file) {
            (progress.last, progress.count) = (newer, progress.count + 1);
            let shape = shape(newer.segments(offsets));
            if !is_start {
                bindings.objects.iter().find(|object| object.shape == shape)?;
            }
        }
        let Progress { root, shape, count, min_count, .. } = *progress;
        if count < min_count {
            return Some(LoadState::Undecided);
        }
        let head = root.head();
        let is_closing = self.closed != 0 && head.onwards().any(|it| it.address() == self.closed);
        if is_closing || replay.is_in_use() {
            return Some(LoadState::Unsupported);
        }
        let is_deep = !is_start && root.own_scope_position(offsets) == Some(0);
        let global = if is_start { &[] } else { head.search_list(offsets) };
        // A start's objects are known by their order, and those of a `dlopen` by their names.
        let ordered_count = if is_start { count } else { 1 };
        let ordered = root.onwards().filter(is_file).take(ordered_count);
        let candidates =
            bindings.loads.iter().filter(|it| (it.root, it.is_deep != 0) == (shape, is_deep));
        let mut min_missing_count = usize::MAX;
        for load in candidates {
            let recorded_count = load.local_count as usize;
            if recorded_count < count {
                continue;
            }
            if is_start && recorded_count > count {
                min_missing_count = min_missing_count.min(recorded_count - count);
                continue;
            }
            let Some((global, added_global)) = global.split_at_checked(load.global_count as usize)
            else {
                continue;
            };
            let live = LiveLoad { global, added_global, root, count };
            let Ok(body) = file.read_body(cache, load) else { continue };
            let found = match matcher.find_members(&body, &live, ordered.clone()) {
                Some(Match::Complete(found)) => found,
                Some(Match::Incomplete { missing_count }) => {
                    min_missing_count = min_missing_count.min(missing_count);
                    continue;
                }
                None => continue,
            };
            // SAFETY: each member was found, and ld.so has yet to relocate the new ones.
            if unsafe { replay.begin(&body, found, root, is_start) }.is_none() {
                return Some(LoadState::Unsupported);
            }
            if self.reports {
                print(name::HIT_REPORT.as_bytes(), root.name().to_bytes());
                print(b"\n", b"");
            }
            let mut members = list_new_members(body.members, found).map(|it| it.0);
            let slot_count = members
                .clone()
                .map(|it| u64::from(it.data.slots.count + it.calls.slots.count))
                .sum();
            self.slot_count = slot_count;
            if let Some(log) = self.watch.log.as_ref().filter(|_| slot_count >= MIN_LOGGED_SLOTS) {
                log.log_event(Event::from_hit(Outcome::DlopenHit, slot_count));
            }
            let is_partial = members.any(|member| member.coverage != Coverage::Recorded);
            return Some(LoadState::Hit { is_partial });
        }
        progress.min_count = count.saturating_add(min_missing_count);
        (min_missing_count != usize::MAX).then_some(LoadState::Undecided)
    }
}

extern "C" fn on_open(map: LinkMap, namespace: i64, cookie: *mut u64) -> u32 {
    // SAFETY: ld.so found this function in the installed hooks, and holds its lock.
    let (hooks, replay) = unsafe { (Hooks::get(), Replay::get()) };
    match namespace {
        0 => hooks.handle_open(replay, map, cookie),
        _ => hooks.progress = None,
    }
    0
}

extern "C" fn on_close(cookie: *const u64) -> u32 {
    // SAFETY: as in `on_open`, except at `exit`, where another thread may be in a load. These
    // stores can then only make that one miss.
    let (hooks, replay) = unsafe { (Hooks::get(), Replay::get()) };
    (hooks.closed, hooks.progress) = (cookie as u64 - hooks.watch.offsets.cookie, None);
    replay.closed(hooks.closed);
    // SAFETY: even without a cookie the address is readable: the object's names follow its link map,
    // and ld.so's own cookies are static. A marked cookie lies in the link map of a loaded object.
    unsafe {
        if let Some(log) = hooks.watch.log.as_mut().filter(|_| *cookie == hooks.closed ^ ROOT_MARK)
        {
            log.add_close(LinkMap::from_address(hooks.closed));
        }
    }
    0
}
