//! What the text of a result suggests: a failure, a missing item, or a change that is only noise.

use super::fingerprint::{holds_prose, mix};

/// A failure says so early. Further on, these words are likelier to be quoted data.
const OPENING: usize = 120;
const FAILURE_OPENS: &str = "error|erreur|exception|traceback|fatal|fail|unknown |no such ";
const FAILURE_HOLDS: &str = "error: |exception: |invalid|not valid|not a valid|not found|introuvable|not exist|\
    must be|denied|failed to|unable to|cannot|could not|timed out|unavailable";
const ABOUT_THE_ITEM: &str =
    "not found|notfound|not_found|not find|no such|exist|unknown|404|already|introuvable|inconnu|aucun";

fn opening(result: &[u8]) -> String {
    String::from_utf8_lossy(&result[..result.len().min(OPENING)]).to_ascii_lowercase()
}

pub fn looks_like_failure(result: &[u8]) -> bool {
    let text = opening(result).replace('\'', "\"");
    let start = text.trim_start_matches([' ', '\n', '"']);
    let field = text.split_once("\"error\":").map(|(_, value)| value.trim_start());
    FAILURE_OPENS.split('|').any(|word| start.starts_with(word))
        || FAILURE_HOLDS.split('|').any(|words| text.contains(words))
        || field.is_some_and(|value| {
            !["null", "none", "false", "\"\"", "0"].iter().any(|no| value.starts_with(no))
        })
}

/// Whether an error is an answer about the item asked for, so that asking about another is reasonable.
pub fn is_about_the_item(error: &[u8]) -> bool {
    let text = opening(error);
    let message = text.rsplit(": ").next().unwrap_or_default().trim_start_matches('"');
    message.starts_with("no ") || ABOUT_THE_ITEM.split('|').any(|words| text.contains(words))
}

/// Follows the results of one call while they differ only in a few numbers.
///
/// A page number or a percentage keeps its direction, which is progress. A random id or a jittering
/// reading keeps turning round. A serial number that goes up by one each time the same text is sent
/// only counts the copies made.
#[derive(Default)]
pub struct Noise {
    words: u64,
    numbers: Vec<Series>,
    results: usize,
}

#[derive(Default)]
struct Series {
    last: f64,
    rising: bool,
    moves: usize,
    turns: usize,
    steps_of_one: usize,
}

impl Noise {
    /// A result with more text or more numbers than this is data.
    const MAX_BYTES: usize = 512;
    const MAX_NUMBERS: usize = 4;

    /// Takes a result, and returns how many in a row have been alike with no number going anywhere.
    pub fn observe(&mut self, arguments: &[u8], result: &[u8]) -> usize {
        let Some((words, numbers)) = Self::split(result) else {
            *self = Self::default();
            return 0;
        };
        if words != self.words || numbers.len() != self.numbers.len() {
            let numbers = numbers.iter().map(|&last| Series { last, ..Series::default() }).collect();
            *self = Self { words, numbers, results: 0 };
        }
        self.results += 1;
        for (series, number) in self.numbers.iter_mut().zip(numbers).filter(|(series, n)| series.last != *n) {
            series.steps_of_one += usize::from(number == series.last + 1.0);
            let rising = number > series.last;
            series.turns += usize::from(series.moves > 0 && rising != series.rising);
            (series.last, series.rising, series.moves) = (number, rising, series.moves + 1);
        }
        // Random numbers turn on two moves in three. One in five leaves room for their lucky runs.
        let aimless = |series: &Series| {
            series.turns * 5 >= series.moves
                || (series.steps_of_one + 1 == self.results && holds_prose(arguments))
        };
        if self.numbers.iter().all(aimless) { self.results } else { 0 }
    }

    fn split(result: &[u8]) -> Option<(u64, Vec<f64>)> {
        if result.len() > Self::MAX_BYTES {
            return None;
        }
        let numeric = |byte: &u8| byte.is_ascii_digit() || *byte == b'.';
        let (mut words, mut numbers) = (0, Vec::new());
        for run in result.chunk_by(|a, b| numeric(a) && numeric(b)) {
            match numeric(&run[0])
                .then(|| str::from_utf8(run).ok()?.trim_end_matches('.').parse().ok())
                .flatten()
            {
                Some(number) => numbers.push(number),
                None => words = run.iter().fold(words, |hash, &byte| mix(hash, byte.into())),
            }
        }
        (numbers.len() <= Self::MAX_NUMBERS).then_some((words, numbers))
    }
}
