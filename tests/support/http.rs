//! A client for walcache's HTTP server, plain enough to send what a library would correct.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use serde_json::Value;

use super::{DEADLINE, Port, eventually, holds};

/// An address for `WALCACHE_HTTP`, and requests to it.
pub struct Http(Port);

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub head: String,
    pub body: String,
}

impl Http {
    pub fn reserve() -> Self {
        Self(Port::reserve())
    }

    pub fn port(&self) -> u16 {
        self.0.number
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    /// Waits for the server to listen.
    #[track_caller]
    pub fn connect(&self) -> TcpStream {
        let socket = eventually("the HTTP server", || {
            TcpStream::connect((Ipv4Addr::LOCALHOST, self.port())).map_err(|error| error.to_string())
        });
        socket.set_read_timeout(Some(DEADLINE * 2)).unwrap();
        socket
    }

    #[track_caller]
    pub fn request(&self, method: &str, path: &str, host: &str) -> Reply {
        let (mut socket, mut reply) = (self.connect(), String::new());
        let request = format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
        socket.write_all(request.as_bytes()).unwrap();
        socket.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").expect("an HTTP reply");
        Reply { code: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path, &self.address())
    }

    /// Waits until `path` answers with `code`, and with `words` in the body.
    #[track_caller]
    pub fn comes_to(&self, path: &str, code: u16, words: &str) -> Reply {
        eventually(&format!("{path} to give {code} and {words:?}"), || {
            holds(self.get(path), |reply| reply.code == code && reply.body.contains(words))
        })
    }
}

impl Reply {
    #[track_caller]
    pub fn is(self, code: u16, words: &str) -> Self {
        assert!(self.code == code && self.body.contains(words), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).expect("JSON")
    }
}
