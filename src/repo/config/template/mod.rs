//! Jinja templates. Each is compiled once, renders to a typed value, and lists the paths that it reads.

mod functions;
mod reads;
mod scope;

use std::{
    error::Error as _,
    sync::{Arc, LazyLock},
};

use minijinja::{Environment, ErrorKind, Expression};

use crate::model::{
    key::KeyPath,
    secret::{Scrub, Scrubber},
    text::nearest,
    value::Value,
};

pub use self::{
    reads::TemplateRead,
    scope::{Scope, TemplateEnv, from_jinja, to_jinja},
};

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(functions::environment);
const MAX_SOURCE_BYTES: usize = 64 << 10;
const DEFINE_VARIABLE: &str =
    "define that GitHub variable; outside Actions, pass `--var NAME=VALUE`";
const NAME: &str = "template";

/// Names whose values exist only once a unit runs.
pub const RUN_TIME: [&str; 3] = ["env", "vars", "needs"];

pub struct Template {
    pub source: Arc<str>,
    pub reads: Vec<TemplateRead>,
    form: Form,
}

enum Form {
    /// A plain `a.b.c`. If that value exists, it is looked up without running Jinja.
    Path(KeyPath, Expression<'static, 'static>),
    /// A path that gives `omit` if it is absent.
    Optional(KeyPath),
    Typed(Expression<'static, 'static>),
    Text(Box<Environment<'static>>),
}

/// Why a template gave no value.
#[derive(Clone, Debug)]
pub struct TemplateError {
    /// The doc path that is at fault, or `None` if the template is.
    pub key: Option<KeyPath>,
    pub message: String,
    pub fix: String,
}

impl Template {
    /// Text with `{{ }}` in it. If the whole text is one `{{ }}`, the result keeps the expression's type.
    pub fn text(source: &str) -> Result<Self, TemplateError> {
        match inside_braces(source).map(Self::compile_expression) {
            Some(Ok(template)) => Ok(template),
            _ => Self::compile(source, |jinja| Ok(Form::Text(Box::new(jinja)))),
        }
    }

    /// A bare expression, as in `when`. Braces around it do no harm.
    pub fn expression(source: &str) -> Result<Self, TemplateError> {
        Self::compile_expression(inside_braces(source).unwrap_or(source))
    }

    /// A template that gives the value at `path`, or `omit` if there is none.
    pub fn optional(path: KeyPath) -> Self {
        let reads = vec![TemplateRead {
            path: path.clone(),
            shallow: false,
            optional: true,
        }];
        Self {
            source: path.to_string().into(),
            reads,
            form: Form::Optional(path),
        }
    }

    fn compile_expression(source: &str) -> Result<Self, TemplateError> {
        let source = source.trim();
        let is_name = |part: &str| {
            part.starts_with(char::is_alphabetic)
                && part.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        let template = Self::compile(&format!("{{{{ {source} }}}}"), |_| {
            let compiled = JINJA.compile_expression_owned(source.to_owned())?;
            let is_path = source.split('.').all(is_name)
                && !["true", "false", "none"].contains(&&*source.to_lowercase());
            Ok(if is_path {
                Form::Path(KeyPath::dotted(source), compiled)
            } else {
                Form::Typed(compiled)
            })
        })?;
        Ok(Self {
            source: source.into(),
            ..template
        })
    }

    fn compile(
        source: &str,
        form: impl FnOnce(Environment<'static>) -> Result<Form, minijinja::Error>,
    ) -> Result<Self, TemplateError> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(TemplateError::new(
                format!("longer than the limit of {} KiB", MAX_SOURCE_BYTES >> 10),
                "shorten it",
            ));
        }
        let build = || {
            let mut jinja = JINJA.clone();
            jinja.add_template_owned(NAME, source.to_owned())?;
            let reads = reads::of(&jinja.get_template(NAME)?);
            Ok(Self {
                source: source.into(),
                reads,
                form: form(jinja)?,
            })
        };
        build().map_err(|error| {
            TemplateError::new(
                describe(&error),
                "mend the Jinja, or wrap literal braces in {% raw %}",
            )
        })
    }

    /// The path, if this template does nothing but look one up.
    pub fn path(&self) -> Option<&KeyPath> {
        match &self.form {
            Form::Path(path, _) | Form::Optional(path) => Some(path),
            _ => None,
        }
    }

    pub fn reads_name(&self, name: &str) -> bool {
        self.reads.iter().any(|read| read.path.starts(name))
    }

