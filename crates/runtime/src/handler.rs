//! What differs between the two activation modes. It is one type, so that the stages of a start are
//! compiled once.

use forelink_format::activity::Event;
use forelink_format::bindings::Offsets;
use forelink_format::name::Name;
use forelink_format::snapshot::Header;
use forelink_format::{Miss, Reason};

use crate::call_log::CallLog;
use crate::output::exit_with_miss;
use crate::run_handler::RunHandler;
use crate::stack::Stack;

pub struct Handler<'a> {
    pub stack: &'a Stack,
    pub is_hit_required: bool,
    /// `None` on an enabled system, where a start writes nothing.
    pub run: Option<&'a RunHandler<'a>>,
}

impl Handler<'_> {
    /// Called when neither a snapshot nor bindings hit. If it returns, the stock loader goes on.
    pub fn handle_miss(&self, miss: Miss) {
        if let Some(run) = self.run {
            run.request_rebuild(miss.reason);
            run.log_event(Event::from_miss(miss.reason));
        }
        if self.is_hit_required {
            exit_with_miss(self.stack, miss);
        }
    }

    /// Called for a snapshot that exists and misses, before bindings are tried in its place.
    pub fn handle_stale_snapshot(&self, reason: Reason) {
        self.run.inspect(|run| run.request_rebuild(reason));
    }

    /// Called before the first constructor of a start that hits.
    pub fn handle_hit(&self, event: Event) {
        self.run.inspect(|run| run.log_event(event));
    }

    /// Returns the offsets with which to watch for `dlopen` calls that nothing has learned yet.
    pub fn get_watched_offsets(&self, header: &Header) -> Option<Offsets> {
        let is_watched = self.run?.is_direct || header.is_dlopen_likely != 0;
        Some(header.dlopen_offsets).filter(|offsets| is_watched && offsets.auditors != 0)
    }

    /// Returns a log for the later `dlopen` calls, if they are counted or learned. `calls_file` names
    /// the file for them, in `cache`.
    pub fn create_call_log(&self, cache: &[u8], calls_file: Name<48>) -> Option<CallLog> {
        self.run?.create_call_log(cache, calls_file)
    }

    /// Makes the runtime's code independent of the cache, so that it may run during later `dlopen`
    /// calls. Returns false if that is impossible.
    pub fn make_code_permanent(&self) -> bool {
        self.run.is_none_or(RunHandler::make_code_permanent)
    }
}
