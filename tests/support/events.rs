//! Listening to events, on pub/sub or the stream.

use std::sync::mpsc::{Receiver, channel};

use serde_json::Value;

use super::{Commands, DEADLINE, Redis, Server};

pub type Event = Value;

/// Receives every event of one channel from its creation on. Its thread ends with the server.
pub struct Subscriber {
    messages: Receiver<String>,
}

impl Subscriber {
    pub fn new(server: &Server, name: &str) -> Self {
        let (mut connection, name) = (server.connect(), name.to_owned());
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            connection.set_read_timeout(None).unwrap();
            let mut subscription = connection.as_pubsub();
            subscription.subscribe(&name).unwrap();
            let mut next = Ok(name);
            while next.is_ok_and(|message| sender.send(message).is_ok()) {
                next = subscription.get_message().map(|message| message.get_payload().unwrap());
            }
        });
        // The first message is the thread's own: it says that the subscription stands.
        messages.recv_timeout(DEADLINE).expect("a subscription");
        Self { messages }
    }

    #[track_caller]
    pub fn next(&self) -> Event {
        serde_json::from_str(&self.messages.recv_timeout(DEADLINE).expect("an event")).expect("an event in JSON")
    }

    /// The events up to and including the next one whose `op` is `op`.
    #[track_caller]
    pub fn through(&self, op: &str) -> Vec<Event> {
        let mut events = vec![self.next()];
        while events[events.len() - 1]["op"] != op {
            events.push(self.next());
        }
        events
    }
}

impl Redis {
    /// The events in the stream `key`, oldest first.
    #[track_caller]
    pub fn stream_events(&self, key: &str) -> Vec<Event> {
        let entries: Vec<redis::Value> = self.command(&["XRANGE", key, "-", "+"]);
        let event = |entry| {
            let (_, fields): (String, std::collections::HashMap<String, String>) =
                redis::from_redis_value(entry).unwrap();
            serde_json::from_str(&fields["event"]).expect("an event in JSON")
        };
        entries.into_iter().map(event).collect()
    }
}
