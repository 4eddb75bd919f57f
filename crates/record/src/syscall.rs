//! The loader's system calls, as the recorder classifies and stores them.

/// What a call means. The fields are addresses in the process.
#[derive(Clone, Copy)]
pub enum Syscall {
    Open {
        path: u64,
    },
    Close,
    /// Looks at an open file, whose identity stands for the answer.
    Read,
    /// The same, for its status.
    Examine {
        status: u64,
    },
    Access {
        path: u64,
    },
    Stat {
        path: u64,
        status: u64,
    },
    ReadLink {
        path: u64,
        answer: u64,
    },
    WorkingDirectory {
        answer: u64,
    },
    KernelRelease {
        answer: u64,
    },
    Break,
    Map,
    Protect,
    Unmap,
    Replayed {
        arguments: usize,
    },
    /// Known to fail, on any kernel that a snapshot would be used with.
    Unsupported,
    Print,
    Unknown,
}

#[derive(Clone, Debug)]
pub struct RawCall {
    pub number: i64,
    pub arguments: Vec<u64>,
    pub result: i64,
}
