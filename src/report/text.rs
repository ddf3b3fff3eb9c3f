//! Writes blocks for a terminal, in colour where it has any.

use console::StyledObject;
use itertools::Itertools;

use super::document::{Block, Line, Span};
use crate::model::text::visible;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Colours {
    On,
    Off,
}

impl Colours {
    fn style<T>(self, text: T) -> StyledObject<T> {
        console::style(text).force_styling(self == Self::On)
    }
}

pub fn write(blocks: &[Block], colours: Colours) -> String {
    let mut text = String::new();
    for block in blocks {
        let starts_section = matches!(block, Block::Heading(_) | Block::Folded(..))
            || matches!(block, Block::Paragraph(line) if line.0.len() > 1);
        if starts_section && !text.is_empty() && !text.ends_with(":\n") {
            text.push('\n');
        }
        for line in lines(block, colours) {
            text.push_str(&line);
            text.push('\n');
        }
    }
    text
}

fn lines(block: &Block, colours: Colours) -> Vec<String> {
    match block {
        Block::Title(heading) | Block::Heading(heading) => {
            vec![colours.style(line(heading, colours)).bold().to_string()]
        }
        Block::Paragraph(paragraph) => vec![line(paragraph, colours)],
        Block::List(items) => items
            .iter()
            .map(|item| format!("  {}", line(item, colours)))
            .collect(),
        Block::Diff(lines) => lines
            .iter()
            .map(|line| format!("  {}", diff_line(line, colours)))
            .collect(),
        Block::Quote(text) => text
            .lines()
            .map(|line| format!("  {} {}", colours.style("│").red(), visible(line)))
            .collect(),
        Block::Table(rows) => table(rows, colours),
        Block::Note(text) => text
            .lines()
            .map(|line| format!("  {}", visible(line)))
            .collect(),
        Block::Folded(summary, blocks) => [colours.style(summary).bold().to_string()]
            .into_iter()
            .chain(blocks.iter().flat_map(|block| lines(block, colours)))
            .collect(),
    }
}

fn table(rows: &[Vec<Line>], colours: Colours) -> Vec<String> {
    let rows = rows
        .iter()
        .map(|cells| cells.iter().map(|cell| line(cell, colours)).collect_vec())
        .collect_vec();
    let width = |column: usize| {
        rows.iter()
            .map(|cells| console::measure_text_width(&cells[column]))
            .max()
            .unwrap_or(0)
    };
    let widths = (0..rows.first().map_or(0, Vec::len))
        .map(width)
        .collect_vec();
    let pad = |(cell, width): (&String, &usize)| {
        console::pad_str(cell, *width, console::Alignment::Left, None).into_owned()
    };
    rows.iter()
        .map(|cells| {
            cells
                .iter()
                .zip(&widths)
                .map(pad)
                .join("  ")
                .trim_end()
                .to_owned()
        })
        .collect()
}

fn line(line: &Line, colours: Colours) -> String {
    let span = |span: &Span| match span {
        Span::Words(text) => text.clone(),
        Span::Strong(text) => colours.style(text).bold().to_string(),
        Span::Code(text) => colours.style(visible(text)).cyan().to_string(),
        Span::Link(label, address) => format!("{label}: {}", visible(address)),
    };
    line.0.iter().map(span).collect()
}

fn diff_line(line: &str, colours: Colours) -> String {
    let text = colours.style(visible(line));
    let coloured = match line.chars().next() {
        Some('+') => text.green(),
        Some('-') => text.red(),
        Some('!') => text.yellow(),
        Some('#') => text.dim(),
        _ => text,
    };
    coloured.to_string()
}
