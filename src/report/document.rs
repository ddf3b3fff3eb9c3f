//! A report's layout, independent of Markdown or the terminal. Text from plans, tools or config may only appear as
//! code, which keeps it from becoming markup or an @mention.

use crate::model::text::shorten;

/// No name or address needs more, and a hostile one must not crowd out the rest.
const MAX_CODE_CHARS: usize = 400;

#[derive(Clone)]
pub enum Block {
    Title(Line),
    Heading(Line),
    Paragraph(Line),
    List(Vec<Line>),
    /// Each line starts with its `diff` marker.
    Diff(Vec<String>),
    Quote(String),
    /// The first row is the head.
    Table(Vec<Vec<Line>>),
    /// Markdown that the user's own hook wrote.
    Note(String),
    /// A collapsed section. Its summary is not escaped, so it must be fleetrun's own text.
    Folded(String, Vec<Block>),
}

#[derive(Clone, Default)]
pub struct Line(pub Vec<Span>);

#[derive(Clone)]
pub enum Span {
    Words(String),
    Strong(String),
    Code(String),
    Link(&'static str, String),
}

/// Starts a line with fleetrun's own text, which is not escaped.
pub fn words(text: impl Into<String>) -> Line {
    Line::default().words(text)
}

impl Line {
    pub fn words(self, text: impl Into<String>) -> Self {
        self.and(Span::Words(text.into()))
    }

    pub fn strong(self, text: impl Into<String>) -> Self {
        self.and(Span::Strong(text.into()))
    }

    pub fn code(self, text: impl ToString) -> Self {
        self.and(Span::Code(shorten(&text.to_string(), MAX_CODE_CHARS)))
    }

    /// The first `most` items, then how many are left out.
    pub fn codes<T: ToString>(mut self, items: impl IntoIterator<Item = T>, most: usize) -> Self {
        let mut items = items.into_iter();
        for (position, item) in items.by_ref().take(most).enumerate() {
            if position > 0 {
                self = self.words(", ");
            }
            self = self.code(item);
        }
        match items.count() {
            0 => self,
            rest => self.words(format!(" and {rest} more")),
        }
    }

    pub fn and(mut self, span: Span) -> Self {
        self.0.push(span);
        self
    }

    fn bytes(&self) -> usize {
        let span_bytes = |span: &Span| match span {
            Span::Words(text) | Span::Strong(text) | Span::Code(text) | Span::Link(_, text) => {
                text.len()
            }
        };
        self.0.iter().map(span_bytes).sum()
    }
}

impl Block {
    /// A lower bound on the block's size in any medium.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Title(line) | Self::Heading(line) | Self::Paragraph(line) => line.bytes(),
            Self::List(lines) => lines.iter().map(Line::bytes).sum(),
            Self::Diff(lines) => lines.iter().map(String::len).sum(),
            Self::Table(rows) => rows.iter().flatten().map(Line::bytes).sum(),
            Self::Quote(text) | Self::Note(text) => text.len(),
            Self::Folded(_, blocks) => blocks.iter().map(Self::bytes).sum(),
        }
    }
}
