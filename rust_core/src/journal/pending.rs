//! Whether a run has a step that someone may have to decide, so that the index can list such runs.
//!
//! This is on the path of every append, so it looks only at how a payload begins.

use std::collections::HashMap;

/// By path, each request for approval (`false`) and each write with no known outcome (`true`).
#[derive(Default)]
pub struct Pending(HashMap<String, bool>);

impl Pending {
    pub fn any(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn follow(&mut self, r#type: &str, path: &str, payload: &[u8]) {
        match r#type {
            "asked" => _ = self.0.insert(path.into(), false),
            "started" if payload.starts_with(b"{\"effect\":\"write\"") => {
                _ = self.0.insert(path.into(), true)
            }
            _ if self.0.is_empty() => {}
            "failed" if payload.starts_with(b"{\"error\":{\"kind\":\"unknown\"") => {}
            "entered" | "finished" | "failed" | "decided" => _ = self.0.remove(path),
            "completed" | "terminated" => self.0.retain(|_, writes| *writes),
            _ => {}
        }
    }
}
