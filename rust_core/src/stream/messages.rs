//! Messages in wire form: compact JSON with `"role"` first, encoded once and spliced into each request.

/// A tool call, with its arguments as the model wrote them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

impl Call {
    /// Servers refuse a whole request if an earlier call's arguments are not a JSON object.
    pub fn is_replayable(&self) -> bool {
        serde_json::from_str::<serde_json::Map<_, _>>(&self.arguments).is_ok()
    }
}

/// Appends `text` as a JSON string. Plain stretches are found a block at a time, which the compiler
/// vectorises: this is most of the cost of a long history.
pub fn push_string(out: &mut Vec<u8>, text: &str) {
    let special = |byte: u8| (byte < b' ') | (byte == b'"') | (byte == b'\\');
    let mut rest = text.as_bytes();
    out.push(b'"');
    loop {
        let blocks = rest.as_chunks::<16>().0.iter();
        let plain =
            16 * blocks.take_while(|block| !block.iter().fold(false, |any, &b| any | special(b))).count();
        let Some(at) = rest[plain..].iter().position(|&byte| special(byte)).map(|at| plain + at) else {
            break;
        };
        out.extend_from_slice(&rest[..at]);
        match rest[at] {
            b'\n' => out.extend_from_slice(br"\n"),
            b'\r' => out.extend_from_slice(br"\r"),
            b'\t' => out.extend_from_slice(br"\t"),
            byte @ (b'"' | b'\\') => out.extend_from_slice(&[b'\\', byte]),
            byte => out.extend_from_slice(format!(r"\u{byte:04x}").as_bytes()),
        }
        rest = &rest[at + 1..];
    }
    out.extend_from_slice(rest);
    out.push(b'"');
}

/// Appends each piece of literal JSON and the string that follows it.
fn push_fields(out: &mut Vec<u8>, fields: &[(&str, &str)]) {
    out.reserve(fields.iter().map(|(literal, text)| literal.len() + text.len() + 8).sum());
    for (literal, text) in fields {
        out.extend_from_slice(literal.as_bytes());
        push_string(out, text);
    }
}

fn object(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut out = Vec::new();
    push_fields(&mut out, fields);
    out.push(b'}');
    out
}

pub fn text_message(role: &str, text: &str) -> Vec<u8> {
    object(&[(r#"{"role":"#, role), (r#","content":"#, text)])
}

pub fn tool_message(call_id: &str, content: &str) -> Vec<u8> {
    object(&[(r#"{"role":"tool","tool_call_id":"#, call_id), (r#","content":"#, content)])
}

/// The content is null only beside calls and with no text: servers differ on every other use of it.
pub fn assistant_message(text: &str, calls: &[Call]) -> Vec<u8> {
    let mut out = text_message("assistant", text);
    if calls.is_empty() {
        return out;
    }
    out.pop();
    if text.is_empty() {
        out.truncate(out.len() - r#""""#.len());
        out.extend_from_slice(b"null");
    }
    for (position, call) in calls.iter().enumerate() {
        let fields = [
            (if position == 0 { r#","tool_calls":[{"id":"# } else { r#",{"id":"# }, &call.id[..]),
            (r#","type":"function","function":{"name":"#, &call.name),
            (r#","arguments":"#, if call.is_replayable() { &call.arguments } else { "{}" }),
        ];
        push_fields(&mut out, &fields);
        out.extend_from_slice(b"}}");
    }
    out.extend_from_slice(b"]}");
    out
}

/// The pieces of a request's body, in order: the messages, then `fields`, each of which begins with a comma.
///
/// Adjacent system messages become one, and so do adjacent user messages, because many chat templates
/// insist on a single system message and on roles that alternate.
pub fn body<'a>(messages: &[&'a [u8]], fields: &[&'a [u8]]) -> Vec<&'a [u8]> {
    const MERGED: [&[u8]; 2] = [br#"{"role":"user","content":""#, br#"{"role":"system","content":""#];
    let mut pieces: Vec<&[u8]> = Vec::with_capacity(2 * messages.len() + fields.len() + 3);
    pieces.push(br#"{"messages":["#);
    let mut previous = None;
    for (position, &message) in messages.iter().enumerate() {
        let opening = MERGED.into_iter().find(|opening| message.starts_with(opening));
        match opening {
            Some(opening) if previous == Some(opening) => {
                let last = pieces.pop().unwrap_or_default();
                pieces.extend([
                    last.strip_suffix(br#""}"#).unwrap_or(last),
                    br"\n\n",
                    &message[opening.len()..],
                ]);
            }
            _ if position == 0 => pieces.push(message),
            _ => pieces.extend([b",", message]),
        }
        previous = opening;
    }
    pieces.push(b"]");
    pieces.extend(fields);
    pieces.push(b"}");
    pieces
}
