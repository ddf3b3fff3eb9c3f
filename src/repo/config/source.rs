//! A config file's text, kept so that any key can be traced to its line.

use std::sync::Arc;

use serde_json::Value as Json;

use super::{outline, schema, yaml};
use crate::model::{
    key::KeyPath,
    memo::Memo,
    problem::{Place, Problem},
    text::suggest,
};

const MAX_PROBLEMS: usize = 50;

pub struct SourceFile {
    pub name: String,
    pub text: String,
    lines: Memo<KeyPath, Option<usize>>,
}

/// One key of a config file.
#[derive(Clone)]
pub struct At {
    pub source: Arc<SourceFile>,
    pub key: KeyPath,
}

impl SourceFile {
    pub fn new(name: impl ToString, text: impl Into<String>) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_string(),
            text: text.into(),
            lines: Memo::default(),
        })
    }

    pub fn place(&self, key: &KeyPath) -> Place {
        let line = self
            .lines
            .get(key.clone(), || outline::line_of(&self.text, key));
        Place {
            file: self.name.clone(),
            line,
            key: key.clone(),
        }
    }

    /// Reads the file as fleetrun.yaml. Each bad key is reported and then removed, so that all are found at once.
    pub fn read(&self, problems: &mut Vec<Problem>) -> Option<schema::RawConfig> {
        let mut content = match yaml::parse(&self.name, &self.text) {
            Ok(Json::Null) => return Some(schema::RawConfig::default()),
            Ok(content) => content,
            Err(problem) => {
                problems.push(problem);
                return None;
            }
        };
        while problems.len() < MAX_PROBLEMS {
            let error = match serde_path_to_error::deserialize(&content) {
                Ok(file) => return Some(file),
                Err(error) => error,
            };
            let path = error.path().iter().map(|segment| match segment {
                serde_path_to_error::Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            });
            let key: KeyPath = path.collect();
            let message = error.into_inner().to_string();
            let holder = key
                .split_last()
                .and_then(|(last, above)| Some((last, descend(&mut content, above)?)));
            match holder {
                Some((last, Json::Object(entries))) if entries.contains_key(last) => {
                    // A known key with no value, such as a bare `needs:`, counts as absent.
                    if entries.shift_remove(last) != Some(Json::Null)
                        || message.starts_with("unknown field")
                    {
                        problems.push(self.explain(&key, &message));
                    }
                }
                _ => {
                    problems.push(self.explain(&key, &message));
                    break;
                }
            }
        }
        None
    }

    fn explain(&self, key: &KeyPath, message: &str) -> Problem {
        let mut quoted = message.split('`').skip(1).step_by(2);
        let word = quoted.next().unwrap_or_default();
        let place = self.place(key);
        if message.starts_with("unknown field") {
            place.error(format!("unknown key `{word}`"), suggest(word, quoted))
        } else if message.starts_with("unknown variant") {
            place.error(format!("unknown value `{word}`"), suggest(word, quoted))
        } else {
            let plain = message
                .replace("a nonzero usize", "a number above 0")
                .replace("sequence", "list")
                .replace("struct File", "a map")
                .replace("struct ", "a map for ");
            place.error(
                plain,
                "write it as docs/reference/config.md shows; `fleetrun schema` prints the format for editors",
            )
        }
    }
}

fn descend<'a>(content: &'a mut Json, path: &[String]) -> Option<&'a mut Json> {
    path.iter().try_fold(content, |value, key| match value {
        Json::Array(items) => items.get_mut(key.parse::<usize>().ok()?),
        other => other.get_mut(key),
    })
}

impl At {
    pub fn top(source: &Arc<SourceFile>) -> Self {
        Self {
            source: source.clone(),
            key: KeyPath::default(),
        }
    }

    pub fn child(&self, key: impl ToString) -> Self {
        Self {
            source: self.source.clone(),
            key: self.key.child(key),
        }
    }

    pub fn place(&self) -> Place {
        self.source.place(&self.key)
    }

    pub fn error(&self, message: impl Into<String>, fix: impl Into<String>) -> Problem {
        self.place().error(message, fix)
    }
}