    pub fn is_run_time(&self) -> bool {
        RUN_TIME.iter().any(|name| self.reads_name(name))
    }

    /// `None` if the value is `omit`.
    pub fn render(&self, scope: &Scope) -> Result<Option<Value>, TemplateError> {
        if let Some(found) = self.path().and_then(|path| scope.at(path)) {
            return Ok(Some(found.clone()));
        }
        let rendered = match &self.form {
            Form::Optional(_) => return Ok(None),
            Form::Path(_, expression) | Form::Typed(expression) => expression.eval(scope.context()),
            Form::Text(jinja) => jinja
                .get_template(NAME)
                .and_then(|text| text.render(scope.context()))
                .map(Into::into),
        };
        rendered
            .and_then(|value| scope::from_jinja(&value))
            .map_err(|error| self.error_without_secrets(&error, scope))
    }

    /// An absent value is false, as in `{% if %}`.
    pub fn holds(&self, scope: &Scope) -> Result<bool, TemplateError> {
        match &self.form {
            Form::Path(_, expression) | Form::Typed(expression) => expression
                .eval(scope.context())
                .map(|value| value.is_true())
                .map_err(|error| self.error_without_secrets(&error, scope)),
            Form::Text(_) | Form::Optional(_) => {
                Ok(self.render(scope)?.is_some_and(|value| value.is_true()))
            }
        }
    }

    /// An error may quote an argument. Any value from outside the repository may be secret, so each such value that the
    /// template reads is masked.
    fn error_without_secrets(&self, error: &minijinja::Error, scope: &Scope) -> TemplateError {
        let mut explained = self.explain(error, scope);
        if error.kind() == ErrorKind::UndefinedError {
            return explained;
        }
        let mut scrubber = Scrubber::default();
        for read in &self.reads {
            let is_from_outside = RUN_TIME.iter().any(|name| read.path.starts(name));
            if is_from_outside
                && read.path.len() > 1
                && let Some(value) = scope.at(&read.path)
            {
                scrubber.add_json(&serde_json::json!(value));
            }
        }
        explained.message.scrub(&scrubber);
        explained.fix.scrub(&scrubber);
        explained
    }

    fn explain(&self, error: &minijinja::Error, scope: &Scope) -> TemplateError {
        if let Some(refusal) = error
            .source()
            .and_then(|source| source.downcast_ref::<TemplateError>())
        {
            return refusal.clone();
        }
        match error.kind() {
            ErrorKind::OutOfFuel => TemplateError::new(
                "does more work than the limit allows",
                "simplify the template",
            ),
            ErrorKind::UndefinedError => self.undefined(scope),
            _ => TemplateError::new(
                describe(error),
                "mend the template, or the value that it reads",
            ),
        }
    }

    /// Jinja does not say which value was undefined, so this looks for it among the template's reads.
    fn undefined(&self, scope: &Scope) -> TemplateError {
        let strict_first =
            itertools::sorted(self.reads.iter().map(|read| (read.optional, &read.path)));
        let missing = strict_first
            .map(|(_, path)| path)
            .find(|path| scope.at(path).is_none() && !scope.has_variable(path));
        let Some(path) = missing else {
            return TemplateError::new(
                format!("`{}` uses a value that is not set", self.source),
                if self.reads_name("vars") {
                    DEFINE_VARIABLE
                } else {
                    "set it, or add `| default(...)`"
                },
            );
        };
        let known_depth = (1..path.len())
            .rfind(|depth| scope.at(&path[..*depth]).is_some())
            .unwrap_or(0);
        let siblings = scope.names(&path[..known_depth]);
        let fix = match (
            path[0].as_str(),
            nearest(&path[known_depth], siblings.iter().map(String::as_str)),
        ) {
            ("env", _) => "export that environment variable".to_owned(),
            ("vars", _) => DEFINE_VARIABLE.to_owned(),
            (_, Some(close)) => format!("set it, or did you mean `{close}`?"),
            _ => "set it, or give the template a `| default(...)`".to_owned(),
        };
        TemplateError {
            key: doc_path(path),
            message: format!("`{path}` is not set"),
            fix,
        }
    }
}

/// The path in the cluster's doc that a template's read refers to. `None` if it reads something else, such as `env`.
pub fn doc_path(read: &KeyPath) -> Option<KeyPath> {
    match read.first()?.as_str() {
        "doc" => Some(read.iter().skip(1).collect()),
        "env" | "vars" | "needs" | "let" | "stack" | "clusters" | "this" => None,
        _ => Some(read.clone()),
    }
}

/// The text between a leading `{{` and a trailing `}}`, without the marks that control whitespace.
fn inside_braces(source: &str) -> Option<&str> {
    let inner = source.trim().strip_prefix("{{")?.strip_suffix("}}")?;
    let inner = inner.strip_prefix(['-', '+']).unwrap_or(inner);
    Some(inner.strip_suffix(['-', '+']).unwrap_or(inner))
}

fn describe(error: &minijinja::Error) -> String {
    match error.detail() {
        Some(detail) => format!("{}: {detail}", error.kind()),
        None => error.kind().to_string(),
    }
}

impl TemplateError {
    fn new(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            key: None,
            message: message.into(),
            fix: fix.into(),
        }
    }
}

