//! The inside of one cache's JSON object, edited in place.
//!
//! Invariant: `bytes` is a run of members, `,"id":row`, with only spaces between them, and the first member has a
//! space for its comma. Every byte that differs from the last [`Rows::take_changes`] lies in a range of `changes`,
//! where the bytes past the end count as spaces.

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::{DefaultHashBuilder, HashTable};

/// Where a member lies, from its comma to the end of its row. The id is read from there rather than stored again.
/// 32 bits are enough: a cache leaves the document long before it has 4 GiB.
#[derive(Clone, Copy)]
struct Slot {
    start: u32,
    end: u32,
}

impl Slot {
    fn new(range: &Range<usize>) -> Self {
        Self { start: range.start as u32, end: range.end as u32 }
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// A JSON string cannot be a prefix of another, so this is an exact match.
    fn has_key(self, key: &[u8], bytes: &[u8]) -> bool {
        bytes[self.start as usize + 1..].starts_with(key)
    }
}

/// Every `key` here is an id as a JSON string, quotes included.
#[derive(Default)]
pub(super) struct Rows {
    bytes: Vec<u8>,
    index: HashTable<Slot>,
    hasher: DefaultHashBuilder,
    /// Where the member without a comma starts.
    first: usize,
    /// The part of `bytes` that is not padding.
    member_bytes: usize,
    changes: Vec<Range<usize>>,
    /// Bytes added at the end since the owner last reset this: a forecast of the room that will be needed.
    pub(super) growth: usize,
}

impl Rows {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn count(&self) -> usize {
        self.index.len()
    }

    /// The size without padding.
    pub(super) fn json_bytes(&self) -> usize {
        self.member_bytes.saturating_sub(1)
    }

    pub(super) fn take_changes(&mut self) -> impl Iterator<Item = Range<usize>> {
        self.changes.drain(..)
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let member = self.index.find(self.hasher.hash_one(key), |slot| slot.has_key(key, &self.bytes))?.range();
        Some(&self.bytes[member.start + key.len() + ",:".len()..member.end])
    }

    pub(super) fn put(&mut self, key: &[u8], json: &[u8]) {
        let hash = self.hasher.hash_one(key);
        let Some(slot) = self.index.find_mut(hash, |slot| slot.has_key(key, &self.bytes)) else {
            return self.append(hash, key, json, 0);
        };
        let old = slot.range();
        let row_start = old.start + key.len() + ",:".len();
        if self.bytes[row_start..old.end] == *json {
            return;
        }
        let new = old.start..row_start + json.len();
        let mut taken_over = self.bytes[old.end..].iter().take(new.end.saturating_sub(old.end));
        if !taken_over.all(|&byte| byte == b' ') {
            self.delete(key);
            // A row that grew once tends to grow again.
            return self.append(hash, key, json, new.len() / 8 + 2);
        }
        *slot = Slot::new(&new);
        if new.end > self.bytes.len() {
            self.growth += new.end - self.bytes.len();
            self.bytes.resize(new.end, b' ');
        }
        let changed = row_start..old.end.max(new.end);
        self.bytes[row_start..new.end].copy_from_slice(json);
        self.bytes[new.end..changed.end].fill(b' ');
        self.member_bytes = self.member_bytes - old.len() + new.len();
        self.record(changed);
        self.limit_waste();
    }

    pub(super) fn delete(&mut self, key: &[u8]) {
        let hash = self.hasher.hash_one(key);
        let Ok(entry) = self.index.find_entry(hash, |slot| slot.has_key(key, &self.bytes)) else { return };
        let member = entry.remove().0.range();
        self.bytes[member.clone()].fill(b' ');
        self.member_bytes -= member.len();
        self.record(member.clone());
        // `first` only moves forward between compactions, so no space is scanned twice.
        if member.start == self.first
            && let Some(next) = self.next_member(member.end)
        {
            self.first = next;
            self.bytes[next] = b' ';
            self.record(next..next + 1);
        }
        self.limit_waste();
    }

    /// Closes the gaps in place. A row keeps a little of the padding it has, so one whose size wavers stays put.
    pub(super) fn compact(&mut self) {
        let old_len = self.bytes.len();
        if old_len == self.member_bytes {
            return;
        }
        let mut next = (!self.index.is_empty()).then_some(self.first);
        let mut end = 0;
        while let Some(start) = next {
            let hash = self.hasher.hash_one(key_at(&self.bytes, start));
            let Some(slot) = self.index.find_mut(hash, |slot| slot.range().start == start) else { break };
            let member = slot.range();
            let moved = end..end + member.len();
            *slot = Slot::new(&moved);
            next = self.next_member(member.end);
            end = moved.end + (next.unwrap_or(old_len) - member.end).min(member.len().div_ceil(16));
            self.bytes.copy_within(member, moved.start);
            self.bytes[moved.end..end].fill(b' ');
        }
        self.first = 0;
        self.bytes.truncate(end);
        self.bytes.shrink_to(end + end / 2);
        self.index.shrink_to(self.index.len() * 2, slot_hasher(&self.hasher, &self.bytes));
        self.record(0..old_len);
    }

    fn append(&mut self, hash: u64, key: &[u8], json: &[u8], padding: usize) {
        let start = self.bytes.len();
        if self.index.is_empty() {
            self.first = start;
        }
        self.bytes.push(if start == self.first { b' ' } else { b',' });
        self.bytes.extend_from_slice(key);
        self.bytes.push(b':');
        self.bytes.extend_from_slice(json);
        let member = start..self.bytes.len();
        self.bytes.resize(member.end + padding, b' ');
        self.index.insert_unique(hash, Slot::new(&member), slot_hasher(&self.hasher, &self.bytes));
        self.member_bytes += member.len();
        self.growth += member.len() + padding;
        self.record(member);
    }

    fn next_member(&self, from: usize) -> Option<usize> {
        memchr::memchr(b',', &self.bytes[from..]).map(|gap| from + gap)
    }

    fn limit_waste(&mut self) {
        if self.bytes.len() > self.member_bytes + self.member_bytes / 2 + 1024 {
            self.compact();
        }
    }

    fn record(&mut self, change: Range<usize>) {
        match self.changes.last_mut() {
            Some(last) if (last.start..=last.end).contains(&change.start) => last.end = last.end.max(change.end),
            _ => self.changes.push(change),
        }
        // This many patches cost more than sending everything, and the list must stay small beside the rows.
        if self.changes.len() > self.bytes.len() / 128 + 64 {
            let end = self.take_changes().map(|change| change.end).max().unwrap_or(0);
            self.changes.push(0..end);
        }
    }
}

fn slot_hasher(hasher: &DefaultHashBuilder, bytes: &[u8]) -> impl Fn(&Slot) -> u64 {
    |slot| hasher.hash_one(key_at(bytes, slot.range().start))
}

/// The key of the member that starts at `start`.
fn key_at(bytes: &[u8], start: usize) -> &[u8] {
    let key = &bytes[start + 1..];
    let mut at = 1;
    while key[at] != b'"' {
        at += if key[at] == b'\\' { 2 } else { 1 };
    }
    &key[..=at]
}
