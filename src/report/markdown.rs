//! Writes blocks as GitHub-flavoured Markdown.

use itertools::Itertools;

use super::document::{Block, Line, Span};
use crate::model::text::visible;

/// Parsers stop counting backticks at some length, so longer runs are broken up.
const MAX_BACKTICKS: usize = 16;

pub fn write(blocks: &[Block]) -> String {
    blocks.iter().map(block).join("\n")
}

fn block(block: &Block) -> String {
    match block {
        Block::Title(title) => format!("### {}\n", line(title)),
        Block::Heading(heading) => format!("#### {}\n", line(heading)),
        Block::Paragraph(paragraph) => format!("{}\n", line(paragraph)),
        Block::List(items) => items
            .iter()
            .map(|item| format!("- {}\n", line(item)))
            .collect(),
        Block::Diff(lines) => fenced("diff", lines.iter().map(String::as_str)),
        Block::Quote(text) => fenced("text", text.lines()),
        Block::Table(rows) => table(rows),
        // A block quote closes any code fence that the note leaves open. A block quote does not stop HTML or
        // @mentions, so a zero-width space breaks both.
        Block::Note(text) => text
            .lines()
            .map(|line| {
                format!(
                    "> {}\n",
                    visible(line)
                        .replace('<', "<\u{200b}")
                        .replace('@', "@\u{200b}")
                )
            })
            .collect(),
        Block::Folded(summary, blocks) => {
            format!(
                "<details><summary>{summary}</summary>\n\n{}\n</details>\n",
                write(blocks)
            )
        }
    }
}

fn table(rows: &[Vec<Line>]) -> String {
    // A pipe ends a cell even inside code.
    let row = |cells: &Vec<Line>| {
        format!(
            "| {} |\n",
            cells
                .iter()
                .map(|cell| line(cell).replace('|', "\\|"))
                .join(" | ")
        )
    };
    let head = rows.first().map(row).unwrap_or_default();
    let rule = format!("|{}\n", "---|".repeat(rows.first().map_or(0, Vec::len)));
    let body: String = rows.iter().skip(1).map(row).collect();
    format!("{head}{rule}{body}")
}

fn line(line: &Line) -> String {
    let span = |span: &Span| match span {
        Span::Words(text) => text.clone(),
        Span::Strong(text) => format!("**{text}**"),
        Span::Link(label, address) => {
            format!("[{label}](<{}>)", visible(address).replace(['<', '>'], ""))
        }
        Span::Code(text) => {
            let text = if text.trim().is_empty() {
                format!("{text:?}")
            } else {
                escape(text)
            };
            let fence = "`".repeat(longest_run(&text) + 1);
            let pad = if text.starts_with(['`', ' ']) || text.ends_with(['`', ' ']) {
                " "
            } else {
                ""
            };
            format!("{fence}{pad}{text}{pad}{fence}")
        }
    };
    line.0.iter().map(span).collect()
}

fn fenced<'a>(language: &str, lines: impl Iterator<Item = &'a str>) -> String {
    let text: String = lines.map(|line| escape(line) + "\n").collect();
    let fence = "`".repeat(longest_run(&text).max(2) + 1);
    format!("{fence}{language}\n{text}{fence}\n")
}

fn escape(text: &str) -> String {
    let run = "`".repeat(MAX_BACKTICKS);
    visible(text).replace(&run, &format!("{run}\u{200b}"))
}

fn longest_run(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}
