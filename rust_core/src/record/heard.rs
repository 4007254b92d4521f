//! Shares out what a caller heard among the messages that were said.
//!
//! A transcript of speech differs from its text in spacing, case and punctuation, and may hold filler,
//! so only letters and digits are compared.

/// The letters and digits of `text` in lower case, and for each byte of those, where its letter ends in `text`.
fn letters(text: &str) -> (String, Vec<usize>) {
    let (mut found, mut ends) = (String::new(), Vec::new());
    for (start, letter) in text.char_indices().filter(|(_, letter)| letter.is_alphanumeric()) {
        found.extend(letter.to_lowercase());
        ends.resize(found.len(), start + letter.len_utf8());
    }
    (found, ends)
}

/// Whether one text is the beginning of the other, and neither is empty.
pub fn begin_alike(one: &str, other: &str) -> bool {
    let (one, other) = (letters(one).0, letters(other).0);
    !one.is_empty() && !other.is_empty() && (one.starts_with(&other) || other.starts_with(&one))
}

/// The new text of each message that must change, and whether all that was said was heard.
///
/// The last message takes whatever is left, so `said` should end with one, even if empty.
pub fn align(said: &[&str], heard: &str) -> (Vec<(usize, String)>, bool) {
    let (heard_letters, ends) = letters(heard);
    let (mut changes, mut complete) = (Vec::new(), true);
    let (mut letters_used, mut text_used) = (0, 0);
    for (index, text) in said.iter().enumerate() {
        let (wanted, last) = (letters(text).0, index + 1 == said.len());
        if wanted.is_empty() && !last {
            continue;
        }
        let found = heard_letters[letters_used..].find(&wanted);
        complete &= found.is_some();
        let (letters_end, text_end) = match found.map(|at| letters_used + at + wanted.len()) {
            Some(end) if !last => {
                let rest = &heard[ends[end - 1]..];
                let after_punctuation = rest.trim_start_matches(|c: char| !c.is_alphanumeric() && c != ' ');
                (end, heard.len() - after_punctuation.len())
            }
            _ => (heard_letters.len(), heard.len()),
        };
        if heard_letters[letters_used..letters_end] != wanted {
            changes.push((index, heard[text_used..text_end].trim().to_owned()));
        }
        (letters_used, text_used) = (letters_end, text_end);
    }
    (changes, complete)
}

#[cfg(test)]
mod tests {
    use super::align;

    #[test]
    fn text_heard_in_full_is_left_alone_whatever_its_punctuation() {
        assert_eq!(align(&["Let me look.", "", "It is 12 €."], "let me look it is 12"), (vec![], true));
    }

    #[test]
    fn a_cut_keeps_the_prefix_and_empties_what_follows() {
        let changes = vec![(1, "Voilà, c'est".to_owned()), (2, String::new())];
        assert_eq!(
            align(&["Un instant.", "Voilà, c'est prêt.", "Merci."], "Un instant. Voilà, c'est"),
            (changes, false)
        );
    }

    #[test]
    fn filler_goes_to_the_message_that_follows_it() {
        let changes = vec![(1, "One moment. Done.".to_owned())];
        assert_eq!(align(&["Sure.", "Done."], "Sure. One moment. Done."), (changes, true));
    }
}
