//! Loop detection: whether a call that is about to run would go on with work that teaches nothing.
//!
//! A call is *stale* if the same call has had the same result before. Several stale calls in a row are
//! a loop whatever their order and period, so no call needs a search of the history.

mod fingerprint;
mod results;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use fingerprint::mix;
use results::Noise;

/// How far back a period is confirmed. A longer one is taken from the call's last occurrence.
const WINDOW: usize = 32;

pub struct Settings {
    /// Tools that may be called again and again for the same answer.
    pub polling: Vec<String>,
    /// Cycles of tool names that may go round freely. None is empty.
    pub allow: Vec<Vec<String>>,
    /// Stale calls in a row that make a loop.
    pub stale: usize,
    /// Calls of one tool that meet one error, with nothing learnt between them, that make a loop.
    pub drift: usize,
    /// Results of one call that may differ only by noise before the next counts as stale.
    pub noise: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Repeat,
    Cycle,
    Drift,
}

#[derive(Debug, PartialEq)]
pub struct Loop {
    pub kind: Kind,
    /// The tools of one lap, from the one that was about to run.
    pub cycle: Vec<String>,
}

impl Loop {
    pub fn message(&self) -> String {
        let first = &self.cycle[0];
        match self.kind {
            Kind::Repeat => {
                format!("{first} keeps being called with the same arguments and gives nothing new")
            }
            Kind::Drift => format!("{first} keeps failing with the same error although its arguments change"),
            Kind::Cycle => {
                let shown = self.cycle[..self.cycle.len().min(8)].join(" -> ");
                let (more, period) = (if self.cycle.len() > 8 { " -> ..." } else { "" }, self.cycle.len());
                format!(
                    "the cycle {shown}{more} -> {first} (period {period}) keeps going round with nothing new"
                )
            }
        }
    }

    pub fn suggestion(&self) -> &'static str {
        match self.kind {
            Kind::Repeat => {
                "Use the result that it already gave, try something else, or say what is missing."
            }
            Kind::Cycle => "Leave the cycle: answer with what is known so far, or say what is missing.",
            Kind::Drift => {
                "Stop guessing arguments: do what the error says, or ask the user for the right value."
            }
        }
    }
}

#[derive(Default)]
struct Seen {
    last: usize,
    noise: Noise,
}

/// The latest calls, if they were to one tool and met one error.
#[derive(Default)]
struct Failures {
    tool: u64,
    error: u64,
    shape: u64,
    count: usize,
}

pub struct Detector {
    settings: Arc<Settings>,
    /// The hashes of each call's tool, and of its tool and arguments.
    history: Vec<(u64, u64)>,
    names: HashMap<u64, String>,
    calls: HashMap<u64, Seen>,
    outcomes: HashSet<u64>,
    stale: usize,
    failures: Failures,
}

impl Detector {
    pub fn new(settings: Arc<Settings>) -> Self {
        let (history, names, calls, outcomes, failures) = Default::default();
        Self { settings, history, names, calls, outcomes, stale: 0, failures }
    }

    pub fn fresh(&self) -> Self {
        Self::new(self.settings.clone())
    }

    /// The loop that this call would continue.
    pub fn check(&self, tool: &str, arguments: &[u8]) -> Option<Loop> {
        let (stale, failing) =
            (self.stale >= self.settings.stale, self.failures.count >= self.settings.drift);
        if !(stale || failing) || self.is_excused(tool) {
            return None;
        }
        let (name, call) = identify(tool, arguments);
        if let Some(seen) = self.calls.get(&call).filter(|_| stale) {
            let lap = &self.history[self.history.len() - self.period(call, seen)..];
            let kind = if lap.len() == 1 { Kind::Repeat } else { Kind::Cycle };
            return Some(Loop {
                kind,
                cycle: lap.iter().map(|(name, _)| self.names[name].clone()).collect(),
            });
        }
        (failing && name == self.failures.tool).then(|| Loop { kind: Kind::Drift, cycle: vec![tool.into()] })
    }

