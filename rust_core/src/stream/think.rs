//! Keeps reasoning apart from text, whether it comes in a field of its own or between `<think>` tags.
//!
//! What may be the start of a tag is held back until the next delta settles it.

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Tags {
    #[default]
    Paired,
    /// The template put the opening tag in the prompt, so the reply begins as reasoning.
    Open,
    /// As `Paired` until a JSON object begins: a tag inside one is part of its data.
    BeforeJson,
    /// Tags are ordinary text.
    Off,
}

/// A growing string, and how much of it has been handed on.
#[derive(Default)]
pub struct Channel {
    pub all: String,
    delivered: usize,
}

impl Channel {
    pub fn fresh(&mut self) -> &str {
        let from = std::mem::replace(&mut self.delivered, self.all.len());
        &self.all[from..]
    }
}

#[derive(Default)]
pub struct Splitter {
    pub text: Channel,
    pub reasoning: Channel,
    pub thinking: bool,
    tags: Tags,
    /// Reasoning has been told from text, so a later closing tag says nothing of what came before it.
    reasoned: bool,
    held: String,
    /// White space is not text until something follows it.
    blank: String,
}

impl Splitter {
    pub fn new(tags: Tags) -> Self {
        Self { tags, thinking: tags == Tags::Open, ..Self::default() }
    }

    pub fn reasoning_field(&mut self, piece: &str) {
        // A server that fills the field has dealt with the opening tag itself.
        self.thinking &= self.reasoned;
        self.reasoned = true;
        self.reasoning.all.push_str(piece);
    }

    pub fn content(&mut self, piece: &str) {
        if self.tags == Tags::Off || (self.held.is_empty() && !piece.contains('<')) {
            return self.put(piece);
        }
        let joined = std::mem::take(&mut self.held) + piece;
        let mut rest = &joined[..];
        while let Some(at) = rest.find('<') {
            self.put(&rest[..at]);
            rest = &rest[at..];
            if self.tags == Tags::Off {
                break;
            } else if let Some(tag) = [OPEN, CLOSE].into_iter().find(|tag| rest.starts_with(tag)) {
                self.tag(tag == OPEN);
                rest = &rest[tag.len()..];
            } else if OPEN.starts_with(rest) || CLOSE.starts_with(rest) {
                self.held = rest.to_owned();
                return;
            } else {
                self.put("<");
                rest = &rest[1..];
            }
        }
        self.put(rest);
    }

    pub fn end(&mut self) {
        let held = std::mem::take(&mut self.held);
        self.put(&held);
    }

    fn tag(&mut self, opens: bool) {
        if !opens && !self.reasoned {
            // The opening tag was in the prompt: what passed for text was reasoning.
            self.reasoning.all.push_str(&std::mem::take(&mut self.text).all);
        }
        (self.thinking, self.reasoned) = (opens, true);
    }

    fn put(&mut self, piece: &str) {
        if self.thinking {
            self.reasoning.all.push_str(piece);
        } else if !self.text.all.is_empty() {
            self.text.all.push_str(piece);
        } else if piece.trim_start().is_empty() {
            self.blank.push_str(piece);
        } else {
            if self.tags == Tags::BeforeJson && piece.trim_start().starts_with('{') {
                self.tags = Tags::Off;
            }
            let first = std::mem::take(&mut self.blank) + piece;
            self.text.all.push_str(if self.reasoned { first.trim_start() } else { &first });
        }
    }
}
