//! `journalctl -o json`, `json-pretty`, `json-seq` and `export`.
//!
//! `__MONOTONIC_TIMESTAMP` is when journald read an entry. An entry from the kernel's buffer also
//! has the kernel's own time, and one from a socket has the wall-clock time at which it was sent.
//! In the export format, a value with control characters follows its name and a 64-bit length.

use std::fmt::Write;
use std::io::{self, BufRead, Read};

use serde_json::{Map, Value};

use super::{MAX_CHUNK_BYTES, remove_noise};
use crate::line::{Record, parse_decimal};

/// Only the start of a message is ever matched or quoted.
const MAX_VALUE_BYTES: usize = 4096;
/// A larger difference between sending and reading means that the wall clock was set meanwhile.
const MAX_QUEUE_DELAY_US: u64 = 30_000_000;

#[derive(Default)]
struct Entry {
    message: String,
    identifier: String,
    pid: Option<u64>,
    priority: Option<u64>,
    boot_id: String,
    /// The unit that the message is about, and the one that sent it.
    subject_unit: String,
    sender_unit: String,
    is_from_kernel_buffer: bool,
    kernel_time: Option<u64>,
    read_time: Option<u64>,
    read_realtime: Option<u64>,
    sent_realtime: Option<u64>,
}

impl Entry {
    fn set_field(&mut self, name: &[u8], value: &[u8]) {
        let text = || {
            let start = &value[..value.len().min(MAX_VALUE_BYTES)];
            remove_noise(start).trim().replace(['\n', '\r'], " ")
        };
        let number = || text().parse::<u64>().ok();
        match name {
            b"MESSAGE" => self.message = text(),
            b"SYSLOG_IDENTIFIER" => self.identifier = text(),
            b"_COMM" if self.identifier.is_empty() => self.identifier = text(),
            b"_PID" => self.pid = number(),
            b"SYSLOG_PID" => self.pid = self.pid.or(number()),
            b"PRIORITY" => self.priority = number(),
            b"_BOOT_ID" => self.boot_id = text(),
            b"UNIT" => self.subject_unit = text(),
            b"_SYSTEMD_UNIT" => self.sender_unit = text(),
            b"_TRANSPORT" => self.is_from_kernel_buffer = value == b"kernel",
            b"_SOURCE_MONOTONIC_TIMESTAMP" | b"_SOURCE_BOOTTIME_TIMESTAMP" => {
                self.kernel_time = parse_decimal(&text());
            }
            b"__MONOTONIC_TIMESTAMP" => self.read_time = parse_decimal(&text()),
            b"__REALTIME_TIMESTAMP" => self.read_realtime = number(),
            b"_SOURCE_REALTIME_TIMESTAMP" => self.sent_realtime = number(),
            _ => {}
        }
    }

    fn from_json(json: &[u8]) -> Option<Self> {
        let mut entry = Self::default();
        for (name, value) in serde_json::from_slice::<Map<String, Value>>(json).ok()? {
            let bytes = match value {
                Value::String(text) => text.into_bytes(),
                Value::Number(number) => number.to_string().into_bytes(),
                // An array holds the values of a repeated field, or the bytes of a binary one.
                Value::Array(items) => match items.first().and_then(Value::as_str) {
                    Some(first) => first.into(),
                    None => items.iter().filter_map(Value::as_u64).map(|byte| byte as u8).collect(),
                },
                _ => continue,
            };
            entry.set_field(name.as_bytes(), &bytes);
        }
        Some(entry)
    }

    fn get_sent_time(&self) -> Option<u64> {
        let queue_delay = self.read_realtime.zip(self.sent_realtime);
        let queue_delay = queue_delay.and_then(|(read, sent)| read.checked_sub(sent));
        let queue_delay = queue_delay.filter(|delay| *delay <= MAX_QUEUE_DELAY_US).unwrap_or(0);
        self.read_time.map(|read_time| read_time.checked_sub(queue_delay).unwrap_or(read_time))
    }
}

#[derive(Default)]
pub struct JournalConverter {
    /// The byte that ends each line of the input.
    line_end: u8,
    /// The export entry, or the text of the `json-pretty` entry, that is being read.
    export_entry: Option<Entry>,
    pretty_json: Vec<u8>,
    /// Input lines consumed since the last output, which keep the line numbers equal.
    pending_line_count: usize,
    boot_id: String,
    pub uptime_us: u64,
    pub damaged_entry_count: usize,
}

impl JournalConverter {
    pub fn new(line_end: u8) -> Self {
        Self { line_end, ..Self::default() }
    }

