//! Waiting on conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Long enough for a busy machine: only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// Polls until `condition` gives `Ok`. Past the deadline it panics with the last `Err`.
#[track_caller]
pub fn eventually<T>(what: &str, condition: impl FnMut() -> Result<T, String>) -> T {
    eventually_within(DEADLINE, what, condition)
}

#[track_caller]
pub fn eventually_within<T>(limit: Duration, what: &str, mut condition: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match condition() {
            Ok(value) => return value,
            Err(mismatch) if start.elapsed() > limit => panic!("waited {limit:?} for {what}: {mismatch}"),
            // Slower with time, so that polling does not starve what it waits for.
            Err(_) => {
                std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(250)));
            }
        }
    }
}

/// `assert_eq!` as a condition.
#[expect(clippy::needless_pass_by_value, reason = "callers pass temporaries, as they do to assert_eq!")]
pub fn equal<A: PartialEq<B> + Debug, B: Debug>(actual: A, expected: B) -> Result<(), String> {
    if actual == expected { Ok(()) } else { Err(format!("expected {expected:?}, found {actual:?}")) }
}

/// `value` if it passes `test`, as a condition.
pub fn holds<T: Debug>(value: T, test: impl FnOnce(&T) -> bool) -> Result<T, String> {
    if test(&value) { Ok(value) } else { Err(format!("found {value:?}")) }
}