impl std::fmt::Display for TemplateError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for TemplateError {}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;

    fn render(source: &str) -> Result<Json, TemplateError> {
        let doc = Value::from(
            &json!({"pool": {"min": 3, "zones": [1, 2], "taint": null}, "note": "{{ pool }}"}),
        );
        Ok(json!(
            Template::text(source)?.render(&Scope::of(Some(&doc)))?
        ))
    }

    #[test]
    fn a_whole_expression_keeps_its_type() {
        assert_eq!(render("{{ pool.zones }}").unwrap(), json!([1, 2]));
        assert_eq!(
            render("{{ {'n': pool.min * 2, 'x': omit} }}").unwrap(),
            json!({"n": 6})
        );
        assert_eq!(
            render("{{ pool.min }}-{{ pool.min > 1 }}").unwrap(),
            json!("3-true")
        );
        assert_eq!(render("{{ note }}!").unwrap(), json!("{{ pool }}!"));
    }

    #[test]
    fn nothing_undefined_is_ever_printed() {
        for source in [
            "{{ pool.mim }}",
            "a{{ pool.mim }}",
            "{{ [pool.mim] }}",
            "{{ 'a' ~ pool.mim }}",
        ] {
            let error = render(source).unwrap_err();
            assert_eq!(
                (&*error.message, &*error.fix),
                ("`pool.mim` is not set", "set it, or did you mean `min`?")
            );
        }
        assert!(render("a{{ pool.taint }}").is_err());
    }

    #[test]
    fn addresses_are_computed_as_terraform_does() {
        assert_eq!(
            render("{{ cidrsubnet('10.1.2.0/24', 4, 15) }}").unwrap(),
            "10.1.2.240/28"
        );
        assert_eq!(
            render("{{ cidrsubnet('fd00:fd12:3456:7890::/56', 16, 162) }}").unwrap(),
            "fd00:fd12:3456:7800:a200::/72"
        );
        assert_eq!(
            render("{{ cidrhost('10.12.112.0/20', 268) }}").unwrap(),
            "10.12.113.12"
        );
        assert_eq!(
            render("{{ cidrhost('10.0.0.0/24', -2) }}").unwrap(),
            "10.0.0.254"
        );
        assert!(render("{{ cidrsubnet('10.0.0.0/24', 2, 4) }}").is_err());
    }

    #[test]
    fn json_and_base64_are_written_and_read() {
        let json = render("{{ pool | tojson }}").unwrap();
        assert_eq!(
            json.as_str().unwrap().parse::<Json>().unwrap(),
            json!({"min": 3, "zones": [1, 2], "taint": null})
        );
        assert_eq!(
            render("{{ (pool | tojson | fromjson).zones[1] + 1 }}").unwrap(),
            3
        );
        assert_eq!(
            render("{{ 'é<' | tojson | fromjson | b64encode }}").unwrap(),
            "w6k8"
        );
        let error = render("{{ 'hunter2' | fromjson }}").unwrap_err().message;
        assert!(
            error.contains("not JSON, at line 1") && !error.contains("hunter2"),
            "{error}"
        );
    }

    #[test]
    fn reads_are_the_static_paths() {
        let template =
            Template::text("{% set x = a.b[0] %}{{ c['d'][k][:n] if e.f else x }}{{ g.items() }}")
                .unwrap();
        let reads: Vec<String> = template
            .reads
            .iter()
            .map(|read| read.path.to_string())
            .collect();
        assert_eq!(reads, ["a.b[0]", "c.d", "e.f", "g", "k", "n", "x"]);
    }
}
