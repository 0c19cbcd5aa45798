//! What takes too long for the pump. Each job is a task, which ends when its handle is dropped.

pub(super) mod collect;
pub(super) mod removal;
pub(super) mod reread;
pub(super) mod survey;
pub(super) mod sync;
pub(super) mod workers;
