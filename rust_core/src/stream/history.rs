//! Checks and encodes messages that the caller keeps, so that every call has exactly one result.

use super::messages::{Call, assistant_message, text_message, tool_message};

/// The position of the message at fault, and what is wrong with it.
pub type Fault = (usize, String);

#[derive(Default)]
pub struct History {
    system: Vec<Vec<u8>>,
    turns: Vec<Vec<u8>>,
    /// The ids that await a result, and the position of the message that made those calls.
    open: Vec<String>,
    opened_at: usize,
}

impl History {
    pub fn system(&mut self, text: &str) {
        self.system.push(text_message("system", text));
    }

    pub fn user(&mut self, message: Vec<u8>) -> Result<(), Fault> {
        self.settled()?;
        self.turns.push(message);
        Ok(())
    }

    pub fn assistant(&mut self, at: usize, text: &str, calls: Vec<Call>) -> Result<(), Fault> {
        self.settled()?;
        self.turns.push(assistant_message(text, &calls));
        self.opened_at = at;
        for call in calls {
            if self.open.contains(&call.id) {
                return Err((at, format!("two tool calls have the id {:?}; give each its own", call.id)));
            }
            self.open.push(call.id);
        }
        Ok(())
    }

    pub fn result(&mut self, at: usize, id: &str, content: &str) -> Result<(), Fault> {
        let Some(position) = self.open.iter().position(|open| open == id) else {
            return Err((
                at,
                format!("the result for {id:?} answers no open tool call; put it after its call, once"),
            ));
        };
        self.open.remove(position);
        self.turns.push(tool_message(id, content));
        Ok(())
    }

    /// The messages, with the system ones first.
    pub fn finish(mut self) -> Result<Vec<Vec<u8>>, Fault> {
        self.settled()?;
        self.system.append(&mut self.turns);
        Ok(self.system)
    }

    fn settled(&self) -> Result<(), Fault> {
        let Some(id) = self.open.first() else { return Ok(()) };
        Err((
            self.opened_at,
            format!("the tool call {id:?} has no result; add a tool message for it, or drop it"),
        ))
    }
}
