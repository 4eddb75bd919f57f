//! The `dlopen` and `dlclose` calls of this process. When a load has no bindings, they are written
//! to the cache, and a background worker has the loader repeat them.

use forelink_check::activity::Activity;
use forelink_check::process_status::ProcessStatus;
use forelink_check::system::{Kernel, Syscalls};
use forelink_format::activity::{Event, Tag};
use forelink_format::bindings::Offsets;
use forelink_format::name::Name;

use crate::link_map::LinkMap;
use crate::memory::allocate_permanently;

/// Later steps are not recorded. Pages that are never written take no memory.
const CAPACITY: u64 = 256 << 10;

/// Each report repeats the earlier steps, so a loop around `dlopen` must not go on reporting. The
/// next start reports what is left.
const MAX_REPORTED_SIZE: usize = 4 << 20;

pub struct CallLog {
    cache: Name<256>,
    user: u32,
    /// Empty if calls are only counted.
    file_name: Name<48>,
    /// The number of seccomp filters that the user has declared to allow the optional calls. A
    /// thread's filters only grow, so an equal number later means the same filters.
    declared_filter_count: Option<u64>,
    buffer: &'static mut [u8],
    length: usize,
    reported_size: usize,
    /// How many objects of the global scope are accounted for.
    global_count: usize,
}

impl CallLog {
    pub fn new(
        activity: Activity,
        file_name: Name<48>,
        declared_filter_count: Option<u64>,
    ) -> Self {
        let (cache, user) = (*Name::default().push(activity.cache), activity.user);
        let (buffer, length, reported_size, global_count) = Default::default();
        CallLog {
            cache,
            user,
            file_name,
            declared_filter_count,
            buffer,
            length,
            reported_size,
            global_count,
        }
    }

    pub fn is_learning(&self) -> bool {
        !self.file_name.as_c_str().is_empty()
    }

    pub fn add_open(&mut self, root: LinkMap, offsets: &Offsets) {
        let global = root.head().search_list(offsets);
        if self.buffer.is_empty() {
            self.buffer = allocate_permanently(CAPACITY).unwrap_or_default();
            // Only a load can add to the global scope, and this is the first.
            self.global_count = global.len();
        }
        for &map in global.iter().skip(self.global_count) {
            self.add_step(Tag::MakeGlobal, map);
        }
        self.global_count = global.len();
        let is_deep = root.own_scope_position(offsets) == Some(0);
        self.add_step(if is_deep { Tag::OpenDeep } else { Tag::Open }, root);
    }

    /// At `exit` ld.so calls this without its lock, so it reads nothing but `map`.
    pub fn add_close(&mut self, map: LinkMap) {
        self.add_step(Tag::Close, map);
    }

    fn add_step(&mut self, tag: Tag, map: LinkMap) -> Option<()> {
        let (name, unused) = (map.name().to_bytes_with_nul(), self.buffer.get_mut(self.length..)?);
        let (first, rest) = unused.split_first_mut()?;
        *first = tag as u8;
        // To open an object by a relative name, ld.so has just called `getcwd` too.
        let directory_length = match (name.first()?, tag) {
            (b'/', _) => 0,
            (_, Tag::Open | Tag::OpenDeep) => {
                let directory = Kernel::UNRESTRICTED.get_working_directory(rest.first_chunk_mut()?);
                let length = directory.ok()?.len();
                *rest.get_mut(length)? = b'/';
                length + 1
            }
            _ => 0,
        };
        rest.get_mut(directory_length..)?.get_mut(..name.len())?.copy_from_slice(name);
        self.length += 1 + directory_length + name.len();
        Some(())
    }

    /// Writes all steps so far.
    pub fn report_miss(&mut self) {
        self.reported_size = self.reported_size.saturating_add(self.length);
        let is_reported = self.is_learning() && self.reported_size <= MAX_REPORTED_SIZE;
        if let Some(activity) = is_reported.then(|| self.get_activity()).flatten() {
            let steps = self.buffer.get(..self.length).unwrap_or_default();
            activity.append_calls(self.file_name.as_c_str(), steps);
        }
    }

    pub fn log_event(&self, event: Event) {
        self.get_activity().inspect(|activity| activity.log_event(event));
    }

    /// Returns `None` if this thread has a filter that may forbid writing.
    fn get_activity(&self) -> Option<Activity<'_>> {
        let status = ProcessStatus::read_thread(&Kernel::UNRESTRICTED);
        let is_declared =
            status.filter_count.is_some() && status.filter_count == self.declared_filter_count;
        let activity = Activity { cache: self.cache.as_c_str().to_bytes(), user: self.user };
        (status.is_unfiltered() || is_declared).then_some(activity)
    }
}
