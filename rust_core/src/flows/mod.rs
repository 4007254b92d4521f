//! Graphs: the moves that one may make, and what each move changed.

pub mod change;
pub mod table;