    /// The loop in a chain of nested calls or handoffs whose last name would begin a third lap.
    ///
    /// These have no results yet, so names are all there is. Plain recursion is left to the depth limit.
    pub fn check_chain(&self, names: &[String]) -> Option<Loop> {
        let cycle = (2..=WINDOW).find_map(|period| {
            let tail = &names[names.len().checked_sub(2 * period + 1)?..];
            (tail[period..] == tail[..=period]).then(|| &tail[..period])
        })?;
        let allowed = self.settings.allow.iter().any(|allowed| goes_round(allowed, names.iter().rev()));
        (!allowed && cycle.iter().any(|name| *name != cycle[0]))
            .then(|| Loop { kind: Kind::Cycle, cycle: cycle.to_vec() })
    }

    /// Takes a call that ran. With no `error`, the result's text decides whether it failed.
    pub fn record(&mut self, tool: &str, arguments: &[u8], result: &[u8], error: Option<bool>) {
        let excused = self.is_excused(tool);
        let (name, call) = identify(tool, arguments);
        let answer = fingerprint::of_json(result);
        let known = !self.outcomes.insert(mix(call, answer));
        let mut noisy = false;
        // Most calls are made once, so a call's results are only followed from the second.
        let seen = self
            .calls
            .entry(call)
            .and_modify(|seen| noisy = seen.noise.observe(arguments, result) >= self.settings.noise);
        seen.or_default().last = self.history.len();
        self.names.entry(name).or_insert_with(|| tool.into());
        self.history.push((name, call));

        let stale = (known || noisy) && !excused;
        self.stale = if stale { self.stale + 1 } else { 0 };
        if stale && name != self.failures.tool {
            return; // a look at something already known does not interrupt a drift
        }
        if excused || !error.unwrap_or_else(|| results::looks_like_failure(result)) {
            self.failures = Failures::default();
            return;
        }
        let (before, shape) = (&self.failures, fingerprint::without_ids(arguments));
        let another_item = shape == before.shape && !known && results::is_about_the_item(result);
        let goes_on = (name, answer) == (before.tool, before.error) && !another_item;
        self.failures =
            Failures { tool: name, error: answer, shape, count: if goes_on { before.count + 1 } else { 1 } };
    }

    fn is_excused(&self, tool: &str) -> bool {
        let past = self.history.iter().rev().map(|(name, _)| self.names[name].as_str());
        self.settings.polling.iter().any(|name| name == tool)
            || self
                .settings
                .allow
                .iter()
                .any(|cycle| goes_round(cycle, [tool].into_iter().chain(past.clone())))
    }

    /// The shortest period that explains this call and the stale ones before it.
    fn period(&self, call: u64, seen: &Seen) -> usize {
        let end = self.history.len();
        let fits = |&period: &usize| {
            self.history[end - period].1 == call
                && (end - self.stale.min(WINDOW)..end)
                    .all(|i| i < period || self.history[i].1 == self.history[i - period].1)
        };
        (1..=end.min(WINDOW)).find(fits).unwrap_or(end - seen.last)
    }
}

fn identify(tool: &str, arguments: &[u8]) -> (u64, u64) {
    let name = fingerprint::of_text(tool.as_bytes());
    (name, mix(name, fingerprint::of_json(arguments)))
}

/// Whether these names, latest first, have made a whole lap of the cycle, from any point in it.
fn goes_round(cycle: &[String], latest: impl Iterator<Item = impl AsRef<str>> + Clone) -> bool {
    (0..cycle.len()).any(|offset| {
        let mut latest = latest.clone();
        let mut lap = cycle.iter().rev().cycle().skip(offset).take(cycle.len() + 1);
        lap.all(|name| latest.next().is_some_and(|called| called.as_ref() == name))
    })
}
