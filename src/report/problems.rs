//! The list of config problems.

use super::document::{Block, Line};
use crate::model::problem::Problem;

pub fn list(problems: &[Problem]) -> Block {
    let line = |problem: &Problem| {
        Line::default()
            .strong(problem.severity.to_string())
            .words(" in ")
            .code(&problem.place)
            .words(": ")
            .code(problem.summary())
            .words(" Fix: ")
            .code(&problem.fix)
    };
    Block::List(problems.iter().map(line).collect())
}