    /// Returns whether `line` is part of a journal entry. Appends each finished entry to `output`.
    /// A binary value is read from `reader`.
    pub fn convert(
        &mut self,
        line: &[u8],
        reader: &mut impl BufRead,
        output: &mut String,
    ) -> io::Result<bool> {
        let content = line.strip_prefix(b"\x1e").unwrap_or(line).trim_ascii();
        // In an array, as `jq -s` prints it, a comma follows each entry.
        let is_json = !self.pretty_json.is_empty() || content.starts_with(b"{");
        let without_comma =
            content.strip_suffix(b",").filter(|rest| is_json && rest.ends_with(b"}"));
        let content = without_comma.unwrap_or(content);
        if content.starts_with(b"__CURSOR=") {
            self.flush(output);
            self.export_entry = Some(Entry::default());
        }
        if self.export_entry.is_some() && self.read_export_field(content, reader)? {
            self.pending_line_count += 1;
            return Ok(true);
        }
        let continues_json = !self.pretty_json.is_empty()
            && self.pretty_json.len() < MAX_CHUNK_BYTES as usize
            && matches!(content.first(), None | Some(b'"' | b'}' | b']' | b'0'..=b'9'));
        if !continues_json {
            self.flush(output);
        }
        if !continues_json
            && content != b"{"
            && !content.starts_with(b"{\"")
            && !content.starts_with(b"{ \"")
        {
            return Ok(false);
        }
        self.pretty_json.extend_from_slice(content);
        self.pending_line_count += 1;
        if content == b"}" || (!continues_json && content != b"{") {
            self.flush(output);
        }
        Ok(true)
    }

    /// Returns whether `content` belongs to the current export entry.
    fn read_export_field(&mut self, content: &[u8], reader: &mut impl BufRead) -> io::Result<bool> {
        let mut parts = content.splitn(2, |byte| *byte == b'=');
        let name = parts.next().unwrap_or_default();
        let is_name = name.iter().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        let Some(entry) = self.export_entry.as_mut().filter(|_| is_name) else { return Ok(false) };
        if let Some(value) = parts.next() {
            entry.set_field(name, value);
        } else if !name.is_empty() {
            // Text in place of a length has no zero bytes, and is left for the next line.
            let mut length = [0; 8];
            if reader.fill_buf()?.get(7).is_some_and(|byte| *byte != 0)
                || reader.read_exact(&mut length).is_err()
            {
                return Ok(true);
            }
            let mut source = reader.take(u64::from_le_bytes(length));
            let mut value = Vec::new();
            (&mut source).take(MAX_VALUE_BYTES as u64).read_to_end(&mut value)?;
            io::copy(&mut source, &mut io::sink())?;
            entry.set_field(name, &value);
            let newline_count = length.iter().chain(&value).filter(|byte| **byte == b'\n').count();
            self.pending_line_count += newline_count + reader.skip_until(self.line_end)?.min(1);
        }
        Ok(true)
    }

    /// Appends the entry that is being read, if any, to `output`.
    pub fn flush(&mut self, output: &mut String) {
        if self.pending_line_count == 0 {
            return;
        }
        let json = std::mem::take(&mut self.pretty_json);
        match self.export_entry.take().or_else(|| Entry::from_json(&json)) {
            Some(entry) if entry.read_time.is_some() => self.write_entry(entry, output),
            // Other JSON, as a program may print on the console, is no journal entry.
            _ if !json.is_empty() && !json.windows(3).any(|start| start == b"\"__") => {}
            _ => self.damaged_entry_count += 1,
        }
        output.extend(std::iter::repeat_n('\n', std::mem::take(&mut self.pending_line_count)));
    }

    fn write_entry(&mut self, entry: Entry, output: &mut String) {
        if !entry.boot_id.is_empty() && entry.boot_id != self.boot_id {
            if !self.boot_id.is_empty() {
                // The separator of journalctl's text formats. A carriage return adds no line number.
                output.push_str("-- Reboot --\r");
            }
            self.boot_id.clone_from(&entry.boot_id);
        }
        self.uptime_us = entry.read_time.unwrap_or_default();
        let text = match (entry.identifier.as_str(), entry.pid) {
            ("kernel" | "", _) => entry.message.clone(),
            (identifier, Some(pid)) => format!("{identifier}[{pid}]: {}", entry.message),
            (identifier, None) => format!("{identifier}: {}", entry.message),
        };
        let record = Record {
            is_kernel: entry.is_from_kernel_buffer,
            level: entry.priority,
            kernel_time: entry.kernel_time.filter(|_| entry.is_from_kernel_buffer),
            monotonic_time: entry.get_sent_time(),
            text: &text,
            unit: if entry.pid == Some(1) { &entry.subject_unit } else { &entry.sender_unit },
        };
        write!(output, "{record}").expect("writing to a String cannot fail");
    }
}
