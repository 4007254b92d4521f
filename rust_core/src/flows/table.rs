//! A graph's transition table, and one run's walk through it.
//!
//! A table that exists is sound: each target is a node, each node can be reached, and each can reach the end.

use std::collections::HashMap;

use crate::journal::{Error, Result};

pub const END: &str = "END";

/// A node, with its targets by name as it is declared, or by number in a table.
pub struct Node<Target> {
    pub name: String,
    pub targets: Vec<Target>,
    pub max_visits: Option<u64>,
    /// Where a move to this node leads once its visits are used up.
    pub otherwise: Option<Target>,
    pub polling: bool,
}

/// The first node is the start. The number after the last stands for the end.
pub struct Table {
    nodes: Vec<Node<usize>>,
    numbers: HashMap<String, usize>,
}

impl Table {
    pub fn new(declared: Vec<Node<String>>) -> Result<Table> {
        let names = declared.iter().map(|node| node.name.clone()).chain([END.into()]);
        let mut table = Table { nodes: Vec::new(), numbers: names.zip(0..).collect() };
        for Node { name, targets, max_visits, otherwise, polling } in declared {
            let number = |target: &String| {
                table.number(target).ok_or_else(|| {
                    Error::Usage(format!("{name} leads to {target:?}, which is no node: add it, or use END"))
                })
            };
            let targets = targets.iter().map(number).collect::<Result<_>>()?;
            let otherwise = otherwise.as_ref().map(number).transpose()?;
            table.nodes.push(Node { name, targets, max_visits, otherwise, polling });
        }
        if let Some(names) = table.unreached(0, table.edges()) {
            let start = table.name(0);
            return Err(Error::Usage(format!("no edge leads from {start} to {names}: add one with to=")));
        }
        if let Some(names) = table.unreached(table.end(), table.edges().map(|(from, to)| (to, from))) {
            return Err(Error::Usage(format!("there is no way to the end from {names}: add END to a to=")));
        }
        Ok(table)
    }

    pub fn end(&self) -> usize {
        self.nodes.len()
    }

    pub fn name(&self, node: usize) -> &str {
        self.nodes.get(node).map_or(END, |node| &node.name)
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).copied()
    }

    /// The target of a node that has no router.
    pub fn only_target(&self, from: usize) -> usize {
        self.nodes[from].targets[0]
    }

    /// The node that a router chose, if the table has that move.
    pub fn check(&self, from: usize, to: &str) -> Result<usize> {
        let Node { name, targets, .. } = &self.nodes[from];
        targets.iter().copied().find(|&target| self.name(target) == to).ok_or_else(|| {
            let (to, legal) = (to.chars().take(200).collect::<String>(), self.listed(targets));
            Error::IllegalTransition(format!("{name} cannot go to {to:?}: its legal targets are {legal}"))
        })
    }

    fn edges(&self) -> impl Iterator<Item = (usize, usize)> {
        let nodes = self.nodes.iter().enumerate();
        nodes.flat_map(|(from, node)| node.targets.iter().chain(&node.otherwise).map(move |&to| (from, to)))
    }

    /// The names of the nodes to which these edges do not lead from `origin`.
    fn unreached(&self, origin: usize, edges: impl Iterator<Item = (usize, usize)>) -> Option<String> {
        let mut next = vec![Vec::new(); self.end() + 1];
        edges.for_each(|(from, to)| next[from].push(to));
        let (mut reached, mut open) = (vec![false; next.len()], vec![origin]);
        while let Some(node) = open.pop() {
            reached[node] = true;
            open.append(&mut next[node]);
        }
        let missed: Vec<_> = (0..self.end()).filter(|&node| !reached[node]).collect();
        (!missed.is_empty()).then(|| self.listed(&missed))
    }

    fn listed(&self, nodes: &[usize]) -> String {
        nodes.iter().map(|&node| self.name(node)).collect::<Vec<_>>().join(", ")
    }
}

/// Why a walk cannot go on.
#[derive(Debug, PartialEq)]
pub enum Halt {
    Loop(String),
    Spent(String),
}

pub struct Walk {
    visits: Vec<u64>,
    /// The nodes entered since the last that excuses a loop, and where among them each state was met.
    trail: Vec<usize>,
    seen: HashMap<(usize, u64), usize>,
}

impl Walk {
    pub fn new(table: &Table) -> Walk {
        Walk { visits: vec![0; table.end()], trail: Vec::new(), seen: HashMap::new() }
    }

    pub fn visits(&self, node: usize) -> u64 {
        self.visits[node]
    }

    /// Where a move to `node` leads, past any nodes whose visits are used up.
    pub fn divert(&self, table: &Table, node: usize) -> usize {
        let next = |&node: &usize| table.nodes.get(node)?.otherwise.filter(|_| self.is_spent(table, node));
        std::iter::successors(Some(node), next).take(table.end() + 1).last().unwrap_or(node)
    }

    /// Counts a visit to `node` with a state of this hash, and returns the visit's number.
    pub fn enter(&mut self, table: &Table, node: usize, state: u64) -> std::result::Result<u64, Halt> {
        let (Node { name, max_visits, polling, .. }, visit) = (&table.nodes[node], self.visits[node]);
        if self.is_spent(table, node) {
            return Err(Halt::Spent(format!(
                "{name} reached its limit max_visits={visit}: raise it, or name a way out with otherwise="
            )));
        }
        if *polling || max_visits.is_some() {
            self.trail.clear();
            self.seen.clear();
        } else if let Some(first) = self.seen.insert((node, state), self.trail.len()) {
            let lap: Vec<_> = self.trail[first..].iter().take(8).map(|&node| table.name(node)).collect();
            let (lap, more) = (lap.join(" -> "), if self.trail.len() - first > 8 { " -> ..." } else { "" });
            return Err(Halt::Loop(format!(
                "the cycle {lap}{more} -> {name} came back with the same state: change the state on the way, \
                 or give one of its nodes polling=True or max_visits="
            )));
        } else {
            self.trail.push(node);
        }
        self.visits[node] += 1;
        Ok(visit)
    }

    fn is_spent(&self, table: &Table, node: usize) -> bool {
        table.nodes[node].max_visits.is_some_and(|most| self.visits[node] >= most)
    }
}
